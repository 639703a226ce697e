"""The Lightning hooks of a callback that evaluates on the Trainer's validation schedule."""

import inspect
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from maxent_lightning.callbacks.host import interrupted
from maxent_lightning.errors import require
from maxent_lightning.evaluation.results import forget_after
from maxent_lightning.evaluation.schedule import Schedule
from maxent_lightning.publishing import publish

_STATE_VERSION = 1


class ScheduledCallback(Callback, ABC):
    """Runs each of its jobs at most once per step, and under `trainer.validate`.

    A subclass names its jobs in `setup`, by the prefix of their metrics. With none, it does nothing.
    """

    def __init__(self) -> None:
        self._schedules: dict[str, Schedule] = {}
        self._validated: dict[str, float] = {}
        self._returned: list[Any] = []

    @abstractmethod
    def _evaluate(self, trainer: Trainer, module: LightningModule, job: str) -> dict[str, float]:
        """The job's metrics for the current weights, under their full names."""

    @abstractmethod
    def _folder(self, trainer: Trainer, job: str) -> Path:
        """Where the job's results go, a folder for each step."""

    def _changed_settings(self) -> list[str]:
        """The arguments that differ from their defaults. Each must be kept under its own name."""
        parameters = inspect.signature(type(self)).parameters.values()
        return [each.name for each in parameters if vars(self).get(each.name, each.default) != each.default]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for job, schedule in self._schedules.items():
            if trainer.global_step > 0 and trainer.is_global_zero:
                forget_after(self._folder(trainer, job), trainer.global_step)
            schedule.training_starts(trainer)
        self._settle(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        for schedule in self._schedules.values():
            schedule.batch_ends(trainer, batch, batch_idx)
        self._settle(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not interrupted(trainer):
            for schedule in self._schedules.values():
                schedule.training_ends(trainer)
            self._settle(trainer, pl_module)

    def _settle(self, trainer: Trainer, module: LightningModule) -> None:
        for job, schedule in self._schedules.items():
            if schedule.is_owed and not interrupted(trainer):
                publish(trainer, self._evaluate(trainer, module, job))
                schedule.settle(trainer.global_step)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated, self._returned = {}, []
        if trainer.state.fn == "validate":
            for job in self._schedules:
                publish(trainer, metrics := self._evaluate(trainer, pl_module, job))
                self._validated |= metrics
            self._returned = trainer.validate_loop._logged_outputs

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Add to what `trainer.validate` returns. Any sooner, Lightning would log it again, under a batch count."""
        for outputs in self._returned:
            outputs.update(self._validated)

    def state_dict(self) -> dict[str, Any]:
        schedules = {job: schedule.state_dict() for job, schedule in self._schedules.items()}
        return {"version": _STATE_VERSION, "schedules": schedules} if schedules else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require(state_dict["version"] <= _STATE_VERSION, "The checkpoint is from a later release of maxent-lightning.")
        for job in self._schedules.keys() & state_dict["schedules"].keys():
            self._schedules[job].load_state_dict(state_dict["schedules"][job])
