"""Reading a maths gold in the forms that data sets store it."""

import math
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from maxent_lightning.errors import require

_ANSWER_KEYS = ("answer", "answers", "final_answer", "final_answers", "solution", "ground_truth")


def alternatives(gold: Any) -> list[str]:
    """The answers that count as right; none if the row has no gold. A string is one answer, whatever it looks like."""
    if gold is None:
        return []
    if isinstance(gold, float):
        return [] if math.isnan(gold) else [format(Decimal(f"{gold:.15g}"), "f")]
    if isinstance(gold, Mapping):
        keys = [key for key in _ANSWER_KEYS if key in gold]
        require(keys, f"The gold has the fields {list(gold)}, and none of {', '.join(_ANSWER_KEYS)}.")
        return next(filter(None, (alternatives(gold[key]) for key in keys)), [])
    if isinstance(gold, Iterable) and not isinstance(gold, str | bytes):
        return [answer for item in gold for answer in alternatives(item)]
    text = after_hashes(str(gold)) or str(gold).strip()
    return [text] if text else []


def after_hashes(text: str) -> str | None:
    """What follows `####` on the last line, which is how GSM8K marks an answer."""
    _, mark, answer = text.rstrip().rpartition("\n")[2].rpartition("####")
    return (answer.strip() or None) if mark else None
