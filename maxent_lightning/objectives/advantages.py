"""From rewards to advantages, once per rollout and on whole groups."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from maxent_lightning.objectives.masked import centered, masked_std

_STD_FLOOR = 1e-4


def group_advantages(rewards: Tensor, scored: Tensor, scale: bool) -> Tensor:
    """Reward [P, G] minus the mean of the group's scored rows, optionally over their standard deviation."""
    advantages = centered(rewards, scored)
    if scale:
        return advantages / (masked_std(rewards, scored, correction=1).unsqueeze(-1) + _STD_FLOOR)
    return advantages


def pass_at_k_advantages(correct: Tensor, scored: Tensor, k: int, scale: bool) -> Tensor:
    """For each row [P, G], the mean over the k-subsets that hold it of their best reward, minus pass@k.

    Chen et al. 2025, "Pass@k Training for Adaptively Balancing Exploration and Exploitation".
    """
    by_outcome = []
    for size, wrong in zip(scored.sum(-1).tolist(), (scored & ~correct).sum(-1).tolist(), strict=True):
        if size <= k or wrong == 0:
            by_outcome.append((0.0, 0.0))
            continue
        all_wrong = math.comb(wrong, k) / math.comb(size, k)
        others_wrong = math.comb(wrong - 1, k - 1) / math.comb(size - 1, k - 1)
        divisor = math.sqrt(all_wrong * (1 - all_wrong)) + _STD_FLOOR if scale else 1.0
        by_outcome.append(((all_wrong - others_wrong) / divisor, all_wrong / divisor))
    return torch.tensor(by_outcome, device=correct.device).gather(-1, correct.long()) * scored


def with_entropy_bonus(rewards: Tensor, scored: Tensor, mean_entropy: Tensor, weight: float) -> Tensor:
    """Rewards [P, G] plus each row's entropy as a z-score within its group, in units of the rollout's reward spread."""
    z_scores = centered(mean_entropy, scored) / masked_std(mean_entropy, scored, correction=0).clamp(min=1e-6)[:, None]
    reward_std = masked_std(rewards.flatten(), scored.flatten(), correction=0)
    return rewards + weight * reward_std.where(reward_std > 0, 1) * z_scores


def with_answer_entropy(rewards: Tensor, keys: Sequence[Sequence[Hashable | None]], weight: float) -> Tensor:
    """Rewards [P, G], less for each correct row the more often its key occurs in the group. Wrong rows have no key."""
    counts = [Counter(group) for group in keys]
    repeats = [[1 if key is None else seen[key] for key in group] for group, seen in zip(keys, counts, strict=True)]
    return rewards - weight * rewards.new_tensor(repeats).log() / math.log(rewards.shape[-1])
