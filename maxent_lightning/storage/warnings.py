"""`warnings.json`: what the health check has said about a run. A run without warnings has no such file."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from maxent_lightning.errors import UsageError, require
from maxent_lightning.storage import files

WARNINGS = "warnings.json"
_VERSION = 1


@dataclass(frozen=True)
class RunWarning:
    step: int
    """The optimizer step after which it was given."""
    kind: str
    """What went wrong, as `health.ignore` names it."""
    message: str
    """What was measured, and which settings to try."""


def read_warnings(run: Path) -> list[RunWarning]:
    """The warnings of the run in this directory, oldest first."""
    path = run / WARNINGS
    if not path.exists():
        return []
    try:
        content = files.read_json(path)
        is_known = content["version"] <= _VERSION
        entries = content["warnings"] if is_known else []
        warnings = [RunWarning(int(each["step"]), str(each["kind"]), str(each["message"])) for each in entries]
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged. Delete it to go on without the run's warnings.") from error
    require(is_known, f"{path} is from a later release. Upgrade maxent-lightning.")
    return warnings


def write_warnings(run: Path, warnings: Sequence[RunWarning]) -> None:
    """Make these the run's warnings, in place of any others."""
    path = run / WARNINGS
    if warnings:
        files.write_json(path, {"version": _VERSION, "warnings": [asdict(each) for each in warnings]})
    else:
        with files.writing(path):
            path.unlink(missing_ok=True)
