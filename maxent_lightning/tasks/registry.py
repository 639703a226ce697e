"""Finding a task by its name, and a problem by its record."""

import json
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

from maxent_lightning.boxes import last_box
from maxent_lightning.errors import UsageError, require
from maxent_lightning.tasks.countdown import Countdown
from maxent_lightning.tasks.graph_coloring import GraphColoring
from maxent_lightning.tasks.multiples import Multiples
from maxent_lightning.tasks.problem import NO_ANSWER, Task, Verdict

TASKS: dict[str, type[Task]] = {"multiples": Multiples, "countdown": Countdown, "graph_coloring": GraphColoring}
MAX_BOXED_ANSWER = 256  # characters
MAX_BARE_ANSWER = 160


def make_task(name: str, options: Mapping[str, Any]) -> Task:
    """The built-in task of that name, with options as a config file gives them."""
    defaults = {field.name: field.default for field in fields(TASKS[name]) if field.default is not MISSING}
    for option, value in options.items():
        require(option in defaults, f"task_options: {name} has no option {option!r}. It has: {', '.join(defaults)}.")
        require(
            _types(_frozen(value)) == _types(defaults[option]),
            f"task_options.{option} must be like {json.dumps(defaults[option])}, not {value!r}.",
        )
    return TASKS[name](**{option: _frozen(value) for option, value in options.items()})


def is_task_record(answer: object) -> bool:
    """Whether a gold answer is the record of a built-in task, as JSON text or as a mapping."""
    return _read_record(answer) is not None


def judge(answer: str | Mapping[str, Any], completion_text: str) -> Verdict:
    """Check a completion against the task record that its row holds as `answer`."""
    record = _read_record(answer)
    if record is None:
        raise UsageError(f"This answer is not the record of a built-in task: {answer!r:.200}")
    problem_type = TASKS[record["verifier"]].problem_type
    try:
        problem = problem_type(**{field.name: _frozen(record[field.name]) for field in fields(problem_type)})
    except (KeyError, TypeError, UsageError) as error:
        raise UsageError(f"This task record has a missing or wrong field ({error}): {answer!r:.200}") from error
    final_answer = _final_answer(completion_text)
    return NO_ANSWER if final_answer is None else problem.check(final_answer)


def _final_answer(text: str) -> str | None:
    if r"\boxed" in text:
        box = last_box(text)
        return box.strip() if box is not None and len(box) <= MAX_BOXED_ANSWER else None
    text = text.strip()
    return text if len(text) <= MAX_BARE_ANSWER and not set(text) & set("<>\r\n") else None


def _read_record(answer: object) -> Mapping[str, Any] | None:
    if isinstance(answer, str) and '"verifier"' in answer:
        try:
            answer = json.loads(answer)
        except (ValueError, RecursionError):
            return None
    return answer if isinstance(answer, Mapping) and answer.get("verifier") in list(TASKS) else None


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _types(value: Any) -> object:
    return set(map(type, value)) if isinstance(value, tuple) else type(value)
