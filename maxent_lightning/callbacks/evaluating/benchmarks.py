"""Finding a benchmark's problems by its name, and solving them within a time limit."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from time import monotonic
from typing import Any

from maxent_lightning.callbacks.evaluating.evaluator import Evaluator
from maxent_lightning.callbacks.evaluating.results import StepResults
from maxent_lightning.callbacks.evaluating.sets import Sets
from maxent_lightning.config.data import SourceConfig
from maxent_lightning.config.source_names import PRESETS, SUFFIXES
from maxent_lightning.data.sources import as_source_config
from maxent_lightning.errors import RunError, require
from maxent_lightning.evaluation.drawing import Drawing
from maxent_lightning.evaluation.records import prompt_record

SUITE = ("aime", "amc", "math", "minerva", "olympiad_bench")
_TASK_NAMES = {"aime24": "aime", "math_500": "math"}  # as the papers' tables call these presets
_PRESET_BY_HUB_ID = {hub_id: preset for preset, (hub_id, *_) in PRESETS.items()}


def benchmark_sources(entries: Sequence[Any], data_dir: str | None, limit: int | None) -> list[SourceConfig]:
    """Presets under their task names, read from `data_dir` if there is one. Any other source stays as it is."""
    spelled_out = [each for entry in entries for each in (PRESETS if entry == "all" else [entry])]
    sources = [_source(entry, data_dir) for entry in spelled_out]
    return [replace(source, limit=min(filter(None, [source.limit, limit]), default=None)) for source in sources]


def _source(entry: Any, data_dir: str | None) -> SourceConfig:
    given = entry if isinstance(entry, SourceConfig) else SourceConfig(entry) if isinstance(entry, str) else None
    if given is None or (preset := _preset(given.source)) is None:
        return as_source_config(entry)
    location = preset if data_dir is None else str(_file_of(preset, Path(data_dir).expanduser()))
    return as_source_config(replace(given, source=location, name=given.name or _TASK_NAMES.get(preset, preset)))


def _preset(name: object) -> str | None:
    if not isinstance(name, str) or not name.strip() or "/" in name:
        return None
    return "aime24" if name.lower() == "aime" else _PRESET_BY_HUB_ID.get(str(as_source_config(name).source))


def _file_of(preset: str, folder: Path) -> Path:
    require(folder.is_dir(), f"benchmark_suite.data_dir: there is no directory {folder}.")
    found = [
        path
        for path in sorted(folder.iterdir())
        if (path.is_dir() or path.suffix.lower() in SUFFIXES) and _preset(path.stem) == preset
    ]
    require(found, f"benchmark_suite.data_dir: {folder} has no file for {preset}, such as {preset}.jsonl.")
    require(len(found) == 1, f"benchmark_suite.data_dir: {' and '.join(each.name for each in found)} are all {preset}.")
    return found[0].absolute()


class Attempt:
    """One run of some benchmarks. Its clock starts now."""

    def __init__(self, evaluator: Evaluator, tasks: Sets, results: StepResults, timeout: float) -> None:
        self._evaluator, self._tasks, self._results = evaluator, tasks, results
        self._started, self._timeout = monotonic(), timeout
        self.faults: Counter[str] = Counter()

    @property
    def seconds(self) -> float:
        return monotonic() - self._started

    def solve(self, drawing: Drawing) -> dict[str, list[float]]:
        """For each problem of each task, the share of its completions that are correct."""
        shares: dict[str, list[float]] = {task: [] for task in self._tasks}
        for task, prompts in self._tasks.items():
            for drawn in self._evaluator.batches(drawing, task, prompts):
                self._results.add(
                    prompt_record(task, index, drawing.decoding, group, with_text=True)
                    for index, group in enumerate(drawn.groups, len(shares[task]))
                )
                shares[task] += [fmean(grade.correct for grade in group.grades) for group in drawn.groups]
                self.faults.update(drawn.counts)
                if any(self._evaluator.actor.parallel.gather(lambda: self.seconds > self._timeout)):
                    raise RunError(f"The benchmarks ran past benchmark_suite.timeout ({self._timeout:g} s), in {task}.")
        return shares
