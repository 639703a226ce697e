"""maxent_listwise: match the policy's preferences within a group to maximum-entropy target weights."""

import torch
from torch import Tensor

from maxent_lightning.config.objective import ListwiseConfig, ObjectiveConfig
from maxent_lightning.objectives.loss import StepLoss, Targets
from maxent_lightning.objectives.masked import (
    entropy_of,
    masked_log_softmax,
    masked_mean,
    masked_softmax,
    masked_sum,
    spread,
)
from maxent_lightning.objectives.surrogates import bounded_ratio, clipped_loss, clipped_sides
from maxent_lightning.rollout import Coefficients


def reward_distribution(rewards: Tensor, listed: Tensor, config: ListwiseConfig) -> Tensor:
    """q [P, G]: a softmax of the listed rows' rewards with a floor, so that it is 0 only outside the list."""
    sizes = listed.sum(-1, keepdim=True).clamp(min=1)
    floor = (1 / sizes - 1e-8).clamp(max=config.q_epsilon)
    q = ((1 - sizes * floor) * masked_softmax(rewards / config.q_temperature, listed) + floor) * listed
    return (q / q.sum(-1, keepdim=True).clamp(min=1e-12)).clamp(min=1e-12) * listed


class ListwiseLoss(StepLoss):
    """Cross-entropy from the target weights to the softmax of a group's sequence scores, plus the clip blend."""

    couples_groups = True

    def __init__(
        self, config: ObjectiveConfig, targets: Targets, coefficients: Coefficients, *, group_size: int
    ) -> None:
        assert targets.q is not None
        self.config, self.targets, self.group_size = config.listwise, targets, group_size
        width = config.listwise.clip_range
        self.bounds = config.clip.bounds if width is None else (1 - width, 1 + width)

        q = targets.q.view(-1, group_size)
        self.listed = q > 0  # [P, G]
        self.active = self.listed.sum(-1) > 1  # [P]
        if self.config.skip_zero_variance_groups:
            self.active &= spread(q, self.listed) > 1e-8
        preferences = q.clamp(min=1e-12).log()
        if targets.reference_logprobs is not None:
            tilt = self._scores(targets.reference_logprobs, self.config.length_normalize_reference)
            preferences = preferences + coefficients.beta * tilt
        self.weights = masked_softmax(preferences.where(self.active.unsqueeze(-1), 0) / coefficients.tau, self.listed)

    def rows_with_gradient(self) -> Tensor:
        return (self.listed & self.active.unsqueeze(-1)).flatten()

    def part(self, rows: Tensor, logprobs: Tensor, entropy: Tensor | None, all_logprobs: Tensor) -> Tensor:
        return self._terms(all_logprobs.index_copy(0, rows, logprobs))["loss/total"]

    def report(self, logprobs: Tensor, entropy: Tensor) -> dict[str, Tensor]:
        weight_entropy = entropy_of(self.weights)
        return self._terms(logprobs) | {
            "weight_entropy": masked_mean(weight_entropy, self.listed.any(-1)),
            "weight_entropy_min": weight_entropy.min(),
            "weight_entropy_max": weight_entropy.max(),
            "maxent/listwise_active_group_frac": self.active.float().mean(),
        }

    def _scores(self, logprobs: Tensor, per_token: bool) -> Tensor:
        """One score [P, G] for each row of log-probabilities [N, T]."""
        return (masked_mean if per_token else masked_sum)(logprobs, self.targets.mask).view(-1, self.group_size)

    def _terms(self, logprobs: Tensor) -> dict[str, Tensor]:
        scores = self._scores(logprobs, self.config.length_normalize_policy)
        cross_entropy = masked_mean(-(self.weights * masked_log_softmax(scores, self.listed)).sum(-1), self.active)
        if not self.config.clip_coef:
            return {"loss/total": cross_entropy, "loss/policy": cross_entropy}
        blend = self._clip_blend(scores)
        total = cross_entropy + self.config.clip_coef * blend["loss/clip"]
        return {"loss/total": total, "loss/policy": cross_entropy, **blend}

    def _clip_blend(self, scores: Tensor) -> dict[str, Tensor]:
        old_logprobs, baseline = self.targets.old_logprobs, self.config.clip_baseline
        per_token = self.config.length_normalize_policy
        old_scores = scores.detach() if old_logprobs is None else self._scores(old_logprobs, per_token)
        uniform = 1 / self.listed.sum(-1, keepdim=True).clamp(min=1)
        advantages = (self.weights - (uniform if baseline is None else baseline)) * self.listed
        ratio = bounded_ratio(scores - old_scores)
        low, high = (side.flatten().to(torch.float32) for side in clipped_sides(ratio, advantages, self.bounds))
        trained = self.rows_with_gradient()
        return {
            "loss/clip": masked_mean(clipped_loss(ratio, advantages, self.bounds).sum(-1), self.active),
            "clip_ratio/low_mean": masked_mean(low, trained),
            "clip_ratio/high_mean": masked_mean(high, trained),
            "clip_ratio/region_mean": masked_mean(low + high, trained),
        }
