"""The maths grader: cheap rules in this process, and SymPy in a worker for what they leave open."""

import atexit
import functools
from collections.abc import Sequence
from typing import Any

from maxent_lightning.config.rewards import GraderConfig
from maxent_lightning.errors import require
from maxent_lightning.rewards.golds import after_hashes, alternatives
from maxent_lightning.rewards.maths.answers import boxed_answer, stated_answer
from maxent_lightning.rewards.maths.compare import Comparison
from maxent_lightning.rewards.maths.notation import depths, normalise
from maxent_lightning.rewards.pool import Outcome, Pending, WorkerPool

MAX_CHARACTERS = 1000
MAX_NESTING = 16


class MathGrader:
    """Compares answers with golds, from any thread."""

    def __init__(self, config: GraderConfig) -> None:
        self._config = config
        self._pool = WorkerPool("maxent_lightning.rewards.maths.worker", config.workers)

    def start(self, answer: str | None, gold: Any) -> Pending:
        """Begin a comparison whose value will be 1 or 0."""
        answer = _bare(answer or "")
        golds = [_bare(text) for text in alternatives(gold)]
        verdict: bool | None = bool(answer) and answer in golds
        if not verdict and _within_limits(answer):
            answer, golds = _normalised(answer), [_normalised(text) for text in golds if _within_limits(text)]
            golds = [text for text in golds if _within_limits(text)]  # Normalising can reveal brackets, or add text.
            verdict = _within_limits(answer) and _verdict_by_rules(answer, tuple(golds))
        if verdict is not None or self._config.fast:
            return lambda: Outcome(float(bool(verdict)))
        pending = self._pool.submit((answer, golds, self._config.memory_mb), self._config.timeout)
        return lambda: Outcome(float(bool(pending().value)), pending().failure)

    def close(self) -> None:
        """End the workers."""
        self._pool.close()


def _bare(text: str) -> str:
    """The answer alone, where a gold holds the working too."""
    return (after_hashes(text) or boxed_answer(text) or text).strip()


def _within_limits(text: str) -> bool:
    if not 0 < len(text) <= MAX_CHARACTERS:
        return False
    levels = [0, *depths(text)]
    return max(levels) - min(levels) <= MAX_NESTING


_normalised = functools.lru_cache(maxsize=8192)(normalise)


@functools.lru_cache(maxsize=8192)
def _verdict_by_rules(answer: str, golds: tuple[str, ...]) -> bool | None:
    """None if the verdict hangs on a symbolic comparison."""
    open_questions = []

    def put_off(ours: str, theirs: str) -> bool:
        open_questions.append((ours, theirs))
        return False

    if any(Comparison(put_off).equal(answer, gold) for gold in golds):
        return True
    return None if open_questions else False


_shared = MathGrader(GraderConfig())
atexit.register(_shared.close)


def math_accuracy(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 where a completion's final answer equals its gold mathematically, else 0; None where there is no gold.

    Completions are strings or lists of chat messages. A gold is a string, a number or a list of alternatives.
    """
    require(
        not isinstance(completions, str) and not isinstance(answer, str) and len(completions) == len(answer),
        "math_accuracy takes a list of completions and a list with one answer for each.",
    )
    texts = [each if isinstance(each, str) else each[-1]["content"] or "" for each in completions]
    started = [
        _shared.start(stated_answer(text), gold) if alternatives(gold) else None
        for text, gold in zip(texts, answer, strict=True)
    ]
    return [finish().value if finish else None for finish in started]
