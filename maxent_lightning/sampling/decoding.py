"""The attention of one decoding step, over the cache."""

from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from maxent_lightning.policy.attention import Layout, Rule, as_bias, attention
from maxent_lightning.sampling.cache import Cache


class DecodeLayout(Layout):
    """One new token for each of the cache's first N rows, at `positions` [N], all of them below `length`."""

    def __init__(self, cache: Cache, positions: Tensor, length: int) -> None:
        self._cache, self._states = cache, iter(cache.states)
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
        return self._read(folded, keys, values, self._biases[rule], **settings).view(*query.shape[:2], -1)

    def _stored_with(self, new: Tensor) -> Tensor:
        stored = next(self._states)
        stored[self._rows, :, self._positions] = new
        return stored

    def _read(self, query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, **settings: float | None) -> Tensor:
        """`query` is [N, KV heads, heads for each, D]. The keys and values are one layer's, in all slots."""
        keys, values = (each[: len(query), :, : self._length] for each in (keys, values))
        return attention(query, keys, values, bias, **settings).contiguous()


class CpuDecodeLayout(DecodeLayout):
    """A CPU mostly waits for the cache to arrive from memory, so this one picks out the values that it needs.

    Rows whose `prompts` are one object, as in a group, read its values from a single slot, and none past their own
    end. Keys are read in full.
    """

    def __init__(self, cache: Cache, positions: Tensor, length: int, prompts: Sequence[Sequence[int]]) -> None:
        super().__init__(cache, positions, length)
        self._prompts = prompts
        self._picks: dict[torch.Size, tuple[Tensor, Tensor]] = {}

    def _read(self, query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, **settings: float | None) -> Tensor:
        if query.dtype != torch.float32 or settings["softcap"] is not None:
            return super()._read(query, keys, values, bias, **settings)
        scale = settings["scale"] or query.shape[-1] ** -0.5
        weights = torch.add(bias, query @ keys[: len(query), :, : self._length].mT, alpha=scale).softmax(-1)
        if weights.shape not in self._picks:
            self._picks[weights.shape] = self._pick(weights.shape)
        picks, starts = self._picks[weights.shape]
        # A weighted sum of picked rows, which fetches them ahead as a matrix product this thin does not.
        return F.embedding_bag(picks, values.flatten(0, 2), starts, mode="sum", per_sample_weights=weights.view(-1))

    def _pick(self, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """The row of the flattened values that each weight applies to, and where each head's weights start."""
        places = torch.arange(self._length).minimum(self._positions.unsqueeze(-1))[:, None, None]
        heads = self._slots[:, None, None] * shape[1] + torch.arange(shape[1])[:, None, None]
        picks = (heads * self._cache.length + places).int().expand(shape).flatten()
        return picks, torch.arange(0, len(picks), self._length, dtype=torch.int32)

    @cached_property
    def _slots(self) -> Tensor:
        """[N, length] the slot in which a row finds each place."""
        first: dict[int, int] = {}
        shared = [(first.setdefault(id(prompt), row), len(prompt)) for row, prompt in enumerate(self._prompts)]
        first_slots, prompt_lengths = torch.tensor(shared).T.unsqueeze(-1)
        return first_slots.where(torch.arange(self._length) < prompt_lengths, self._rows.unsqueeze(-1))
