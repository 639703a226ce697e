"""From a strategy of a Trainer or of Fabric to what it needs of us."""

from lightning.fabric import strategies as fabric
from lightning.pytorch import strategies as trainer
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher

from maxent_lightning.errors import UsageError
from maxent_lightning.parallel.base import Parallel, Strategy
from maxent_lightning.parallel.ddp import Ddp, FabricDdp
from maxent_lightning.parallel.fsdp import Fsdp
from maxent_lightning.parallel.fsdp2 import Fsdp2

# Lightning has no name for FSDP2. Fabric's class wants a function to shard with, which `load_models` makes needless.
if "fsdp2" not in trainer.StrategyRegistry:
    trainer.StrategyRegistry.register("fsdp2", trainer.ModelParallelStrategy, "FSDP2")
if "fsdp2" not in fabric.STRATEGY_REGISTRY:
    fabric.STRATEGY_REGISTRY.register(
        "fsdp2", fabric.ModelParallelStrategy, "FSDP2", parallelize_fn=lambda model, _mesh: model
    )


def parallel_for(strategy: Strategy) -> Parallel:
    """How to work under `trainer.strategy` or `fabric.strategy`, once its processes have started."""
    match strategy:
        case trainer.SingleDeviceStrategy() | fabric.SingleDeviceStrategy():
            return Parallel(strategy)
        case trainer.DeepSpeedStrategy() | fabric.DeepSpeedStrategy():
            from maxent_lightning.parallel.zero import zero_for  # DeepSpeed is an extra

            return zero_for(strategy)
        case trainer.DDPStrategy():
            return Ddp(strategy)
        case fabric.DDPStrategy():
            return FabricDdp(strategy)
        case trainer.FSDPStrategy() | fabric.FSDPStrategy():
            return Fsdp(strategy)
        case trainer.ModelParallelStrategy() | fabric.ModelParallelStrategy():
            return Fsdp2(strategy)
    raise UsageError(f"{type(strategy).__name__} is not supported. Use ddp, fsdp2, fsdp or deepspeed_stage_1, 2 or 3.")


def trains_in_children(strategy: trainer.Strategy) -> bool:
    """Whether the process that calls `fit` only waits for the ranks, rather than being one."""
    return isinstance(strategy.launcher, _MultiProcessingLauncher)


def sharding_of(strategy: trainer.Strategy) -> str:
    """Each of these lays out the state of training in its own way, and fails or hangs on another's."""
    kinds = {
        "deepspeed": trainer.DeepSpeedStrategy,
        "fsdp": trainer.FSDPStrategy,
        "fsdp2": trainer.ModelParallelStrategy,
    }
    return next((name for name, kind in kinds.items() if isinstance(strategy, kind)), "none")
