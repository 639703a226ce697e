"""Turning the libraries' ways of saying that the user must change something into our own short messages."""

import argparse
import difflib
import os
import re
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import yaml
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from maxent_lightning.errors import RunError, UsageError, require

_UNKNOWN_KEY = re.compile(
    r"unrecognized arguments: --([\w.]+)"
    r"|Group '([\w.]+)' does not accept option '([\w.]+)'"
    r"|^Option '([\w.]+)' is not accepted"
)
_OUT_OF_MEMORY = (
    "Out of memory. Lower model.update.micro_batch_tokens or sampler.memory_gb, turn on "
    "model.policy.activation_checkpointing, or train adapters with model.policy.lora."
)


@contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except (argparse.ArgumentError, MisconfigurationException) as error:
        raise UsageError(str(error)) from error
    except ValueError as error:
        if isinstance(error.__cause__, UsageError):  # jsonargparse wraps what the check of an optional group raises
            raise error.__cause__ from None
        raise
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error):
            raise RunError(_OUT_OF_MEMORY) from error
        if str(error).startswith("Error(s) in loading state_dict"):
            reason = str(error).splitlines()[1].strip()[:300]
            raise UsageError(f"ckpt_path holds another model than model.policy describes: {reason}") from error
        raise
    except SIGTERMException:  # Lightning would exit as if the run were done
        sys.exit(128 + signal.SIGTERM)


def check_config_files(arguments: list[str]) -> None:
    """Name the file that is no config, and refuse a key given twice, of which YAML would silently keep the last."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    finder.add_argument("-c", "--config", action="append", default=[])
    for path in filter(os.path.isfile, finder.parse_known_args(arguments)[0].config):
        try:
            with Path(path).open("rb") as file:
                root = yaml.compose(file, yaml.SafeLoader)
        except (OSError, RecursionError, yaml.YAMLError) as error:
            raise UsageError(f"{path} cannot be read as YAML: {error}") from error
        if not isinstance(root, yaml.MappingNode):
            raise UsageError(f"{path} must hold sections such as `model:` and `data:`.")
        _refuse_repeated_keys(root, path, seen=set())


def _refuse_repeated_keys(node: yaml.Node, path: str, seen: set[yaml.Node]) -> None:
    if node in seen or isinstance(node, yaml.ScalarNode):  # an alias leads to a node again
        return
    seen.add(node)
    children = node.value
    if isinstance(node, yaml.MappingNode):
        keys, children = set(), [value for _, value in node.value]
        for key, _ in node.value:
            require(
                str(key.value) not in keys, f"{path}, line {key.start_mark.line + 1}: `{key.value}` is given twice."
            )
            keys.add(str(key.value))
    for child in children:
        _refuse_repeated_keys(child, path, seen)


def with_suggestion(message: str, known_keys: Iterable[str]) -> str:
    """If the message is about an unknown key, say which known one it resembles, also from another group."""
    found = _UNKNOWN_KEY.search(message)
    if not found:
        return message
    key, known_keys = ".".join(filter(None, found.groups())), list(known_keys)
    misplaced = [known for known in known_keys if known.rpartition(".")[2] == key.rpartition(".")[2]]
    guesses = difflib.get_close_matches(key, known_keys, 1, 0.9) or difflib.get_close_matches(key, misplaced, 1, 0)
    guesses = guesses or difflib.get_close_matches(key, known_keys, 1, 0.75)
    return f"There is no setting {key}. " + (f"Did you mean {guesses[0]}?" if guesses else "--help lists them all.")
