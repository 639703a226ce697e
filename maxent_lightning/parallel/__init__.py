"""All that differs between one device, DDP, FSDP and DeepSpeed."""

from maxent_lightning.parallel.base import Parallel
from maxent_lightning.parallel.choice import parallel_for

__all__ = ["Parallel", "parallel_for"]
