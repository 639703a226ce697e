"""What the config groups do with their values. Each check names the setting in full, and each range refuses NaN."""

import math
import os
from collections.abc import Iterable
from dataclasses import MISSING, fields
from typing import Any, Literal, get_args, get_origin

from maxent_lightning.errors import require


def at_least(bound: float, section: str, **values: float | None) -> None:
    for name, value in values.items():
        require(value is None or bound <= value < math.inf, f"{section}.{name} must be at least {bound}, not {value}.")


def above(bound: float, section: str, **values: float | None) -> None:
    for name, value in values.items():
        require(value is None or bound < value < math.inf, f"{section}.{name} must be above {bound}, not {value}.")


def between(low: float, high: float, section: str, **values: float | None) -> None:
    for name, value in values.items():
        require(value is None or low <= value <= high, f"{section}.{name} must be from {low} to {high}, not {value}.")


def below(bound: float, section: str, **values: float | None) -> None:
    for name, value in values.items():
        require(value is None or value < bound, f"{section}.{name} must be below {bound}, not {value}.")


def known_names(config: Any, section: str) -> None:
    """Check the fields that take one of a few names, as the command line does, for a Python caller."""
    for field in fields(config):
        literals = [hint for hint in (field.type, *get_args(field.type)) if get_origin(hint) is Literal]
        names = [name for literal in literals for name in get_args(literal) if isinstance(name, str)]
        value = vars(config)[field.name]
        if names and (isinstance(value, str) or get_origin(field.type) is Literal):
            require(value in names, f"{section}.{field.name} must be one of {', '.join(names)}, not {value!r}.")


def unused(config: Any, section: str, names: Iterable[str], reason: str) -> None:
    """Refuse settings that were changed from their defaults but would have no effect."""
    defaults = {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(config)}
    for name in names:
        require(vars(config)[name] == defaults[name], f"{section}.{name} has no effect {reason}.")


def expand_home(config: Any, name: str) -> None:
    """Let a field that holds a Hub id or a folder start with ~, or be a `Path`."""
    if (value := vars(config)[name]) is not None:
        object.__setattr__(config, name, os.path.expanduser(value))  # noqa: PTH111  (a Path would turn ./a/b into an id)
