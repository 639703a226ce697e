"""Reading a run's files, any of which may be damaged or someone else's."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from maxent_lightning.errors import UsageError
from maxent_lightning.storage.evaluations import PROMPTS, SUMMARY
from maxent_lightning.storage.files import read_versioned


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file that is at fault."""
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
        # A YAML error quotes the line, which may hold a secret.
        cause = "it is not valid YAML" if isinstance(error, yaml.YAMLError) else f"{type(error).__name__}: {error}"
        raise UsageError(f"Cannot read {path} ({cause}).") from error


def read_metrics(evaluation: Path) -> dict[str, float]:
    with reading(evaluation / SUMMARY):
        return {name: float(value) for name, value in dict(read_versioned(evaluation / SUMMARY)["metrics"]).items()}


def read_decodings(evaluation: Path) -> dict[str, Any]:
    """The generation settings of each way in which it drew completions."""
    with reading(evaluation / SUMMARY):
        return dict(read_versioned(evaluation / SUMMARY)["settings"])


def read_records(evaluation: Path) -> list[dict[str, Any]]:
    read_metrics(evaluation)  # the summary holds the version of both files
    with reading(evaluation / PROMPTS), (evaluation / PROMPTS).open(encoding="utf-8-sig") as lines:
        return [json.loads(line) for line in lines if line.strip()]
