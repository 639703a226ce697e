"""The interface behind which the strategies differ, with what is right for one device."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor, nn

from maxent_lightning.policy.model import Policy

Value = TypeVar("Value")


class Parallel:
    """One device. With more, every rank must call each of these methods together with the others."""

    rank: int = 0
    world_size: int = 1

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over ranks."""
        return tensor

    def gather(self, compute: Callable[[], Value]) -> list[Value]:
        """What `compute` returns on each rank. If it raises on one, it raises on all, so that none is left waiting."""
        return [compute()]

    def shard(self, policy: Policy) -> Policy:
        """Spread a whole model, trained or frozen, over the ranks."""
        return policy

    def accumulating(self, is_last: bool) -> AbstractContextManager[None]:
        """Encloses the forward and backward pass of one micro-batch of a step."""
        return nullcontext()

    def clip(self, policy: Policy, max_norm: float | None) -> float:
        """Clip the gradient by its global norm, and return that norm as it was before."""
        return float(nn.utils.clip_grad_norm_(policy.parameters(), max_norm or torch.inf))

    def sampling(self, policy: Policy) -> AbstractContextManager[Policy]:
        """A policy with the current weights that each rank may call as often as it likes."""
        return nullcontext(policy)

    def whole_weights(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """The entries of the model's state dict, unsharded, one at a time. Read them, but never write to them."""
        return iter(model.state_dict().items())

    @torch.no_grad()
    def blend(self, average: nn.Module, model: nn.Module, share: float) -> None:
        """Move each weight of `average` this share of the way to the model's."""
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.lerp_(new.to(old), share)
