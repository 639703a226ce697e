"""The built-in sampler, which draws from the model in training."""

from collections.abc import Sequence

import torch

from maxent_lightning.config.checks import above
from maxent_lightning.config.generation import GenerationConfig
from maxent_lightning.policy.head import compute_dtype
from maxent_lightning.policy.model import Policy, without_dropout
from maxent_lightning.rollout import Completion
from maxent_lightning.sampling.cache import Cache, aligned
from maxent_lightning.sampling.continuous import ContinuousBatch
from maxent_lightning.sampling.drafts import Drafts
from maxent_lightning.sampling.sampler import Listener, Request, Sampler, Source
from maxent_lightning.sampling.unshared import sample_unshared

_LOGIT_COPIES = 4  # float32 rows over the vocabulary that choosing a token holds at once


class BuiltinSampler(Sampler):
    """Samples with the model in training: nothing to install, start or keep in sync.

    Args:
        memory_gb: Memory for the rows that grow at the same time, on each device. The others wait their turn, which
            changes no completion.
    """

    def __init__(self, memory_gb: float = 2.0) -> None:
        above(0, "sampler", memory_gb=memory_gb)
        self.memory_gb = memory_gb

    @torch.no_grad()
    def sample(
        self, source: Source, requests: Sequence[Request], generation: GenerationConfig, listener: Listener
    ) -> list[list[Completion]]:
        drafts = Drafts(source, requests, generation, listener)
        with source.parallel.sampling(source.policy) as policy, without_dropout(policy.model):
            if not policy.shares_prompts:
                sample_unshared(policy, drafts)
            elif requests:
                ContinuousBatch(policy, drafts, self._cache(policy, drafts)).run()
        return drafts.completions()

    def _cache(self, policy: Policy, drafts: Drafts) -> Cache:
        length = (
            max(len(group[0].prompt.token_ids) for group in drafts.groups) + drafts.generation.max_completion_length
        )
        value_bytes = compute_dtype(policy.model.get_output_embeddings().weight).itemsize
        row_bytes = aligned(length) * policy.architecture.cache_values_per_token * value_bytes
        row_bytes += _LOGIT_COPIES * policy.vocab_size * 4
        return Cache(min(drafts.count, max(1, int(self.memory_gb * 1e9 / row_bytes))), length)
