"""An evaluation on disk: `step-<6 digits>/prompts.jsonl`, and beside it `summary.json`, which marks it as whole."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from maxent_lightning.errors import RunError
from maxent_lightning.evaluation.answers import answers_of, distinct_correct, mode_count
from maxent_lightning.parallel import Parallel
from maxent_lightning.rollout import Group

_VERSION = 1
_PROMPTS, _SUMMARY = "prompts.jsonl", "summary.json"


def results_folder(trainer: Trainer, prefix: str) -> Path:
    """`validate` has a folder of its own, as it may measure another model at a step that the run has stored."""
    root = Path(trainer.default_root_dir) / "evaluations"
    return (root if trainer.state.fn == "fit" else root / "validate") / prefix


def prompt_record(set_name: str, index: int, decoding: str, group: Group, *, with_text: bool) -> dict[str, Any]:
    """One line of `prompts.jsonl`. The id is the same for the same question in any run, whatever its template."""
    prompt = group.prompt
    record = {
        "set": set_name,
        "index": index,
        "id": hashlib.sha256(json.dumps(prompt.content, sort_keys=True, default=str).encode()).hexdigest()[:16],
        "decoding": decoding,
        "correct": [grade.correct for grade in group.grades],
        "rewards": [grade.reward for grade in group.grades],
        "lengths": [len(completion.token_ids) for completion in group.completions],
        "distinct": distinct_correct(group),
        "modes": mode_count(group),
    }
    if with_text:
        record |= {
            "prompt": prompt.content,
            "gold": prompt.columns.get("answer"),
            "completions": [completion.text for completion in group.completions],
            "answers": answers_of(group),
            "finish_reasons": [completion.finish_reason for completion in group.completions],
        }
    return record


class StepResults:
    """Writes one evaluation as it goes. All ranks call it and the first writes, so that a failure stops them all."""

    def __init__(self, folder: Path, step: int, parallel: Parallel) -> None:
        self.folder, self._step, self._parallel = folder / f"step-{step:06d}", step, parallel
        self._write(self._start)

    def add(self, records: Iterable[Mapping[str, Any]]) -> None:
        def append() -> None:
            with (self.folder / _PROMPTS).open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(record, default=str) + "\n" for record in records)

        self._write(append)

    def finish(self, metrics: Mapping[str, float], settings: Mapping[str, Any]) -> None:
        def summarise() -> None:
            summary = {"version": _VERSION, "step": self._step, "settings": settings, "metrics": metrics}
            unfinished = self.folder / f".{_SUMMARY}"
            unfinished.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
            unfinished.replace(self.folder / _SUMMARY)

        self._write(summarise)

    def _start(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        _clear(self.folder)

    def _write(self, write: Callable[[], None]) -> None:
        try:
            self._parallel.gather(write if self._parallel.rank == 0 else lambda: None)
        except OSError as error:
            raise RunError(f"The evaluation's results cannot be written to {self.folder}: {error}") from error


def forget_after(folder: Path, step: int) -> None:
    """Remove the results of steps that are about to be taken again."""
    for each in folder.glob("step-*"):
        number = each.name.removeprefix("step-")
        if number.isdecimal() and int(number) > step:
            _clear(each)
            if not any(each.iterdir()):
                each.rmdir()


def _clear(folder: Path) -> None:
    for name in (_SUMMARY, _PROMPTS):
        (folder / name).unlink(missing_ok=True)
