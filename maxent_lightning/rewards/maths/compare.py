"""Comparing two answers by their structure: lists, tuples, intervals, matrices, equations, units and numbers.

What is left at the leaves, such as two algebraic expressions, goes to a function that the caller supplies.
"""

import re
from collections.abc import Callable, Sequence

from maxent_lightning.rewards.maths.notation import compact, enclosed, split
from maxent_lightning.rewards.maths.quantities import number, rounding_error, split_unit, units_agree
from maxent_lightning.rewards.maths.structure import (
    as_interval,
    is_name,
    matrix_rows,
    option_letter,
    parts,
    readings,
    renamed,
)

_RELATION = re.compile(r"[<>]|\\(?:le|ge|ne)(?![a-z])")
_DATE = re.compile(r"\d{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12]\d|3[01])")
_CONVERSIONS = {"%": r"\frac{{{}}}{{100}}", "°": r"\frac{{({}) \pi}}{{180}}"}


class Comparison:
    """Each method takes the answer and then the gold, both normalised."""

    def __init__(self, symbolic: Callable[[str, str], bool]) -> None:
        self._symbolic = symbolic

    def equal(self, answer: str, gold: str) -> bool:
        """Whether the answer says what the gold says."""
        if compact(answer) == compact(gold):
            return bool(compact(gold))
        if option_letter(answer) == compact(gold).strip("()"):
            return True
        return any(self._lists(ours, theirs) for ours in readings(answer) for theirs in readings(gold))

    def _lists(self, answer: str, gold: str) -> bool:
        answers, golds = parts(answer), parts(gold)
        if not answers or not golds:
            return False
        if len(golds) == 1 and all(self._item(each, golds[0]) for each in answers):
            return True
        if len(answers) == len(golds) > 1:
            return self._in_any_order(answers, golds)
        # A tuple may be written without its parentheses, but a set has no order.
        for bare, whole, items in ((answer, golds, answers), (gold, answers, golds)):
            if len(whole) == 1 and len(items) > 1 and not enclosed(bare) and "\\pm" not in bare:
                if all(re.match("[xyz] ?=", item) for item in items):  # Named coordinates may come in any order.
                    items = sorted(items)
                wrapped = f"({','.join(items)})"
                return self._item(wrapped, whole[0]) if bare is answer else self._item(whole[0], wrapped)
        return False

    def _in_any_order(self, answers: list[str], golds: list[str]) -> bool:
        left = list(answers)
        for gold in golds:
            left.sort(key=lambda each: compact(each) != compact(gold))
            match = next((each for each in left if self._item(each, gold)), None)
            if match is None:
                return False
            left.remove(match)
        return True

    def _in_order(self, answers: Sequence[str], golds: Sequence[str]) -> bool:
        return len(answers) == len(golds) and all(map(self.equal, answers, golds))

    def _item(self, answer: str, gold: str) -> bool:
        if compact(answer) == compact(gold):
            return True
        answers, golds = _exact_then_rounded(answer), _exact_then_rounded(gold)
        if not re.search(r"\.\d", gold):  # Only a gold that is itself a decimal can ask for the rounded value.
            answers = answers[:1]
        return any(self._statement(ours, theirs) for ours in answers for theirs in golds)

    def _statement(self, answer: str, gold: str) -> bool:
        if _RELATION.search(answer) or _RELATION.search(gold):
            return self._inequality(answer, gold)
        ours, theirs = split(answer, r"=|\\in(?![a-z])"), split(gold, r"=|\\in(?![a-z])")
        if len({number(side) for side in ours} - {None}) > 1:
            return False
        if len(ours) == len(theirs) == 1:
            return self._value(answer, gold)
        if len(ours) == 1 or len(theirs) == 1:
            named = len(theirs) != 2 or is_name(theirs[0])
            return named and self.equal(ours[-1], theirs[-1])
        value = renamed(ours[0], ours[-1], theirs[0])
        if value is not None and self.equal(value, theirs[-1]):
            return True
        return self._symbolic(f"{ours[0]}={ours[-1]}", f"{theirs[0]}={theirs[-1]}")

    def _inequality(self, answer: str, gold: str) -> bool:
        (our_name, ours), (their_name, theirs) = as_interval(answer), as_interval(gold)
        if ours and theirs:
            return (our_name == their_name or not our_name or not their_name) and self._value(ours, theirs)
        return bool(_RELATION.search(answer) and _RELATION.search(gold)) and self._symbolic(answer, gold)

    def _value(self, answer: str, gold: str) -> bool:
        ours, theirs = matrix_rows(answer), matrix_rows(gold)
        if ours and theirs:
            return len(ours) == len(theirs) and all(map(self._in_order, ours, theirs))
        if "\\begin" in answer and "\\begin" in gold:  # A multiple or a sum of matrices.
            return self._symbolic(answer, gold)
        (our_brackets, our_items), (their_brackets, their_items) = _sequence(answer), _sequence(gold)
        if len(our_items) > 1 or len(their_items) > 1:
            alike = our_brackets == their_brackets or bool(ours or theirs) or len(our_items) > 2
            return alike and self._in_order(our_items, their_items)
        return self._quantity(our_items[0], their_items[0])

    def _quantity(self, answer: str, gold: str) -> bool:
        (ours, our_unit), (theirs, their_unit) = split_unit(answer), split_unit(gold)
        if number(theirs) is not None and re.fullmatch(r"[-\d.]+ [mgsh]", answer):  # No variable is expected here.
            ours, our_unit = answer.split()
        if units_agree(our_unit, their_unit) and self._scalar(ours, theirs):
            return True
        if our_unit == their_unit:
            return False
        # 25% is also 1/4, and 90° is also π/2.
        if our_unit in _CONVERSIONS and their_unit in (None, "rad") and (our_unit == "%" or "\\pi" in theirs):
            return self._scalar(_CONVERSIONS[our_unit].format(ours), theirs)
        if their_unit in _CONVERSIONS and our_unit in (None, "rad") and (their_unit == "%" or "\\pi" in ours):
            return self._scalar(ours, _CONVERSIONS[their_unit].format(theirs))
        return False

    def _scalar(self, answer: str, gold: str) -> bool:
        ours, theirs = number(answer), number(gold)
        if ours is not None and theirs is not None:
            return abs(ours - theirs) <= max(rounding_error(answer), rounding_error(gold))
        if compact(answer) == compact(gold):
            return bool(compact(gold))
        if _is_prose(answer) or _is_prose(gold) or _are_labels(compact(answer), compact(gold)):
            return compact(answer).casefold().rstrip(".") == compact(gold).casefold().rstrip(".")
        if ":" in answer and ":" in gold:  # As a quotient, the time 4:30 would equal 2:15.
            return self._in_order(answer.split(":"), gold.split(":")) if split(gold, ":")[1:] else False
        return self._symbolic(answer, gold)


