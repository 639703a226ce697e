"""All that differs between one device, DDP, FSDP and DeepSpeed."""

from maxent_lightning.parallel.base import Parallel, SamplingWeights
from maxent_lightning.parallel.choice import check_can_resume, parallel_for, trains_in_children
from maxent_lightning.parallel.models import load_models

__all__ = ["Parallel", "SamplingWeights", "check_can_resume", "load_models", "parallel_for", "trains_in_children"]
