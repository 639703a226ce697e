import torch
from torch import nn

from maxent_lightning import ClipConfig, ListwiseConfig, ObjectiveConfig, SeedGrpoConfig
from maxent_lightning.boxes import final_answer
from maxent_lightning.objectives.advantages import group_advantages, with_entropy_bonus
from maxent_lightning.objectives.listwise import ListwiseLoss, reward_distribution
from maxent_lightning.objectives.loss import Targets
from maxent_lightning.objectives.masked import masked_mean
from maxent_lightning.objectives.seed_grpo import seed_scale, seed_strength, semantic_entropy
from maxent_lightning.objectives.surrogates import kl_estimate
from maxent_lightning.objectives.token_loss import TokenLoss
from maxent_lightning.objectives.xdr import weight_diagnostics, xdr_weights
from maxent_lightning.policy.head import Head
from maxent_lightning.policy.scoring import token_mask
from maxent_lightning.rollout import Coefficients
from tests.support.golden import assert_matches, cases


def tensor(values):
    return None if values is None else torch.tensor(values, dtype=torch.float32)


def everything(like):
    return torch.ones_like(like, dtype=torch.bool)


@cases("advantages")
def test_advantages(case):
    rewards = tensor(case.input["rewards"])
    assert_matches(case, advantages=group_advantages(rewards, everything(rewards), case.input["scale_rewards"]))


@cases("entropy_bonus")
def test_entropy_bonus(case):
    rewards, entropy = tensor(case.input["rewards"]), tensor(case.input["mean_token_entropy"])
    weight = case.input["policy_entropy_bonus_coef"]
    assert_matches(case, rewards=with_entropy_bonus(rewards, everything(rewards), entropy, weight))


@cases("token_loss")
def test_token_loss_through_the_chunked_head(case):
    given, old = case.input, case.input["config"]
    is_active = old["dr_grpo_denominator_mode"] == "active_tokens"
    config = ObjectiveConfig(
        name=old["objective"],
        alpha=old["maxent_alpha"],
        aggregation="dr_grpo_active_tokens" if is_active else old["grpo_loss_type"],
        clip=ClipConfig(low=old["epsilon"], high=old["epsilon_high"], ratio_cap=old["delta"]),
    )
    mask, logits = tensor(given["mask"]).bool(), tensor(given["logits"]).requires_grad_()
    identity = nn.Linear(6, 6, bias=False)
    nn.init.eye_(identity.weight)
    head = Head(identity, given["valid_vocab_size"])
    scores = head.score(logits.flatten(0, 1), torch.tensor(given["token_ids"]).flatten(), old["temperature"], True)
    logprobs, entropy = (each.view_as(mask) for each in scores)
    reference = tensor(given["ref_logps"])
    targets = Targets(mask, tensor(given["advantages"]), None, tensor(given["old_logps"]), None, reference)
    loss = TokenLoss(
        config,
        targets,
        Coefficients(alpha=config.alpha, beta=old["beta"]),
        max_completion_length=old["max_completion_length"],
        vocab_size=head.vocab_size,
    )

    rows = torch.arange(len(mask))
    sum(loss.part(part, logprobs[part], entropy[part], logprobs) for part in rows.split(3)).backward()
    report = loss.report(logprobs.detach(), entropy.detach())
    kl = masked_mean(kl_estimate(logprobs.detach(), reference).flatten(), mask.flatten()) if old["beta"] else None
    assert_matches(
        case, loss=report["loss/total"], grad_logits=logits.grad, kl=kl, clip_fraction=report["clip_ratio/region_mean"]
    )


@cases("listwise")
def test_listwise_loss_one_row_at_a_time(case):
    given, old = case.input, case.input["config"]
    has_clip = old["maxent_use_clip_objective"]
    listwise = ListwiseConfig(
        tau=old["maxent_tau"],
        q_temperature=old["maxent_q_temperature"],
        q_epsilon=old["maxent_q_epsilon"],
        length_normalize_reference=old["maxent_length_normalize_ref"],
        length_normalize_policy=old["maxent_length_normalize_policy"],
        skip_zero_variance_groups=old["maxent_listwise_skip_zero_variance_groups"],
        clip_coef=old["maxent_clip_objective_coef"] * has_clip,
        clip_baseline=old["maxent_clip_adv_baseline"],
        clip_range=old["maxent_clip_range"],
    )
    config = ObjectiveConfig(
        "maxent_listwise", listwise=listwise, clip=ClipConfig(low=old["epsilon"], high=old["epsilon_high"])
    )
    rewards, lengths = tensor(given["rewards"]), torch.tensor(given["lengths"]).flatten()
    mask = token_mask(lengths, int(lengths.max()))

    def per_token(sums):
        return sums.view(-1, 1) * mask / lengths.view(-1, 1)

    q = reward_distribution(rewards, everything(rewards), listwise)
    old_logprobs, reference = per_token(tensor(given["old_seq_logps"])), per_token(tensor(given["ref_seq_logps"]))
    targets = Targets(mask, torch.zeros(len(mask)), q.flatten(), old_logprobs, None, reference)
    loss = ListwiseLoss(config, targets, Coefficients(beta=old["beta"], tau=listwise.tau), group_size=rewards.shape[1])
    sums = tensor(given["seq_logps"]).requires_grad_()
    known = per_token(sums).detach()
    for row in torch.arange(len(mask)).split(1):
        loss.part(row, per_token(sums)[row], None, known).backward()

    report = loss.report(known, known)
    assert_matches(
        case,
        q=q,
        weights=loss.weights,
        weight_entropy=report["weight_entropy"],
        policy_loss=report["loss/policy"],
        clip_loss=report.get("loss/clip"),
        loss=report["loss/total"],
        grad_seq_logps=sums.grad,
    )
    assert not sums.grad.flatten()[~loss.rows_with_gradient()].any()


@cases("semantic_entropy")
def test_seed_grpo(case):
    given = case.input
    alpha, by_max_entropy, by_length = given["config"].values()
    config = SeedGrpoConfig(alpha=alpha, normalize_by_max_entropy=by_max_entropy, length_normalize=by_length)
    scores = tensor(given["seq_logps"]) / (tensor(given["lengths"]) if config.length_normalize else 1)
    entropy = semantic_entropy([[final_answer(text) for text in group] for group in given["completions"]], scores)
    strength = seed_strength(config, scores.shape[1])
    assert_matches(case, semantic_entropy=entropy, scale=seed_scale(entropy, strength), alpha_effective=strength)


@cases("xdr_weights")
def test_xdr(case):
    given = case.input
    rewards = tensor(given["rewards"])
    utilities = tensor(given["advantages"]) * tensor(given["lengths"]) / given["max_completion_length"]
    rows = tensor(given["row_mask"]).bool() if given["row_mask"] else everything(rewards)
    weights = xdr_weights(utilities, rows, given["xdr_tau"], tensor(given["distinct_correct_modes"]))
    effective, incorrect = weight_diagnostics(weights, rewards)
    assert_matches(case, row_weights=weights, effective_rollouts=effective, incorrect_mass=incorrect)