def _exact_then_rounded(text: str) -> list[str]:
    """Both values of `a \\approx b`; just `b` when `a` is only its name."""
    exact, *rounded = split(text, r"\\approx")
    if rounded and (not exact or re.fullmatch(r"[a-zA-Z](?:_\{\w+\})?|\\(?:theta|alpha|beta|lambda)", exact)):
        return rounded[-1:]
    return [exact, *rounded[-1:]]


def _sequence(text: str) -> tuple[str, list[str]]:
    """The brackets and items of a tuple, an interval or a vector. Anything else is one item, without brackets."""
    if (rows := matrix_rows(text)) and (len(rows) == 1 or all(len(row) == 1 for row in rows)):
        return "()", [cell for row in rows for cell in row]
    if whole := enclosed(text):
        items = split(whole[1], "[,;]")
        if len(items) > 1:
            return whole[0], items
        if whole[0] in ("()", "[]", "{}"):
            return _sequence(whole[1])
    return "", [text]


def _are_labels(*texts: str) -> bool:
    """A date is not a difference, and ABC is not the product ACB. Beside other maths, abc is still a product."""
    return any(map(_DATE.fullmatch, texts)) or all(re.fullmatch("[a-zA-Z]{3,}", text) for text in texts)


def _is_prose(text: str) -> bool:
    """Words are not products of letters, or every anagram would be right."""
    return "«" in text or bool(re.fullmatch(r"[a-zA-Z ]*(?:[a-zA-Z]{4}|(?i:\b(?:yes|no|odd)\b))[a-zA-Z ]*", text))
