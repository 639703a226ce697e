import math
from itertools import combinations
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maxent_lightning import ClipConfig, ListwiseConfig, ObjectiveConfig
from maxent_lightning.objectives.advantages import group_advantages, pass_at_k_advantages, with_answer_entropy
from maxent_lightning.objectives.aggregation import loss_weights, top_entropy_mask
from maxent_lightning.objectives.listwise import ListwiseLoss, reward_distribution
from maxent_lightning.objectives.loss import Targets
from maxent_lightning.objectives.surrogates import clipped_tokens, kl_estimate, policy_loss
from maxent_lightning.objectives.token_loss import TokenLoss
from maxent_lightning.policy.scoring import token_mask
from maxent_lightning.rollout import Coefficients

rewards_of_a_group = st.lists(st.none() | st.floats(-5, 5, width=32), min_size=2, max_size=9)
lengths_of_a_step = st.lists(st.integers(0, 6), min_size=1, max_size=6).filter(any)


def as_tensors(rewards):
    return torch.tensor([[reward or 0.0 for reward in rewards]]), torch.tensor([[r is not None for r in rewards]])


@given(rewards_of_a_group, st.booleans())
def test_unscored_rows_get_no_advantage_and_do_not_move_the_others(rewards, scale):
    values, scored = as_tensors(rewards)
    advantages = group_advantages(values, scored, scale)
    assert not advantages[~scored].any()
    if scored.any():
        alone = group_advantages(values[scored][None], scored[scored][None], scale)
        torch.testing.assert_close(advantages[scored], alone[0], atol=1e-2 if scale else 1e-5, rtol=1e-4)


@given(st.floats(-5, 5, width=32), st.integers(2, 16), st.booleans())
def test_equal_rewards_give_exactly_zero(reward, size, scale):
    assert not group_advantages(*as_tensors([reward] * size), scale).any()


@given(st.lists(st.booleans(), min_size=2, max_size=8), st.data())
def test_pass_at_k_advantages_are_those_of_enumerating_all_subsets(correct, data):
    k = data.draw(st.integers(1, len(correct) - 1))
    best = {subset: max(correct[row] for row in subset) for subset in combinations(range(len(correct)), k)}
    pass_at_k = fmean(best.values())
    expected = [fmean(v for subset, v in best.items() if row in subset) - pass_at_k for row in range(len(correct))]
    flags = torch.tensor([correct])
    assert pass_at_k_advantages(flags, flags | True, k, False)[0].tolist() == pytest.approx(expected, abs=1e-6)
    scaled = [each / (math.sqrt(pass_at_k * (1 - pass_at_k)) + 1e-4) for each in expected]
    assert pass_at_k_advantages(flags, flags | True, k, True)[0].tolist() == pytest.approx(scaled, abs=1e-5)


@given(st.lists(st.sampled_from([None, "a", "b", "c"]), min_size=2, max_size=9), st.floats(0.01, 0.99))
def test_answer_entropy_ranks_rare_above_common_above_wrong(keys, weight):
    rewards = torch.tensor([[float(key is not None) for key in keys]])
    shaped = with_answer_entropy(rewards, [keys], weight)[0].tolist()
    for key, reward in zip(keys, shaped, strict=True):
        expected = 0 if key is None else 1 - weight * math.log(keys.count(key)) / math.log(len(keys))
        assert reward == pytest.approx(expected, abs=1e-6)
        assert (reward > 0) == (key is not None)


@given(lengths_of_a_step, st.sampled_from(["grpo", "bnpo", "dr_grpo_active_tokens"]))
def test_a_mean_has_weights_that_sum_to_one_whatever_rows_are_masked(lengths, aggregation):
    mask = token_mask(torch.tensor(lengths), 6)
    weights = loss_weights(aggregation, mask, 10)
    assert weights.sum().item() == pytest.approx(1)
    assert not weights[~mask].any()


@given(lengths_of_a_step, st.floats(0.01, 1))
def test_the_top_entropy_mask_takes_the_highest_share(lengths, share):
    mask = token_mask(torch.tensor(lengths), 6)
    entropy = torch.rand(mask.shape, generator=torch.Generator().manual_seed(0))
    chosen = top_entropy_mask(entropy, mask, share)
    assert chosen.sum() == math.ceil(share * sum(lengths))
    assert (entropy[mask & ~chosen] < entropy[chosen].min()).all()


