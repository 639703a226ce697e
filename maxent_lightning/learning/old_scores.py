"""The scores of a rollout under the weights that drew it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from maxent_lightning.config.method import MethodConfig
from maxent_lightning.learning.passes import Passes
from maxent_lightning.objectives.loss import Targets
from maxent_lightning.policy.model import Policy
from maxent_lightning.rollout import Group


def old_scores(groups: Sequence[Group], config: MethodConfig, policy: Policy, passes: Passes) -> Targets:
    """What the sampler reported, and a pass for whatever is needed before the update that it could not report."""
    objective, mask = config.objective, passes.mask(policy)
    completions = [completion for group in groups for completion in group.completions]
    reported = _padded([completion.logprobs for completion in completions], mask)
    entropy = _padded([completion.entropies for completion in completions], mask)
    is_other_engine = entropy is None
    own = None if is_other_engine else reported

    use_reported = config.uses_sampler_logprobs and reported is not None
    needs_old = not use_reported and (config.update.steps_per_rollout > 1 or config.uses_sampler_logprobs)
    needs_scores = objective.entropy_bonus or objective.seed_grpo or objective.top_entropy_share < 1
    if needs_old or (needs_scores and is_other_engine):
        own, entropy = passes.score(policy, range(len(completions)), objective.entropy_estimator)
    elif own is not None and objective.entropy_estimator == "sample":
        entropy = -own
    return Targets(
        mask,
        advantages=torch.zeros(len(completions), device=policy.device),
        old_logprobs=reported if use_reported else own,
        entropy=entropy,
        sampler_logprobs=reported if is_other_engine else None,
    )


def _padded(rows: Sequence[list[float] | None], mask: Tensor) -> Tensor | None:
    """[N, T], or None unless every row is known."""
    if any(row is None for row in rows):
        return None
    padded = pad_sequence([torch.tensor(row, dtype=torch.float32) for row in rows], batch_first=True)
    return padded.to(mask.device).where(mask, 0)
