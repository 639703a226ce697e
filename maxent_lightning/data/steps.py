"""What Lightning iterates over. Neither is a torch DataLoader, so no strategy shards them."""

from collections.abc import Iterator
from typing import Any, Protocol

from maxent_lightning.data.stream import PromptStream

# Given no length, Lightning fetches a batch ahead, which would ask for a step before the last one has run.
_STEPS_OF_A_STREAM = 10**9


class Host(Protocol):
    """What the data needs from the LightningModule that trains on it."""

    trainer: Any
    tokenizer: Any
    seed: int
    current_epoch: int
    steps_per_rollout: int
    has_pending_updates: bool


class TrainingSteps:
    """Yields the prompt stream once for each optimizer step of a pass. The step takes prompts when it needs them."""

    def __init__(self, stream: PromptStream, host: Host) -> None:
        self._stream = stream
        self._host = host

    def __len__(self) -> int:
        """An upper bound: dynamic sampling ends a pass early."""
        rollouts = self._stream.rollouts_per_epoch
        return _STEPS_OF_A_STREAM if rollouts is None else rollouts * self._host.steps_per_rollout

    def __iter__(self) -> Iterator[PromptStream]:
        limit = self._host.trainer.limit_train_batches
        is_over = isinstance(limit, int) or limit < 1 or not self._stream.peek_rollout()
        # Lightning also counts the epoch that max_steps cut short. A run that goes on finishes that pass first.
        if is_over and self._host.current_epoch > self._stream.pass_index:
            self._stream.start_pass(self._stream.pass_index + 1)
        while self._host.has_pending_updates or self._stream.peek_rollout():
            yield self._stream

    # Without these two, Lightning warns that a resume in the middle of a pass is unreliable.
    def state_dict(self) -> dict[str, Any]:
        return self._stream.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stream.load_state_dict(state)


class ValidationStep:
    """One batch, the names of the validation sets, for Lightning to run its loop on. A callback evaluates them."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[list[str]]:
        yield self._names
