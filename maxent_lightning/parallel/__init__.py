"""All that differs between one device, DDP, FSDP and DeepSpeed."""

from maxent_lightning.parallel.base import Parallel, SamplingWeights
from maxent_lightning.parallel.choice import parallel_for, sharding_of, trains_in_children
from maxent_lightning.parallel.models import load_models

__all__ = ["Parallel", "SamplingWeights", "load_models", "parallel_for", "sharding_of", "trains_in_children"]
