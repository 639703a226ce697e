"""Weights made ready once for a rollout, where each of its many small passes would do that work again.

The copies take the place of the gradients, which do not exist while sampling.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maxent_lightning.policy.head import compute_dtype

_PACKING_PAYS_FROM = 32  # passes
_PACKED_FOR_ROWS = 32


@contextmanager
def decoding_weights(model: nn.Module, passes: int) -> Iterator[None]:
    """Within this context, and without gradients, the model's linear layers use such copies."""
    layers = [module for module in model.modules() if type(module) is nn.Linear and "forward" not in vars(module)]
    try:
        for layer in layers:
            if product := _prepared(layer, passes):
                vars(layer)["forward"] = product
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _prepared(layer: nn.Linear, passes: int) -> Callable[[Tensor], Tensor] | None:
    weight, bias, dtype = layer.weight.detach(), layer.bias, compute_dtype(layer.weight)
    if dtype != weight.dtype:  # Lightning's autocast keeps no casts, so every token would read and convert all weights
        return partial(F.linear, weight=weight.to(dtype), bias=None if bias is None else bias.to(dtype))
    if (
        weight.is_cpu
        and dtype == torch.float32
        and passes >= _PACKING_PAYS_FROM
        and torch.backends.mkldnn.is_available()
    ):
        # A CPU's matrix product first rearranges the weight, which for a few rows costs as much as the arithmetic.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, _PACKED_FOR_ROWS)
        return lambda inputs: torch.ops.mkldnn._linear_pointwise.default(inputs, packed, bias, "none", [], "")
    return None
