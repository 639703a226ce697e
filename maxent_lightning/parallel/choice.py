"""From a Lightning strategy to what it needs of us."""

from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy, Strategy

from maxent_lightning.errors import require
from maxent_lightning.parallel.base import Parallel
from maxent_lightning.parallel.ddp import Ddp


def parallel_for(strategy: Strategy) -> Parallel:
    if isinstance(strategy, DDPStrategy) and not isinstance(strategy, DeepSpeedStrategy):
        return Ddp(strategy)
    require(isinstance(strategy, SingleDeviceStrategy), "Set trainer.strategy to ddp.")
    return Parallel()