@given(st.floats(-1e4, 0), st.floats(-1e4, 0))
def test_the_kl_estimate_is_bounded_and_never_negative(logprob, reference):
    current = torch.tensor(logprob, requires_grad=True)
    kl = kl_estimate(current, torch.tensor(reference))
    kl.backward()
    assert 0 <= kl.item() <= math.exp(5)
    assert current.grad.isfinite()


@given(rewards_of_a_group, st.floats(0.05, 5))
def test_listwise_weights_are_a_softmax_of_the_scored_rewards(rewards, tau):
    values, scored = as_tensors(rewards)
    config = ObjectiveConfig("maxent_listwise", listwise=ListwiseConfig(tau=tau, q_temperature=4, q_epsilon=1e-9))
    q = reward_distribution(values, scored, config.listwise).flatten()
    targets = Targets(torch.ones(len(q), 1, dtype=torch.bool), torch.zeros(len(q)), q)
    loss = ListwiseLoss(config, targets, Coefficients(tau=tau), group_size=len(q))
    torch.testing.assert_close(loss.weights[scored], (values[scored] / (4 * tau)).softmax(-1), atol=1e-4, rtol=1e-4)

    logprobs = torch.linspace(-3, -1, len(q)).view(-1, 1).requires_grad_()
    loss.part(torch.arange(len(q)), logprobs, None, logprobs.detach()).backward()
    assert logprobs.grad.isfinite().all()
    assert not logprobs.grad[~scored[0]].any()


def surrogate_gradient(log_ratios, advantage, **settings):
    logprobs = (torch.tensor([log_ratios]) - 1).requires_grad_()
    mask = torch.ones_like(logprobs, dtype=torch.bool)
    old_logprobs = -mask.float()
    policy_loss(ObjectiveConfig(**settings), logprobs, old_logprobs, torch.tensor([advantage]), mask).sum().backward()
    return logprobs.grad[0].tolist()


def test_gspo_clips_a_row_as_a_whole():
    assert surrogate_gradient([0.5, -0.3], 1.0) == pytest.approx([0, -math.exp(-0.3)])
    assert surrogate_gradient([0.5, -0.3], 1.0, surrogate="gspo") == pytest.approx([-math.exp(0.1)] * 2)
    assert surrogate_gradient([0.5, 0.1], 1.0, surrogate="gspo") == [0, 0]


def test_cispo_caps_the_weight_and_keeps_the_gradient():
    assert surrogate_gradient([2.0, 0.1], 1.0, surrogate="cispo") == pytest.approx([-1.2, -math.exp(0.1)])
    assert surrogate_gradient([2.0], -1.0, surrogate="cispo", clip=ClipConfig(ratio_cap=5)) == pytest.approx([5])


def test_the_sampler_correction_is_per_token_and_capped():
    logprobs = torch.tensor([[-1.0, -1.0, -1.0]], requires_grad=True)
    sampled = torch.tensor([[-1.0, -0.5, -4.0]])
    targets = Targets(sampled < 0, torch.ones(1), sampler_logprobs=sampled)
    loss = TokenLoss(ObjectiveConfig(), targets, Coefficients(), max_completion_length=3, vocab_size=9, mismatch_cap=3)
    loss.part(torch.tensor([0]), logprobs, None, logprobs).backward()
    assert (-3 * logprobs.grad[0]).tolist() == pytest.approx([1, math.exp(-0.5), 3])


def test_cispo_counts_as_clipped_only_what_reaches_its_cap():
    config = ObjectiveConfig(surrogate="cispo", clip=ClipConfig(ratio_cap=5))
    low, high = clipped_tokens(config, torch.tensor([1.5, 0.5, 6, 6, 6]), torch.tensor([1.0, -1, 1, -1, 0]))
    assert (low.any(), high.tolist()) == (False, [False, False, True, True, False])


@pytest.mark.parametrize("clip", [{"ratio_cap": 5, "high": 0.3}, {"ratio_cap": 5, "low": 0.1}, {"low": 0.1, "high": 1}])
def test_cispo_refuses_bounds_that_it_would_not_use(clip):
    with pytest.raises(ValueError, match="cispo"):
        ObjectiveConfig(surrogate="cispo", clip=ClipConfig(**clip))
