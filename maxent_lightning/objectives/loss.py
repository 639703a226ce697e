"""What a loss is given, and what it offers to the update."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace

from torch import Tensor


@dataclass(frozen=True)
class Targets:
    """Everything about N completions that is fixed when the rollout is weighed. No tensor has a gradient."""

    mask: Tensor
    """[N, T] the tokens that count in the loss."""
    advantages: Tensor
    """[N] with any SEED scale or xDr weight multiplied in."""
    q: Tensor | None = None
    """[N] for the listwise objective, the softmax of each group's rewards; 0 for a row outside the list."""
    old_logprobs: Tensor | None = None
    """[N, T] under the policy at the time of the rollout."""
    entropy: Tensor | None = None
    """[N, T] of the policy at the time of the rollout."""
    reference_logprobs: Tensor | None = None
    """[N, T]"""
    sampler_logprobs: Tensor | None = None
    """[N, T] where another engine sampled, and so from a slightly different distribution."""

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: tensor for field in fields(self) if (tensor := vars(self)[field.name]) is not None}

    def select(self, rows: Tensor | slice) -> "Targets":
        return replace(self, **{name: tensor[rows] for name, tensor in self.tensors().items()})


class StepLoss(ABC):
    """The loss of one optimizer step, which can be backpropagated a few rows at a time."""

    needs_entropy: bool = False
    """Whether `part` differentiates the entropy."""
    couples_groups: bool = False
    """Whether a row's gradient depends on the current log-probabilities of the rest of its group."""

    @abstractmethod
    def rows_with_gradient(self) -> Tensor:
        """[N] false for the rows whose gradient is known to be exactly zero."""

    @abstractmethod
    def part(self, rows: Tensor, logprobs: Tensor, entropy: Tensor | None, all_logprobs: Tensor) -> Tensor:
        """A scalar with the same gradient as the whole loss in the log-probabilities and entropy [R, T] of `rows` [R].

        `all_logprobs` [N, T] is read only by a loss that couples groups, for the other rows of their groups.
        """

    @abstractmethod
    def report(self, logprobs: Tensor, entropy: Tensor) -> dict[str, Tensor]:
        """The value of the loss and its diagnostics, from every row's log-probabilities and entropy [N, T]."""
