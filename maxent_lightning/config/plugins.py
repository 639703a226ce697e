"""The four parts of a token objective that a subclass can replace, by `class_path` or as an object.

Axes: P prompts, G completions per prompt, N completions, T tokens of the longest completion.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


class Advantage(ABC):
    """Turns a rollout's rewards into advantages."""

    @abstractmethod
    def __call__(self, rewards: "Tensor", scored: "Tensor") -> "Tensor":
        """Map rewards [P, G] to advantages [P, G]. Where `scored` [P, G] is false, the reward is a placeholder."""


class Surrogate(ABC):
    """The policy loss of each token."""

    @abstractmethod
    def __call__(self, logprobs: "Tensor", old_logprobs: "Tensor", advantages: "Tensor", mask: "Tensor") -> "Tensor":
        """Map [N, T], [N, T], [N] and [N, T] to losses [N, T]. It sees one micro-batch, so rows must not interact."""


class Aggregation(ABC):
    """The weight of each token in the loss, which is their weighted sum."""

    @abstractmethod
    def __call__(self, mask: "Tensor", max_completion_length: int) -> "Tensor":
        """Map the mask [N, T] of a whole optimizer step, over all devices, to weights [N, T]."""


class EntropyTerm(ABC):
    """What maxent_entropy pays each token, before alpha."""

    @abstractmethod
    def __call__(self, entropy: "Tensor", vocab_size: int) -> "Tensor":
        """Map the exact, differentiable entropy [N, T], in nats, to a bonus [N, T]."""
