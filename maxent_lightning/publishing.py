"""Handing metrics to Lightning under the optimizer step that they belong to."""

from collections.abc import Mapping

import torch
from lightning.pytorch import Trainer


def publish(trainer: Trainer, metrics: Mapping[str, float], *, to_loggers: bool = True) -> None:
    """Show metrics, which all ranks agree on, to callbacks and loggers.

    `LightningModule.log` would number them by batch from 0, round them to float32, and refuse most hooks.
    """
    trainer.callback_metrics.update({name: torch.tensor(value, dtype=torch.float64) for name, value in metrics.items()})
    if to_loggers:
        for logger in trainer.loggers:
            logger.log_metrics(dict(metrics), step=trainer.global_step)
