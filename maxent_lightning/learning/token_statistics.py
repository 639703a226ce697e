"""What a step's token scores say about the model. They cover every completion, also those that were not trained on."""

import math

from torch import Tensor

from maxent_lightning.objectives.masked import masked_mean
from maxent_lightning.objectives.surrogates import kl_estimate


def entropy_metrics(entropy: Tensor, tokens: Tensor, vocab_size: int) -> dict[str, Tensor]:
    """From the entropy [N, T] of the `tokens` [N, T] that exist."""
    mean = _mean(entropy, tokens)
    return {"maxent/policy_entropy_mean": mean, "maxent/policy_entropy_mean_normalized": mean / math.log(vocab_size)}


def kl_metrics(logprobs: Tensor, reference: Tensor | None, tokens: Tensor) -> dict[str, Tensor]:
    """Without reference log-probabilities, the policy is its own reference."""
    return {"kl": _mean(kl_estimate(logprobs, logprobs if reference is None else reference), tokens)}


def mismatch_metrics(own: Tensor, sampler: Tensor, tokens: Tensor, cap: float) -> dict[str, Tensor]:
    """How far another engine's log-probabilities [N, T] are from the trainer's own."""
    gap = own - sampler
    return {"sampler/logprob_gap": _mean(gap.abs(), tokens), "sampler/capped_frac": _mean(gap.exp() > cap, tokens)}


def _mean(values: Tensor, tokens: Tensor) -> Tensor:
    return masked_mean(values.flatten().float(), tokens.flatten())
