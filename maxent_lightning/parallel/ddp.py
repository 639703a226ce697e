"""DDP: every rank has the whole model, and gradients are averaged once per step."""

from contextlib import AbstractContextManager, nullcontext

from lightning.pytorch.strategies import DDPStrategy

from maxent_lightning.parallel.ranks import Ranks


class Ddp(Ranks):
    def __init__(self, strategy: DDPStrategy) -> None:
        super().__init__()
        self._strategy = strategy

    def accumulating(self, is_last: bool) -> AbstractContextManager[None]:
        return nullcontext() if is_last else self._strategy.block_backward_sync()
