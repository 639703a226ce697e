"""Two ways in which a forward pass leaves less in memory for the same gradient. Neither knows any architecture."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Saved = Callable[[], Tensor]

_FROM_SAVED_INPUTS: dict[str, Callable[[Any], Tensor]] = {
    "MulBackward0": lambda node: node._saved_self * node._saved_other,
    "SiluBackward0": lambda node: F.silu(node._saved_self),
}


@contextmanager
def sharing_one_gradient(embedding: nn.Module, head_weight: Tensor) -> Iterator[Tensor]:
    """A tied embedding adds its few rows to the head's gradient, and builds no second one of that size.

    Gives the weight that the head must use for that.
    """
    if not isinstance(embedding, nn.Embedding) or embedding.weight is not head_weight:
        yield head_weight
        return
    was_sparse, embedding.sparse = embedding.sparse, True
    try:
        # Autograd adds in place only if the dense gradient comes second. It runs the nodes that were made first last.
        yield torch.ops.aten.alias(head_weight)
    finally:
        embedding.sparse = was_sparse


def recomputing_products() -> AbstractContextManager[Any]:
    """Do not store what one cheap operation gives back.

    Autograd keeps the inputs of a product or an activation function, and the next layer keeps its result too. In a
    Llama block such results are about 40% of all that is stored.
    """
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda saved: saved())


def _pack(tensor: Tensor) -> Saved:
    whole = tensor if tensor._base is None else tensor._base  # a linear layer saves a flattened view of its input
    node = whole.grad_fn
    is_as_computed = whole._version == 0 and whole.dtype == tensor.dtype and whole.is_contiguous()
    # A product saves each factor only for the gradient of the other.
    if node and node.name() in _FROM_SAVED_INPUTS and is_as_computed and all(each for each, _ in node.next_functions):
        return partial(_recomputed, node, tensor.shape, tensor.stride(), tensor.storage_offset())
    return partial(_unchanged, tensor.detach(), tensor._version)


@torch.no_grad()
def _recomputed(node: torch.autograd.graph.Node, *view: Any) -> Tensor:
    return _FROM_SAVED_INPUTS[node.name()](node).contiguous().as_strided(*view)


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Autograd leaves this check out for tensors that pass through hooks."""
    if tensor._version != version:
        raise RuntimeError("A tensor needed for the gradient was modified by an inplace operation.")
    return tensor
