"""The version of all that a run stores: its files, and the states in a checkpoint."""

from collections.abc import Mapping
from typing import Any

from maxent_lightning.errors import require

VERSION = 1
"""Raise it when an earlier release would misread what this one writes, and keep reading every lower one."""


def versioned(content: Mapping[str, Any]) -> dict[str, Any]:
    return {"version": VERSION, **content}


def check_version(stored: Mapping[str, Any], what: object = "The checkpoint") -> None:
    require(stored["version"] <= VERSION, f"{what} is from a later release. Upgrade maxent-lightning.")
