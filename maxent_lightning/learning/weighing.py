"""How much each completion of a rollout should count, decided once and on whole groups."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from maxent_lightning.boxes import final_answer
from maxent_lightning.config.objective import ObjectiveConfig
from maxent_lightning.errors import require
from maxent_lightning.objectives.advantages import (
    group_advantages,
    pass_at_k_advantages,
    with_answer_entropy,
    with_entropy_bonus,
)
from maxent_lightning.objectives.listwise import reward_distribution
from maxent_lightning.objectives.loss import Targets
from maxent_lightning.objectives.masked import masked_mean, masked_sum
from maxent_lightning.objectives.seed_grpo import seed_scale, seed_strength, semantic_entropy
from maxent_lightning.objectives.xdr import weight_diagnostics, xdr_weights
from maxent_lightning.rollout import Group


def weigh(
    groups: Sequence[Group], targets: Targets, config: ObjectiveConfig, max_completion_length: int
) -> tuple[Targets, dict[str, Tensor | float]]:
    """Fill in the advantages, or the listwise q. The targets' mask still covers every row, truncated or not."""
    mask, shape = targets.mask, (len(groups), -1)
    task_rewards = _per_row([[grade.reward or 0.0 for grade in group.grades] for group in groups], mask)
    scored = _per_row([[grade.reward is not None for grade in group.grades] for group in groups], mask).bool()
    truncated = _per_row([[each.finish_reason == "length" for each in group.completions] for group in groups], mask)
    in_loss = ~(truncated.bool() & config.mask_truncated)
    metrics: dict[str, Tensor | float] = {}

    rewards = task_rewards
    if config.answer_entropy:
        rewards = with_answer_entropy(rewards, [_answer_keys(group) for group in groups], config.answer_entropy)
    if config.entropy_bonus:
        assert targets.entropy is not None
        rewards = with_entropy_bonus(
            rewards, scored, masked_mean(targets.entropy, mask).view(shape), config.entropy_bonus
        )

    advantages, row_weights, q = _advantages(rewards, scored, config), in_loss.float(), None
    if config.seed_grpo:
        assert targets.old_logprobs is not None
        reduce = masked_mean if config.seed_grpo.length_normalize else masked_sum
        answers = [[final_answer(completion.text) for completion in group.completions] for group in groups]
        entropy = semantic_entropy(answers, reduce(targets.old_logprobs, mask).view(shape))
        strength = metrics["seed_grpo/alpha_effective"] = seed_strength(config.seed_grpo, rewards.shape[-1])
        scale = seed_scale(entropy, strength)
        advantages = advantages * scale.unsqueeze(-1)
        metrics |= {"seed_grpo/semantic_entropy_mean": entropy.mean(), "seed_grpo/advantage_scale_mean": scale.mean()}
    if config.xdr:
        utilities = advantages * mask.sum(-1).view(shape) / max_completion_length
        modes = _per_row([_modes_found(group) for group in groups], mask) if config.xdr.mode_adaptive else None
        row_weights = xdr_weights(utilities, scored & in_loss, config.xdr.tau, modes)
        advantages = advantages * row_weights  # the same as weighing the surrogate, as no weight is negative
    if config.is_listwise:
        row_weights = reward_distribution(rewards, scored & in_loss, config.listwise)
        q = row_weights.flatten()

    metrics["agg_eff_rollouts"], metrics["agg_incorrect_mass"] = weight_diagnostics(row_weights, task_rewards)
    return replace(targets, mask=mask & in_loss.view(-1, 1), advantages=advantages.flatten(), q=q), metrics


def _advantages(rewards: Tensor, scored: Tensor, config: ObjectiveConfig) -> Tensor:
    if config.advantage is not None:
        return config.advantage(rewards, scored).where(scored, 0)
    if config.pass_at_k:
        require(((rewards == 0) | (rewards == 1)).all(), "model.objective.pass_at_k needs every reward to be 0 or 1.")
        return pass_at_k_advantages(rewards == 1, scored, config.pass_at_k, config.scale_rewards)
    return group_advantages(rewards, scored, config.scale_rewards)


def _answer_keys(group: Group) -> list[str | int | None]:
    """None for a wrong row. A correct one whose answer cannot be told apart counts as an answer of its own."""
    return [(grade.key or row) if grade.correct else None for row, grade in enumerate(group.grades)]


def _modes_found(group: Group) -> int:
    """How many different correct answers were rewarded. A wrong one may earn a reward too, for its format."""
    keys = zip(_answer_keys(group), group.grades, strict=True)
    return len({key for key, grade in keys if key is not None and (grade.reward or 0) > 0})


def _per_row(values: Sequence[object], like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=like.device)
