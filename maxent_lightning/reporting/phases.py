"""Where a step's time goes."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from maxent_lightning.reporting.runs import Run

PHASES = ("sample", "reward", "weigh", "update", "other")
"""They follow one another, and add up to the step."""
OVERLAPPING = {"sync": "sending weights to vLLM, within sampling", "sample_ahead": "sampling during the update"}


@dataclass(frozen=True)
class Timing:
    """Mean seconds per step."""

    phases: dict[str, float]
    overlapping: dict[str, float]
    tokens_per_second: float

    @property
    def step(self) -> float:
        return sum(self.phases.values())


def timing_of(runs: Sequence[Run]) -> Timing | None:
    timed = [run for run in runs if total(run, "train/time/step") and _is_a_fair_sample(run)]
    if not timed:
        return None

    def per_step(name: str) -> float:
        """Over all steps, since one that reuses a rollout has no sampling."""
        return fmean(total(run, f"train/time/{name}") / len(run.metrics["train/time/step"]) for run in timed)

    phases = {name: per_step(name) for name in PHASES[:-1]}
    phases["other"] = max(0.0, per_step("step") - sum(phases.values()))
    overlapping = {name: seconds for name in OVERLAPPING if (seconds := per_step(name))}
    return Timing(phases, overlapping, sum(map(_tokens, timed)) / sum(total(run, "train/time/step") for run in timed))


def has_every_step(run: Run) -> bool:
    steps = run.metrics.get("train/time/step", {})
    return len(steps) == max(steps, default=0) - min(steps, default=1) + 1


def _is_a_fair_sample(run: Run) -> bool:
    """Where a rollout feeds several steps, logging only some of them may miss all that sample."""
    return has_every_step(run) or len(run.metrics.get("train/time/sample", {})) == len(run.metrics["train/time/step"])


def total(run: Run, metric: str) -> float:
    return float(np.nansum(run.series(metric)[1]))


def _tokens(run: Run) -> float:
    rates = run.metrics.get("train/time/tokens_per_second", {})
    return float(np.nansum([rates.get(step, 0) * seconds for step, seconds in run.metrics["train/time/step"].items()]))
