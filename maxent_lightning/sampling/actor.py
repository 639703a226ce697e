"""From prompts to graded groups: the part of a step that training and evaluation share."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
from transformers import PreTrainedTokenizerBase

from maxent_lightning.config.generation import GenerationConfig
from maxent_lightning.parallel import Parallel
from maxent_lightning.policy.model import Policy
from maxent_lightning.rewards import Graded, RewardSet
from maxent_lightning.rollout import Completion, Group, Prompt
from maxent_lightning.sampling.builtin import BuiltinSampler
from maxent_lightning.sampling.sampler import Listener, Report, Request, Sampler, Source


@dataclass
class Drawn:
    """Graded groups, the same on every rank, with what it took to get them."""

    groups: list[Group] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    """Faults that were survived, such as grader timeouts, over all ranks."""
    seconds: Counter[str] = field(default_factory=Counter)
    """This rank's time in each phase."""

    def extend(self, other: "Drawn") -> None:
        self.groups += other.groups
        self.counts.update(other.counts)
        self.seconds.update(other.seconds)


class Actor:
    """A policy together with the means to draw from it."""

    def __init__(
        self,
        policy: Policy,
        tokenizer: PreTrainedTokenizerBase,
        *,
        sampler: Sampler | None = None,
        parallel: Parallel | None = None,
    ) -> None:
        self.policy, self.tokenizer = policy, tokenizer
        self.sampler, self.parallel = sampler or BuiltinSampler(), parallel or Parallel()
        self.watchers: list[Callable[[float], None]] = []
        """Called again and again while sampling, with the share of this rank's work that is done."""
        self.max_steps, self.epoch = 1, 0.0
        """How long the run is and how far it has come, for the `trainer_state` that reward functions may read."""

    def draw(
        self,
        prompts: Sequence[Prompt],
        generation: GenerationConfig,
        rewards: RewardSet,
        *,
        seed: Sequence[int],
        step: int,
        places: Sequence[int] | None = None,
        allow_stale: bool = False,
    ) -> Drawn:
        """Sample and grade a group for each prompt. Every rank passes all prompts, and does a share of the work.

        Args:
            prompts: In an order that does not depend on the rank.
            generation: What to draw.
            rewards: How to grade it.
            seed: Names this call, such as (run's seed, rollout). With a completion's place it fixes the draw.
            step: Optimizer steps behind the policy's weights.
            places: The prompts' own places, where several calls with one seed work through a set.
            allow_stale: Let an engine use older weights, or what it sampled ahead. Only training should.
        """
        source = self._source(step, allow_stale)
        mine = self._mine(make_requests(prompts, generation.num_generations, seed, places))
        started = sampled = time.perf_counter()

        def my_share() -> tuple[Graded, Report]:
            nonlocal sampled
            with ExitStack() as on_error:
                on_error.callback(rewards.close)  # or the interpreter would work off the queued grading before it exits
                completions = self.sampler.sample(source, mine, generation, _Relay(rewards, self.watchers))
                sampled, my_prompts = time.perf_counter(), [request.prompt for request in mine]
                graded = rewards.grade(my_prompts, completions, step=step, max_steps=self.max_steps, epoch=self.epoch)
                on_error.pop_all()
            return graded, self.sampler.report()

        shares, reports = zip(*self.parallel.gather(my_share), strict=True)
        drawn = Drawn([shares[i % len(shares)].groups[i // len(shares)] for i in range(len(prompts))])
        for share in shares:
            drawn.counts.update(share.counts)
        drawn.seconds.update({"sample": sampled - started, "reward": time.perf_counter() - sampled})
        drawn.extend(self._reported(reports))
        return drawn

    def announce(
        self, prompts: Sequence[Prompt], generation: GenerationConfig, seed: Sequence[int], step: int
    ) -> Drawn:
        """Tell the sampler what the next rollout will ask for. Returns no groups, only what that took."""
        started, mine = time.perf_counter(), self._mine(make_requests(prompts, generation.num_generations, seed))
        self.sampler.announce(self._source(step, allow_stale=True), mine, generation)
        drawn = self._reported(self.parallel.gather(self.sampler.report))
        drawn.seconds.update({"sample": time.perf_counter() - started})
        return drawn

    def _reported(self, reports: Sequence[Report]) -> Drawn:
        drawn = Drawn(seconds=reports[self.parallel.rank].seconds)
        for report in reports:
            drawn.counts.update(report.counts)
        return drawn

    def _source(self, step: int, allow_stale: bool) -> Source:
        return Source(self.policy, self.tokenizer, self.parallel, step, allow_stale)

    def _mine(self, requests: list[Request]) -> list[Request]:
        return requests[self.parallel.rank :: self.parallel.world_size]


def make_requests(
    prompts: Sequence[Prompt], group_size: int, seed: Sequence[int], places: Sequence[int] | None = None
) -> list[Request]:
    entropy = [*seed, len(seed)]  # the length tells (1,) from (1, 0)
    sequences = [np.random.SeedSequence(entropy, spawn_key=[place]) for place in places or range(len(prompts))]
    seeds = [(sequence.generate_state(group_size, np.uint64) >> np.uint64(1)).tolist() for sequence in sequences]
    return [Request(*request) for request in zip(prompts, seeds, strict=True)]


class _Relay(Listener):
    def __init__(self, rewards: RewardSet, watchers: list[Callable[[float], None]]) -> None:
        self._rewards, self._watchers = rewards, watchers

    def finished(self, prompt: Prompt, completion: Completion) -> None:
        self._rewards.prefetch(prompt, completion)

    def progressed(self, share: float) -> None:
        for watcher in self._watchers:
            watcher(share)
