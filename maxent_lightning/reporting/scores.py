"""Stored evaluations, and each prompt's scores in them."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from maxent_lightning.errors import UsageError, require
from maxent_lightning.evaluation.estimators import pass_at_k

PromptKey = tuple[str, int]
"""A question's id, and how often it came before: a set may ask the same question twice."""
Scores = dict[str, dict[PromptKey, float]]
"""By metric, named as after `eval/`, and then by prompt."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file that is damaged, or is not one of ours."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
        # A YAML error quotes the line, which may hold a secret.
        cause = "it is not valid YAML" if isinstance(error, yaml.YAMLError) else f"{type(error).__name__}: {error}"
        raise UsageError(f"Cannot read {path} ({cause}).") from error


def finished_evaluations(run: Path) -> dict[int, Path]:
    """The folders of the evaluations in training, in order of step."""
    folders = (summary.parent for summary in run.glob("evaluations/eval/step-*/summary.json"))
    numbered = ((folder.name.removeprefix("step-"), folder) for folder in folders)
    return dict(sorted((int(number), folder) for number, folder in numbered if number.isdecimal()))


def read_records(evaluation: Path) -> list[dict[str, Any]]:
    path = evaluation / "prompts.jsonl"
    with reading(path), path.open(encoding="utf-8-sig") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def last_scores(run: Path | str, step: int | None = None) -> Scores:
    """Each prompt's `mean_at_<n>`, `pass_at_<n>`, `distinct_at_<n>` and `coverage_at_<n>` at the last evaluation.

    Coverage is there for the prompts whose number of answers is known. Greedy decoding gives `greedy/pass_at_1`.
    `step` chooses another evaluation than the last.
    """
    evaluations = finished_evaluations(Path(run))
    require(evaluations, f"{run} has no finished evaluation.")
    require(step is None or step in evaluations, f"{run} has no finished evaluation at step {step}.")
    folder = evaluations[max(evaluations) if step is None else step]
    records = read_records(folder)
    scores: Scores = defaultdict(dict)
    seen: Counter[tuple[str, str]] = Counter()
    with reading(folder / "prompts.jsonl"):
        for record in records:
            question = record["id"], record["decoding"]
            for name, value in _scores_of(record).items():
                scores[name][record["id"], seen[question]] = value
            seen[question] += 1
    return dict(scores)


def _scores_of(record: Mapping[str, Any]) -> dict[str, float]:
    size, correct = len(record["correct"]), sum(record["correct"])
    if size == 1:
        return {"greedy/pass_at_1" if record["decoding"] == "greedy" else "pass_at_1": float(correct)}
    scores = {
        f"mean_at_{size}": correct / size,
        f"pass_at_{size}": pass_at_k(size, correct, size),
        f"distinct_at_{size}": float(record["distinct"]),
    }
    if record["modes"]:
        scores[f"coverage_at_{size}"] = min(1.0, record["distinct"] / record["modes"])
    return scores


def score_table(runs: Sequence[Scores], metric: str) -> np.ndarray:
    """[runs, prompts] of one metric, over the prompts that all the runs have. To pair two arms, pass both and split."""
    columns = [scores.get(metric, {}) for scores in runs]
    shared = [key for key in columns[0] if all(key in each for each in columns)]
    return np.array([[each[key] for key in shared] for each in columns])
