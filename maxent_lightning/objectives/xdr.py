"""xDr.GRPO ("Exploration Should Act at the Group Level in RL LLM Fine-Tuning"): a softmax over each group's rows."""

import torch
from torch import Tensor

from maxent_lightning.objectives.masked import entropy_of, masked_mean, masked_softmax


def xdr_weights(utilities: Tensor, rows: Tensor, tau: float, modes_found: Tensor | None = None) -> Tensor:
    """Weights [P, G] that average 1 over each group's unmasked `rows`.

    A row's utility is its advantage times its length over the length cap. `modes_found` [P] lowers a group's tau.
    """
    if tau == 0:
        best = rows & (utilities == utilities.where(rows, -torch.inf).amax(-1, keepdim=True))
        shares = best / best.sum(-1, keepdim=True).clamp(min=1)
    else:
        sharpening = 1 if modes_found is None else modes_found.clamp(min=1).log1p().unsqueeze(-1)
        shares = masked_softmax(utilities * sharpening / tau, rows)
    return shares * rows.sum(-1, keepdim=True)


def weight_diagnostics(weights: Tensor, rewards: Tensor) -> tuple[Tensor, Tensor]:
    """From weights [P, G]: how many rows of a group count in effect, and the share of weight on unrewarded ones."""
    totals = weights.sum(-1)
    shares = weights / totals.clamp(min=1e-12).unsqueeze(-1)
    return masked_mean(entropy_of(shares).exp(), totals > 0), masked_mean((shares * (rewards <= 0)).sum(-1), totals > 0)
