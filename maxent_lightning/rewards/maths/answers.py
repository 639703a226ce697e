"""Which part of a completion is its answer."""

import re

from maxent_lightning.boxes import answer_tag, find_boxes, last_box
from maxent_lightning.rewards.golds import after_hashes

_LONGEST_LINK = 80
_FILLER = re.compile(r"\\(?:text\w*|mathrm|mbox|q?quad)|\\[][(),;!: ]|\b[a-zA-Z](?:_\{?\w\}?)?\s*=|[\s${},;~*&()]|\\\\")
_REVISING = {"rather", "actually", "wait", "no", "equivalently", "approximately", "about", "roughly"}


def stated_answer(text: str) -> str | None:
    """The last box, with any that are listed along with it; else the answer tag; else a last line `#### 18`."""
    return boxed_answer(text) or answer_tag(text) or after_hashes(text)


def boxed_answer(text: str) -> str | None:
    """The closing run of boxes as one list. It then equals a gold of several parts, and a hedge equals no gold."""
    boxes = list(find_boxes(text))
    run = boxes[-1:]
    for box in reversed(boxes[:-1]):
        if not _links(text[box.end : run[-1].start]):
            break
        run.append(box)
    return r" \text{ and } ".join(dict.fromkeys(box.content for box in reversed(run))) or None


def _links(gap: str) -> bool:
    """Whether the text between two boxes lists them together, as opposed to moving on from the first."""
    if len(gap) > _LONGEST_LINK:
        return False
    words = _FILLER.sub(" ", gap).lower().split()
    return words in ([], ["and"], ["and/or"]) or ("or" in words and len(words) <= 5 and _REVISING.isdisjoint(words))


def seed_paper_tag(text: str) -> str | None:
    """The answer as Dr. GRPO (Liu et al. 2025) reads it under the R1 template."""
    if "</think> <answer>" not in text or "</answer>" not in text:
        return None
    answer = text.rpartition("<answer>")[2].replace("</answer>", "")
    return last_box(answer) if "\\boxed" in answer else answer
