"""Storing an evaluation as it goes."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from maxent_lightning.callbacks.directory import resumed_from
from maxent_lightning.callbacks.evaluating.evaluator import Evaluator
from maxent_lightning.storage import evaluations


def results_folder(trainer: Trainer, job: str) -> Path:
    return evaluations.job_folder(Path(trainer.default_root_dir), job, in_training=trainer.state.fn == "fit")


class StepResults:
    """All ranks call it and the first writes, so that a failure stops them all."""

    def __init__(self, job: Path, evaluator: Evaluator) -> None:
        self._folder, self._parallel = evaluations.step_folder(job, evaluator.step), evaluator.actor.parallel
        self._subject: dict[str, Any] = {"step": evaluator.step}
        if evaluator.trainer.state.fn == "validate":  # of any model, where a run's own results need no label
            self._subject["model"] = str(resumed_from(evaluator.trainer) or evaluator.actor.policy.model.name_or_path)
        self._parallel.on_first_rank(lambda: evaluations.begin(self._folder))

    def add(self, records: Iterable[Mapping[str, Any]]) -> None:
        self._parallel.on_first_rank(lambda: evaluations.add_records(self._folder, records))

    def finish(self, metrics: Mapping[str, float], settings: Mapping[str, Any]) -> None:
        self._parallel.on_first_rank(lambda: evaluations.finish(self._folder, self._subject, metrics, settings))
