"""Finding the answer in a completion: `\\boxed{...}` and `<answer>...</answer>`, in time linear in the text."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_COMMAND = re.compile(r"\\(?:boxed|fbox)\s*")
_BARE_CONTENT = re.compile(r"[^\s,;.!?]*")
_BRACE_OR_ESCAPE = re.compile(r"\\[\\{}]|[{}]")
_OPENING_TAG = re.compile("<answer>", re.IGNORECASE)
_CLOSING_TAG = re.compile("</answer>", re.IGNORECASE)


class Box(NamedTuple):
    """A box with something in it, at `text[start:end]`."""

    content: str
    start: int
    end: int
    settled: bool
    """Whether it stays this very box however the text goes on."""


def closing_braces(text: str, start: int = 0) -> dict[int, int]:
    """Map the index of each `{` that is closed to that of its `}`. As in LaTeX, `\\{` and `\\}` are just symbols."""
    closing, opened = {}, []
    for match in _BRACE_OR_ESCAPE.finditer(text, start):
        if match[0] == "{":
            opened.append(match.start())
        elif match[0] == "}" and opened:
            closing[opened.pop()] = match.start()
    return closing


def find_boxes(text: str) -> Iterator[Box]:
    """The outermost boxes, left to right. One that is empty or never closed is no box."""
    command = _COMMAND.search(text)
    closing = closing_braces(text, command.end()) if command else {}
    inside_open_box = False
    while command:
        at = command.end()
        if at in closing:
            content, end, settled = text[at + 1 : closing[at]].strip(), closing[at] + 1, True
        elif text.startswith("{", at):
            content, end, settled, inside_open_box = "", at + 1, False, True
        else:
            content = bare[0] if (bare := _BARE_CONTENT.match(text, at)) else ""
            end = at + len(content)
            settled = end < len(text)
        if content:
            yield Box(content, command.start(), end, settled and not inside_open_box)
        command = _COMMAND.search(text, end)


def last_box(text: str) -> str | None:
    """The content of the last box."""
    boxes = list(find_boxes(text))
    return boxes[-1].content if boxes else None


def first_box_end(text: str) -> int | None:
    """The index just past the first box."""
    return next((box.end for box in find_boxes(text)), None)


def closes_box(text: str) -> bool:
    """Whether a text that is still growing holds its whole first box, whatever comes next."""
    return next((box.settled for box in find_boxes(text)), False)


def answer_tag(text: str) -> str | None:
    """The trimmed content of the first `<answer>...</answer>`, in any case; None if that is missing or empty."""
    opening = _OPENING_TAG.search(text)
    closing = opening and _CLOSING_TAG.search(text, opening.end())
    return (text[opening.end() : closing.start()].strip() or None) if opening and closing else None


def final_answer(text: str) -> str | None:
    """The last box, else the answer tag."""
    return last_box(text) or answer_tag(text)
