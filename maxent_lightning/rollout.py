"""The records that pass between the stages of a step."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["eos", "stop", "box", "length"]


@dataclass(frozen=True)
class Prompt:
    """One row of a data set, rendered and tokenised once for the sampler and the trainer alike."""

    token_ids: list[int]
    content: str | list[dict[str, Any]]
    """The question or the chat messages, before any template: what a reward receives in `prompts`."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The row's other columns, with the gold also under `answer`."""
    prefill: str = ""
    """The start of the assistant's turn, where the prompt already holds it. Rewards see it before the completion."""
    stop: tuple[str, ...] = ()
    """Stop strings that the template implies, used unless the run configures its own."""
    end_ids: tuple[int, ...] = ()
    """The tokens that close a turn, which the model's own files may not call an end."""


@dataclass(frozen=True)
class Completion:
    """What a sampler drew for one prompt."""

    token_ids: list[int]
    """Exactly the ids that were drawn, the one that ended the completion included."""
    text: str
    """The prompt's prefill and the decoded ids, for rewards and logs only."""
    finish_reason: FinishReason
    logprobs: list[float] | None = None
    """Of each token under softmax(logits / temperature), before top-p, top-k and penalties; None if unknown."""
    entropies: list[float] | None = None
    """Of that distribution at each token, in nats; None if unknown."""


@dataclass(frozen=True)
class Grade:
    """What the reward functions made of one completion."""

    reward: float | None
    """The weighted sum; None if no function gave a score."""
    by_function: dict[str, float | None]
    correct: bool
    key: str | None = None
    """Equal for the correct completions of a group that give the same answer; None for the others."""
    is_mode: bool = False
    """Whether the key is one of the correct answers that a built-in task enumerates."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The means of what users' functions gave to `log_metric` in the call that graded it."""
    extras: dict[str, Any] = field(default_factory=dict)
    """Its own entries in the columns that they gave to `log_extra`."""


@dataclass(frozen=True)
class Group:
    """A prompt with its graded completions."""

    prompt: Prompt
    completions: list[Completion]
    grades: list[Grade]

    @property
    def rewards(self) -> list[float]:
        """Those of the completions that were scored."""
        return [grade.reward for grade in self.grades if grade.reward is not None]

    @property
    def has_signal(self) -> bool:
        """Whether the rewards tell any two completions apart."""
        return len(set(self.rewards)) > 1


@dataclass(frozen=True)
class Coefficients:
    """The weights of the loss at one step, as the controllers have left them."""

    alpha: float = 0.0
    beta: float = 0.0
    tau: float = 0.0


def content_text(content: str | list[dict[str, Any]]) -> str:
    """A prompt's content, for people to read."""
    return content if isinstance(content, str) else "\n".join(f"{each['role']}: {each['content']}" for each in content)
