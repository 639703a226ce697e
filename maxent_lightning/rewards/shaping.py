"""Rewards for the form and the length of a completion."""

import math
import re
from collections.abc import Sequence

from maxent_lightning.config.rewards import CosineConfig, OverlongConfig, RepetitionConfig

_END_OF_ANSWER = re.compile(r"\n</answer>$", re.MULTILINE)
_STEP = re.compile(r"Step \d+:|^\d+\.|\n[-*]|First,|Second,|Next,|Finally,")


def _answer_block(text: str) -> str | None:
    """What lies between the answer tags, if the text has a think block and then an answer block, tags on own lines."""
    _, _, rest = text.removeprefix("<think>\n").partition("\n</think>\n<answer>\n")
    ends = list(_END_OF_ANSWER.finditer(rest))
    return rest[: ends[-1].start()] if ends and text.startswith("<think>\n") else None


def think_answer_format(text: str) -> float:
    """1 for a think block followed by an answer block."""
    return float(_answer_block(text) is not None)


def code_format(text: str) -> float:
    """1 if, besides, the answer block holds a Python fence."""
    return float("```" in (_answer_block(text) or "").partition("```python")[2])


def tag_count(text: str) -> float:
    """A quarter for each of the four tags that stands on its own line exactly once."""
    return sum(text.count(tag) == 1 for tag in ("<think>\n", "\n</think>\n", "\n<answer>\n", "\n</answer>")) / 4


def reasoning_steps(text: str) -> float:
    """A third for each sign of a step, up to 1."""
    return min(1.0, len(_STEP.findall(text)) / 3)


def relative_length(length: int, group: Sequence[int], correct: bool) -> float:
    """From 0.5 for the group's shortest to -0.5 for its longest; never above 0 if wrong (Kimi k1.5)."""
    shortest, longest = min(group), max(group)
    value = 0.5 - (length - shortest) / (longest - shortest) if longest > shortest else 0.0
    return value if correct else min(0.0, value)


def cosine(length: int, correct: bool, config: CosineConfig) -> float:
    """Half a cosine wave from the value at length 0 to the value at full length, where it stays."""
    if correct:
        start, end = config.max_value_correct, config.min_value_correct
    else:
        start, end = config.min_value_wrong, config.max_value_wrong
    return end + (start - end) * (1 + math.cos(math.pi * min(1.0, length / config.max_length))) / 2


def repetition_penalty(text: str, config: RepetitionConfig) -> float:
    """The penalty times the share of word n-grams that are repeats."""
    words = text.lower().split()
    grams = [tuple(words[at : at + config.n_grams]) for at in range(len(words) - config.n_grams + 1)]
    return config.max_penalty * (1 - len(set(grams)) / len(grams)) if grams else 0.0


def soft_overlong(length: int, config: OverlongConfig) -> float:
    """0, then a ramp down to -1 at `max_length` (DAPO)."""
    return max(-1.0, min(0.0, (config.max_length - config.ramp - length) / config.ramp))
