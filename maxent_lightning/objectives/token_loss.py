"""The loss of grpo, grpo_entropy_bonus and maxent_entropy: a weighted sum over tokens."""

import math

import torch
from torch import Tensor

from maxent_lightning.config.objective import ObjectiveConfig
from maxent_lightning.config.plugins import Surrogate
from maxent_lightning.objectives.aggregation import entropy_weights, loss_weights, top_entropy_mask
from maxent_lightning.objectives.loss import StepLoss, Targets
from maxent_lightning.objectives.masked import masked_mean
from maxent_lightning.objectives.surrogates import clipped_tokens, kl_estimate, policy_loss, policy_ratio
from maxent_lightning.rollout import Coefficients


class TokenLoss(StepLoss):
    """Surrogate + beta x KL - alpha x entropy. Without old log-probabilities the step is on-policy: the ratio is 1."""

    def __init__(
        self,
        config: ObjectiveConfig,
        targets: Targets,
        coefficients: Coefficients,
        *,
        max_completion_length: int,
        vocab_size: int,
        mismatch_cap: float = 2.0,
    ) -> None:
        self.config, self.targets, self.coefficients = config, targets, coefficients
        self.vocab_size, self.mismatch_cap = vocab_size, mismatch_cap
        self.needs_entropy = coefficients.alpha > 0
        self.has_kl = coefficients.beta > 0 and targets.reference_logprobs is not None
        self.entropy_weights = entropy_weights(config.aggregation, targets.mask, max_completion_length)
        self.kl_weights = self.policy_weights = loss_weights(config.aggregation, targets.mask, max_completion_length)
        if config.top_entropy_share < 1:
            assert targets.entropy is not None
            chosen = top_entropy_mask(targets.entropy, targets.mask, config.top_entropy_share)
            self.policy_weights = self.policy_weights * chosen

    def rows_with_gradient(self) -> Tensor:
        if self.needs_entropy or self.has_kl or isinstance(self.config.surrogate, Surrogate):
            return self.targets.mask.any(-1)
        return (self.targets.advantages != 0) & (self.policy_weights != 0).any(-1)

    def part(self, rows: Tensor, logprobs: Tensor, entropy: Tensor | None, all_logprobs: Tensor) -> Tensor:
        return self._terms(rows, logprobs, entropy)["loss/total"]

    def report(self, logprobs: Tensor, entropy: Tensor) -> dict[str, Tensor]:
        targets, mask = self.targets, self.targets.mask
        old_logprobs = logprobs if targets.old_logprobs is None else targets.old_logprobs
        ratio = policy_ratio(self.config, logprobs, old_logprobs, mask)
        low, high = clipped_tokens(self.config, ratio, targets.advantages.unsqueeze(-1))
        shares = {"clip_ratio/low_mean": low, "clip_ratio/high_mean": high, "clip_ratio/region_mean": low | high}
        metrics = {name: masked_mean(share.flatten().float(), mask.flatten()) for name, share in shares.items()}
        return self._terms(slice(None), logprobs, entropy) | metrics

    def _terms(self, rows: Tensor | slice, logprobs: Tensor, entropy: Tensor | None) -> dict[str, Tensor]:
        targets = self.targets.select(rows)
        logprobs = logprobs.where(targets.mask, 0)
        old_logprobs = logprobs.detach() if targets.old_logprobs is None else targets.old_logprobs
        losses = policy_loss(self.config, logprobs, old_logprobs, targets.advantages, targets.mask)
        if targets.sampler_logprobs is not None:
            losses = losses * (old_logprobs - targets.sampler_logprobs).exp().clamp(max=self.mismatch_cap)
        policy = (self.policy_weights[rows] * losses).sum()

        kl = bonus = torch.zeros_like(policy)
        if self.has_kl:
            assert targets.reference_logprobs is not None
            kl = (
                self.coefficients.beta
                * (self.kl_weights[rows] * kl_estimate(logprobs, targets.reference_logprobs)).sum()
            )
        if self.needs_entropy:
            assert entropy is not None
            bonus = self.coefficients.alpha * (self.entropy_weights[rows] * self._entropy_term(entropy)).sum()
        return {
            "loss/total": policy + kl - bonus,
            "loss/policy": policy,
            "loss/kl": kl,
            "maxent/loss_entropy_bonus": -bonus,
        }

    def _entropy_term(self, entropy: Tensor) -> Tensor:
        if self.config.entropy_term is not None:
            return self.config.entropy_term(entropy, self.vocab_size)
        return entropy / math.log(self.vocab_size)
