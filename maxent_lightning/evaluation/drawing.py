"""Drawing and grading a whole set of prompts, a batch at a time, without disturbing training."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from maxent_lightning.callbacks.host import Acting, as_host, parallel_of
from maxent_lightning.config.generation import GenerationConfig
from maxent_lightning.policy.model import Policy, without_dropout
from maxent_lightning.rewards import RewardSet
from maxent_lightning.rollout import Group, Prompt
from maxent_lightning.sampling.actor import Actor, Drawn


@runtime_checkable
class Display(Protocol):
    """A progress bar that can follow an evaluation."""

    def show_activity(self, name: str, start: float, end: float) -> None:
        """The next draw takes this activity from one share of its work to another."""


@contextmanager
def evaluating(trainer: Trainer, module: LightningModule) -> Iterator[Actor]:
    """The module's actor, or one made for its model, at the precision of training.

    A user's reward may draw random numbers, so the global generators are put back afterwards.
    """
    with isolate_rng(), torch.no_grad():
        if isinstance(module, Acting):
            actor = module.actor
        else:
            host = as_host(module)
            actor = Actor(Policy(host.model, len(host.tokenizer)), host.tokenizer, parallel=parallel_of(module))
        with trainer.precision_plugin.forward_context(), without_dropout(actor.policy.model):
            yield actor


@dataclass(frozen=True)
class Drawing:
    """How one pass over a set is drawn."""

    generation: GenerationConfig
    rewards: RewardSet
    batch_size: int
    seed: int
    context_length: int | None = None
    """If given, a long prompt shortens its completions so that the two fit in this many tokens."""

    @property
    def decoding(self) -> str:
        return "greedy" if self.generation.top_k == 1 else "sampled"

    def batches(self, trainer: Trainer, actor: Actor, name: str, prompts: Sequence[Prompt]) -> Iterator[Drawn]:
        """The set's groups, in order. The random numbers are the same at every step, so that results are paired."""
        bar = trainer.progress_bar_callback
        for start in range(0, len(prompts), self.batch_size):
            batch = prompts[start : start + self.batch_size]
            if isinstance(bar, Display):
                activity = f"evaluating {name} ({self.decoding})"
                bar.show_activity(activity, start / len(prompts), (start + len(batch)) / len(prompts))
            yield self._draw(actor, batch, (self.seed, zlib.crc32(name.encode()), start), trainer.global_step)

    def _draw(self, actor: Actor, prompts: Sequence[Prompt], seed: tuple[int, ...], step: int) -> Drawn:
        places_by_cap = defaultdict(list)
        for place, prompt in enumerate(prompts):
            places_by_cap[self._cap(prompt)].append(place)
        drawn = Drawn()
        groups: dict[int, Group] = {}
        for cap, places in places_by_cap.items():
            generation = replace(self.generation, max_completion_length=cap)
            # Four numbers, where a seed of training has three: the two can never be the same.
            part = actor.draw([prompts[place] for place in places], generation, self.rewards, (*seed, places[0]), step)
            groups.update(zip(places, part.groups, strict=True))
            drawn.extend(part)
        return replace(drawn, groups=[groups[place] for place in range(len(prompts))])

    def _cap(self, prompt: Prompt) -> int:
        cap = self.generation.max_completion_length
        return cap if self.context_length is None else min(cap, self.context_length - len(prompt.token_ids))
