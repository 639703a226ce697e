import numpy as np
import pytest

from maxent_lightning import UsageError
from maxent_lightning.evaluation.estimators import interval
from maxent_lightning.reporting.statistics import difference_interval, mean_interval, t_quantile

TRIALS = 1000  # a coverage of 95% is then measured to within 1.4 points


@pytest.mark.parametrize(("degrees", "tabled"), [(1, 12.706), (2, 4.303), (9, 2.262), (99, 1.984), (10**6, 1.960)])
def test_t_quantiles_match_the_tables(degrees, tabled):
    assert t_quantile(degrees) == pytest.approx(tabled, abs=1e-3)


def draw(rng, seeds, difficulty, seed_spread, centre):
    """mean@8 of an arm whose true score is `centre`: seeds and prompts each move the chance of a right answer."""
    own = rng.uniform(-0.1, 0.1, len(difficulty))  # arms differ in which prompts suit them
    chance = centre + rng.normal(0, seed_spread, (seeds, 1)) + difficulty + own
    return rng.binomial(8, chance.clip(0, 1)) / 8


def coverage(intervals, truth):
    return np.mean([each.low <= truth <= each.high for each in intervals])


@pytest.mark.parametrize("seed_spread", [0, 0.02, 0.08])
@pytest.mark.parametrize(("seeds", "other_seeds"), [(2, 2), (3, 3), (3, 5), (10, 10)])
def test_intervals_cover_the_truth_95_times_in_100(seeds, other_seeds, seed_spread):
    rng, means, differences = np.random.default_rng(0), [], []
    for _ in range(TRIALS):
        difficulty = rng.uniform(-0.2, 0.2, 60)
        a, b = draw(rng, seeds, difficulty, seed_spread, 0.55), draw(rng, other_seeds, difficulty, seed_spread, 0.45)
        means.append(mean_interval(a, most=1))
        differences.append(difference_interval(a, b))
    least, most = 0.935, 0.98 if seeds == 10 else 1  # few seeds err on the wide side
    assert least <= coverage(means, 0.55) <= most
    assert least <= coverage(differences, 0.1) <= most


def test_one_seed_covers_the_prompts_but_not_the_seeds():
    rng = np.random.default_rng(0)

    def covered(seed_spread):
        tables = (draw(rng, 1, rng.uniform(-0.2, 0.2, 60), seed_spread, 0.5) for _ in range(TRIALS))
        return coverage(map(mean_interval, tables), 0.5)

    assert 0.93 <= covered(0) <= 0.97
    assert covered(0.08) < 0.6


def test_pairing_removes_what_two_arms_share():
    rng = np.random.default_rng(0)
    b = rng.normal(size=(3, 1)) + rng.normal(size=50)
    assert difference_interval(b + 0.25, b) == pytest.approx((0.25, 0.25, 0.25))
    assert difference_interval(b[[1, 2, 0]] + 0.25, b).low < 0


def test_a_bounded_score_of_one_seed_has_the_interval_that_the_evaluation_logs():
    for values in ([0, 1, 3, 0, 2], [0] * 5, [8] * 5):
        assert mean_interval([values], most=8)[1:] == pytest.approx(interval(values, 8))


def test_seeds_that_agree_by_chance_do_not_hide_the_noise():
    rng = np.random.default_rng(0)
    scores = np.array([rng.permutation([0, 1] * 50) for _ in range(3)])
    assert mean_interval(scores) == pytest.approx(mean_interval([scores.mean(axis=0)]))
    assert mean_interval(scores).low < 0.46


def test_one_prompt_bounds_nothing():
    assert difference_interval([[1], [0]], [[0], [0]]) == (0.5, -np.inf, np.inf)


@pytest.mark.parametrize(
    ("a", "message"), [([1, 2], "shape"), ([[]], "shape"), ([[1, np.nan]], "finite"), ([[1, 2, 3]], "3 and 2 prompts")]
)
def test_unfit_scores_are_refused(a, message):
    with pytest.raises(UsageError, match=message):
        difference_interval(a, [[1, 2]])
