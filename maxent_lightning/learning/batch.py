"""Weighed completions, ready for optimizer steps."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch

from maxent_lightning.config.optimization import UpdateConfig
from maxent_lightning.objectives.loss import Targets
from maxent_lightning.policy.packing import Pair


@dataclass(frozen=True)
class Batch:
    """A rollout, or the part of one that makes an optimizer step. Every rank holds all of it."""

    pairs: list[Pair]
    targets: Targets
    group_size: int
    metrics: dict[str, float]
    """Of the whole rollout."""
    is_fresh: bool = True
    """Whether no step has been taken since the rollout."""

    def split(self, config: UpdateConfig, keep_groups_whole: bool) -> list["Batch"]:
        """The steps of this rollout, in order. Groups are split only if there are fewer of them than updates."""
        has_enough_groups = len(self.pairs) >= config.updates_per_rollout * self.group_size
        unit = self.group_size if keep_groups_whole or has_enough_groups else 1
        units = len(self.pairs) // unit
        updates = min(config.updates_per_rollout, units)
        cuts = [index * units // updates * unit for index in range(updates + 1)]
        parts = [slice(*ends) for ends in pairwise(cuts)] * config.passes_per_rollout
        return [
            replace(self, pairs=self.pairs[rows], targets=self.targets.select(rows), is_fresh=index == 0)
            for index, rows in enumerate(parts)
        ]

    def state_dict(self) -> dict[str, Any]:
        """Plain values and tensors, which load with `weights_only`."""
        targets = {name: tensor.cpu() for name, tensor in self.targets.tensors().items()}
        return vars(self) | {"pairs": [tuple(pair) for pair in self.pairs], "targets": targets}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Batch":
        pairs = [Pair(tuple(prompt), tuple(completion)) for prompt, completion in state["pairs"]]
        return replace(cls(**state), pairs=pairs, targets=Targets(**state["targets"]))

    def to(self, device: torch.device) -> "Batch":
        return replace(self, targets=Targets(**{name: t.to(device) for name, t in self.targets.tensors().items()}))
