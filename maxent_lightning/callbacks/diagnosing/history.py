"""The little of a run's metrics that the checks read."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import SupportsFloat

SHORT, LONG = 5, 10
"""The rollouts that a check looks back on."""

METRICS = {
    "entropy": "train/maxent/policy_entropy_mean",
    "entropy_target": "train/maxent/entropy_target",
    "without_signal": "train/frac_reward_zero_std",
    "unscored": "train/frac_unscored",
    "correct": "train/completions/correct_frac",
    "trained": "train/completions/trained_frac",
    "truncated": "train/completions/clipped_frac",
    "longest": "train/completions/max_length",
    "timeouts": "train/grader_timeouts",
    "gap": "train/sampler/logprob_gap",
}


@dataclass
class History:
    """A figure that is not known is NaN, which passes no threshold: a check without its metrics stays silent."""

    first_entropy: float = math.nan
    recent: list[dict[str, float]] = field(default_factory=list)
    """One reading for each of the last rollouts."""

    def add(self, metrics: Mapping[str, SupportsFloat]) -> None:
        logged = {key: float(metrics[name]) for key, name in METRICS.items() if name in metrics}
        reading = {key: value for key, value in logged.items() if math.isfinite(value)}
        self.recent = [*self.recent, reading][-LONG:]
        if math.isnan(self.first_entropy):
            self.first_entropy = reading.get("entropy", math.nan)

    def median(self, key: str) -> float:
        """One odd rollout does not move it, and a real change shows after three."""
        return statistics.median(self._last(key, SHORT))

    def mean(self, key: str, count: int) -> float:
        return statistics.fmean(self._last(key, count))

    def _last(self, key: str, count: int) -> list[float]:
        values = [reading[key] for reading in self.recent[-count:] if key in reading]
        return values if len(values) == count else [math.nan]
