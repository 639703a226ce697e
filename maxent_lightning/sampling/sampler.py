"""The interface between a run and whatever draws its completions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from maxent_lightning.config.generation import GenerationConfig
from maxent_lightning.config.method import MethodConfig
from maxent_lightning.parallel import Parallel
from maxent_lightning.policy.model import Policy
from maxent_lightning.rollout import Completion, Prompt


@dataclass(frozen=True)
class Request:
    """One group to draw."""

    prompt: Prompt
    seeds: Sequence[int]
    """One for each completion, from 0 to below 2**63."""


@dataclass(frozen=True)
class Source:
    """The model that completions should come from."""

    policy: Policy
    tokenizer: PreTrainedTokenizerBase
    parallel: Parallel
    step: int
    """Optimizer steps behind its weights: their version."""


class Listener:
    """Is told how sampling goes. This one ignores it."""

    def finished(self, prompt: Prompt, completion: Completion) -> None:
        """A completion is whole, and could be graded while the others are still growing."""

    def progressed(self, share: float) -> None:
        """This share of the call's work, from 0 to 1, is done."""


class Sampler(ABC):
    """Draws completions. Token ids go in and come out, so the trainer scores exactly what was drawn."""

    mismatch_cap: float = 2.0
    """Bound on the weight that corrects a token for the gap between another engine's probability and the trainer's."""

    def setup(self, config: MethodConfig, longest_prompt: int, parallel: Parallel) -> None:  # noqa: B027
        """Get ready, or refuse the run, on every rank and before the model is loaded."""

    def sample_ahead(self, source: Source, requests: Sequence[Request], generation: GenerationConfig) -> None:  # noqa: B027
        """These requests will probably come next. An engine that can work while the model trains may start on them."""

    def close(self) -> None:  # noqa: B027
        """Let go of what `setup` took. It may be called again."""

    @abstractmethod
    def sample(
        self, source: Source, requests: Sequence[Request], generation: GenerationConfig, listener: Listener
    ) -> list[list[Completion]]:
        """One completion for each seed of each request. All ranks call this together, some perhaps with no request."""
