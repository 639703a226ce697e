"""The loss of one token: the policy-gradient surrogates and the KL estimate."""

import torch
from torch import Tensor

from maxent_lightning.config.objective import ObjectiveConfig
from maxent_lightning.config.plugins import Surrogate
from maxent_lightning.objectives.masked import masked_mean

_LOG_RATIO_BOUND = 5.0


def bounded_ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_LOG_RATIO_BOUND, _LOG_RATIO_BOUND).exp()


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Schulman's k3 estimator, which is never negative. The bound keeps one odd token from overflowing it."""
    log_ratio = (reference_logprobs - logprobs).clamp(-_LOG_RATIO_BOUND, _LOG_RATIO_BOUND)
    return log_ratio.expm1() - log_ratio


def clipped_loss(ratio: Tensor, advantages: Tensor, bounds: tuple[float, float], cap: float | None = None) -> Tensor:
    """PPO's pessimistic loss: no gain from moving the ratio beyond its bounds."""
    unclipped = ratio if cap is None else ratio.clamp(max=cap)
    return -torch.minimum(unclipped * advantages, ratio.clamp(*bounds) * advantages)


def clipped_sides(ratio: Tensor, advantages: Tensor, bounds: tuple[float, float]) -> tuple[Tensor, Tensor]:
    """Where the lower bound, and where the upper one, takes the gradient away."""
    return (ratio < bounds[0]) & (advantages < 0), (ratio > bounds[1]) & (advantages > 0)


def clipped_tokens(config: ObjectiveConfig, ratio: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
    """The same for the configured surrogate. CISPO has only a cap, which holds for either sign."""
    if config.surrogate == "cispo":
        return torch.zeros_like(ratio, dtype=torch.bool), (ratio > _weight_cap(config)) & (advantages != 0)
    return clipped_sides(ratio, advantages, config.clip.bounds)


def _weight_cap(config: ObjectiveConfig) -> float:
    return config.clip.ratio_cap or config.clip.bounds[1]


def policy_ratio(config: ObjectiveConfig, logprobs: Tensor, old_logprobs: Tensor, mask: Tensor) -> Tensor:
    """Current over old probability [N, T]: of the token or, for GSPO (arXiv:2507.18071), of its row's mean token."""
    log_ratio = logprobs - old_logprobs
    if config.surrogate == "gspo":
        log_ratio = masked_mean(log_ratio, mask).unsqueeze(-1).expand_as(log_ratio)
    return bounded_ratio(log_ratio)


def policy_loss(
    config: ObjectiveConfig, logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor
) -> Tensor:
    """The configured surrogate of each token [N, T], for advantages [N]."""
    if isinstance(config.surrogate, Surrogate):
        return config.surrogate(logprobs, old_logprobs, advantages, mask)
    ratio, clip = policy_ratio(config, logprobs, old_logprobs, mask), config.clip
    if config.surrogate == "cispo":  # arXiv:2506.13585: cap the weight, and keep every token's gradient
        return -ratio.detach().clamp(max=_weight_cap(config)) * advantages.unsqueeze(-1) * logprobs
    return clipped_loss(ratio, advantages.unsqueeze(-1), clip.bounds, clip.ratio_cap)
