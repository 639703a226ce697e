"""Running a model over many rows: shared among the ranks, and a micro-batch at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from maxent_lightning.parallel import Parallel
from maxent_lightning.policy.batching import plan_micro_batches
from maxent_lightning.policy.model import Policy
from maxent_lightning.policy.packing import Pair
from maxent_lightning.policy.scoring import Scorer, Scores, token_mask

_PLACEHOLDER = Pair((0,), (0,))


@dataclass(frozen=True)
class Passes:
    """Forward passes over some of the N `pairs`, whose results are [N, width] like the loss's targets."""

    pairs: Sequence[Pair]
    width: int
    temperature: float
    tail_tokens: int | None
    micro_batch_tokens: int
    parallel: Parallel

    def plan(self, policy: Policy, rows: Iterable[int]) -> list[list[list[int]]]:
        """The rows in each micro-batch of each rank."""
        return plan_micro_batches(
            {row: self.pairs[row] for row in rows},
            self.micro_batch_tokens,
            shares_prompts=policy.shares_prompts,
            world_size=self.parallel.world_size,
        )

    def run(self, policy: Policy, rows: list[int], entropy: Literal["exact", "sample"] | None) -> Scores:
        """Score one micro-batch. An empty one still runs the model, on one token, to keep in step with other ranks."""
        scorer = Scorer(self.temperature, entropy, None, self.tail_tokens, self.width)
        return scorer(policy, [self.pairs[row] for row in rows] or [_PLACEHOLDER])

    @torch.no_grad()
    def score(self, policy: Policy, rows: Iterable[int], entropy: Literal["exact", "sample"] | None) -> Tensor:
        """Log-probabilities and entropy [2, N, width] without gradient, on every rank; 0 for what was not asked for."""
        results = self.blank(policy)
        for micro_batch in self.plan(policy, rows)[self.parallel.rank]:
            record(results, micro_batch, self.run(policy, micro_batch, entropy))
        return self.parallel.sum(results)

    def mask(self, policy: Policy) -> Tensor:
        """[N, width] true for the tokens that a pass scores."""
        lengths = torch.tensor([len(pair.completion) for pair in self.pairs], device=policy.device)
        return token_mask(lengths, self.width, self.tail_tokens)

    def blank(self, policy: Policy) -> Tensor:
        return torch.zeros(2, len(self.pairs), self.width, dtype=torch.float32, device=policy.device)


def record(results: Tensor, rows: list[int], scores: Scores) -> None:
    """Write a micro-batch's scores into results [2, N, width]."""
    if rows:
        results[0, rows] = scores.logprobs.detach()
        if scores.entropy is not None:
            results[1, rows] = scores.entropy.detach()
