"""The keys and values of the rows being decoded, allocated once and written in place."""

from collections.abc import Sequence

import torch
from torch import Tensor

from maxent_lightning.policy.attention import Layout, Rule, aligned, as_bias, attention

_ROW_BUCKET, _LENGTH_BUCKET = 8, 64
_FREE_SHAPES = {"cpu"}
"""Devices that pay for every padded row and gain nothing from seeing a shape again."""


class Cache:
    """A slot for each row, in which a token's place is its position. The rows in use are always the first ones."""

    def __init__(self, slots: int, length: int) -> None:
        self.slots, self._length = slots, aligned(length)
        self.states: list[Tensor] = []
        """Keys and values in turn for each layer, each [slots, KV heads, length, D]."""

    def start(self, slots: slice, prompt_states: Sequence[Tensor]) -> None:
        """Begin some rows with one prompt's keys and values, each [prompt tokens, KV heads, D]."""
        if not self.states:
            # Zeros, since attention multiplies even the places that it masks, and stale memory may hold NaN.
            self.states = [new.new_zeros(self.slots, new.shape[1], self._length, new.shape[2]) for new in prompt_states]
        for stored, new in zip(self.states, prompt_states, strict=True):
            stored[slots, :, : len(new)] = new.transpose(0, 1)

    def step_shape(self, rows: int, length: int) -> tuple[int, int]:
        """How many slots and places a decoding step covers, to serve this many rows of at most this length.

        On an accelerator they are rounded up, so that a rollout has few shapes. The model's pass writes the cache in
        place and reads no value on the host, so it could be captured as a CUDA graph for each shape.
        """
        if self.states[0].device.type in _FREE_SHAPES:
            return rows, aligned(length)
        return min(self.slots, aligned(rows, _ROW_BUCKET)), min(self._length, aligned(length, _LENGTH_BUCKET))

    def move(self, sources: list[int], destinations: list[int], length: int) -> None:
        """Fill the slots that ended rows have left."""
        origin, target = torch.tensor([sources, destinations], device=self.states[0].device)
        for stored in self.states:
            stored[target, :, :length] = stored[origin, :, :length]


class DecodeLayout(Layout):
    """One new token for each of the cache's first N rows, at `positions` [N], all of them below `length`."""

    def __init__(self, cache: Cache, positions: Tensor, length: int) -> None:
        self._states = iter(cache.states)
        self._positions, self._length = positions, length
        self._rows = torch.arange(len(positions), device=positions.device)
        self._biases: dict[Rule, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule, **settings: float | None) -> Tensor:
        keys, values = self._stored_with(key), self._stored_with(value)
        if rule not in self._biases:
            places = torch.arange(self._length, device=query.device)
            self._biases[rule] = as_bias(rule.sees(self._positions[:, None, None, None], places), query.dtype)
        # The query heads that share a KV head stand in as its queries, so that no key or value is repeated.
        folded = query.unflatten(1, (key.shape[1], -1))
        return attention(folded, keys, values, self._biases[rule], **settings).flatten(1, 2)

    def _stored_with(self, new: Tensor) -> Tensor:
        stored = next(self._states)
        stored[self._rows, :, self._positions] = new
        return stored[: len(new), :, : self._length]
