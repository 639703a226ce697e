"""From a Lightning strategy to what it needs of us."""

from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy

from maxent_lightning.errors import require
from maxent_lightning.parallel.base import Parallel


def parallel_for(strategy: Strategy) -> Parallel:
    require(isinstance(strategy, SingleDeviceStrategy), "Only one device is supported: set trainer.devices to 1.")
    return Parallel()
