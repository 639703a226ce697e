"""Keeping one bad gradient from ruining the model."""

import logging
from dataclasses import dataclass

from maxent_lightning.errors import RunError

log = logging.getLogger(__name__)


@dataclass
class SkippedSteps:
    """Counts the steps whose gradient was not finite."""

    total: int = 0
    in_a_row: int = 0

    def record(self, is_finite: bool, step: int, limit: int, *, is_routine: bool = False) -> None:
        """Stop the run at `limit` in a row. Overflows are routine while a float16 loss scale finds its level."""
        if is_finite:
            self.in_a_row = 0
            return
        self.total += 1
        if is_routine:
            return
        self.in_a_row += 1
        log.warning("Step %d has a non-finite gradient and is skipped.", step)
        if self.in_a_row >= limit:
            raise RunError(
                f"The gradient was not finite in {limit} steps in a row (model.optimizer.max_nonfinite_steps). "
                "The weights are those of the last good step. Look for huge rewards, or lower the learning rate."
            )
