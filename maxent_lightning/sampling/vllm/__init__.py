"""Sampling with vLLM, through a server or an engine in each rank. Importing this package does not import vLLM."""

from maxent_lightning.sampling.vllm.colocated import VllmColocatedSampler
from maxent_lightning.sampling.vllm.server import VllmServerSampler

__all__ = ["VllmColocatedSampler", "VllmServerSampler"]
