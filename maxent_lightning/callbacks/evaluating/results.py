"""Storing an evaluation as it goes."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from maxent_lightning.parallel import Parallel
from maxent_lightning.storage import evaluations


def results_folder(trainer: Trainer, job: str) -> Path:
    return evaluations.job_folder(Path(trainer.default_root_dir), job, in_training=trainer.state.fn == "fit")


class StepResults:
    """All ranks call it and the first writes, so that a failure stops them all."""

    def __init__(self, job: Path, step: int, parallel: Parallel) -> None:
        self._folder, self._step, self._parallel = evaluations.step_folder(job, step), step, parallel
        parallel.on_first_rank(lambda: evaluations.begin(self._folder))

    def add(self, records: Iterable[Mapping[str, Any]]) -> None:
        self._parallel.on_first_rank(lambda: evaluations.add_records(self._folder, records))

    def finish(self, metrics: Mapping[str, float], settings: Mapping[str, Any]) -> None:
        self._parallel.on_first_rank(lambda: evaluations.finish(self._folder, self._step, metrics, settings))
