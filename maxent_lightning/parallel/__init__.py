"""All that differs between one device, DDP, FSDP and DeepSpeed."""

from maxent_lightning.parallel.base import Parallel, SamplingWeights
from maxent_lightning.parallel.choice import parallel_for
from maxent_lightning.parallel.models import load_models

__all__ = ["Parallel", "SamplingWeights", "load_models", "parallel_for"]
