"""The policy's weights in the form that vLLM loads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from maxent_lightning.sampling.sampler import Source

Weights = Iterator[tuple[str, Tensor]]
BUCKET_BYTES = 2**30


def hand_over(source: Source, dtype: torch.dtype, receive: Callable[[Weights], None]) -> None:
    """Call `receive` with the weights, on all ranks together. A rank may leave them unread, or fail half way."""

    def run() -> None:
        whole = _gathered(source)
        try:
            receive(_as_checkpoint(source, whole, dtype))
        finally:
            deque(whole, maxlen=0)  # the other ranks need this one's shards

    source.parallel.gather(run)


def _gathered(source: Source) -> Weights:
    whole = source.parallel.whole_weights(source.policy.model)
    while True:
        with source.parallel.using_shards():
            entry = next(whole, None)
        if entry is None:
            return
        yield entry


def _as_checkpoint(source: Source, whole: Weights, dtype: torch.dtype) -> Weights:
    """Copies, with adapters merged, under the names of the model's files, which for experts are not the module's."""
    policy = source.policy
    always_float32 = policy.model._keep_in_fp32_modules_strict or ()  # such as a router's bias
    for name, tensor in policy.adapters.merged(whole) if policy.adapters else whole:
        is_rounded = tensor.is_floating_point() and not any(part in name for part in always_float32)
        kind = dtype if is_rounded else tensor.dtype
        for stored_name, part in revert_weight_conversion(policy.model, {name: tensor}).items():
            yield stored_name, part.detach().to(kind, copy=True, memory_format=torch.contiguous_format)


def buckets(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """About a gigabyte at a time, so that no rank holds a second whole model."""
    bucket, size = {}, 0
    for name, tensor in weights:
        bucket[name] = tensor
        size += tensor.nbytes
        if size >= BUCKET_BYTES:
            yield bucket
            bucket, size = {}, 0
    if bucket:
        yield bucket
