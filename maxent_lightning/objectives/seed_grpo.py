"""SEED-GRPO (Chen et al. 2025, arXiv:2505.12346): learn less from prompts whose answers disagree."""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from maxent_lightning.config.objective import SeedGrpoConfig
from maxent_lightning.objectives.masked import entropy_of


def semantic_entropy(answers: Sequence[Sequence[Hashable | None]], sequence_logprobs: Tensor) -> Tensor:
    """Entropy [P] over clusters of equal answers, each weighed by its rows' share of the group's probability [P, G].

    A row without an answer is a cluster of its own.
    """
    clusters = [
        [row if answer is None else group.index(answer) for row, answer in enumerate(group)] for group in answers
    ]
    index = torch.tensor(clusters, device=sequence_logprobs.device)
    return entropy_of(torch.zeros_like(sequence_logprobs).scatter_add(-1, index, sequence_logprobs.softmax(-1)))


def seed_strength(config: SeedGrpoConfig, group_size: int) -> float:
    return config.alpha / math.log(group_size) if config.normalize_by_max_entropy else config.alpha


def seed_scale(entropy: Tensor, strength: float) -> Tensor:
    """The factor [P] on each group's advantages."""
    return 1 / (1 + strength * entropy)
