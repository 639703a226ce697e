"""Pass rates, and how far to trust a mean over prompts."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

_Z = NormalDist().inv_cdf(0.975)


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples hold a correct one, which is unbiased for pass@k (Chen et al. 2021)."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def interval(values: Sequence[float], most: float = 1.0) -> tuple[float, float]:
    """A 95% interval for the mean of values from 0 to `most`.

    This is Wilson's interval at the number of coin flips whose mean would vary as much as this one does. Unlike
    mean +- 2 standard errors, it stays within the range, and is not a point when every prompt fails.
    """
    shares = [value / most for value in values]
    mean = fmean(shares)
    flips = float(len(shares))
    if len(set(shares)) > 1:
        flips *= mean * (1 - mean) / fmean((share - mean) ** 2 for share in shares)
    pull = _Z**2 / flips
    centre = (mean + pull / 2) / (1 + pull)
    radius = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4) / (1 + pull)
    return most * max(0.0, min(mean, centre - radius)), most * min(1.0, max(mean, centre + radius))
