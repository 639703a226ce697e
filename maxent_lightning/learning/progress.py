"""How far a run has come, beyond what Lightning counts."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from maxent_lightning.learning.batch import Batch
from maxent_lightning.learning.guard import SkippedSteps
from maxent_lightning.rollout import Group


@dataclass
class Progress:
    """The same on every rank, so that a run can resume on another number of them."""

    rollouts: int = 0
    tokens: int = 0
    """In the prompts and completions of all rows drawn."""
    pending: list[Batch] = field(default_factory=list)
    """The steps that the last rollout has yet to feed."""
    rollout_metrics: dict[str, float] = field(default_factory=dict)
    """Logged again with each of them."""
    skipped: SkippedSteps = field(default_factory=SkippedSteps)

    def begin(self, steps: list[Batch], metrics: dict[str, float]) -> None:
        self.rollouts += 1
        self.pending, self.rollout_metrics = steps, metrics

    def count_tokens(self, groups: Sequence[Group]) -> None:
        self.tokens += sum(len(g.prompt.token_ids) + len(each.token_ids) for g in groups for each in g.completions)

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"pending": [batch.state_dict() for batch in self.pending], "skipped": asdict(self.skipped)}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Progress":
        pending = [Batch.from_state_dict(batch) for batch in state["pending"]]
        return replace(cls(**state), pending=pending, skipped=SkippedSteps(**state["skipped"]))
