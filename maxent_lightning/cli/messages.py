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
_QUOTED = r"'(\w+)'"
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


def reworded(message: str, known_keys: Iterable[str]) -> str:
    """The parser's complaint in a line, where it is one of the common ones."""
    if found := _UNKNOWN_KEY.search(message):
        return _unknown(".".join(filter(None, found.groups())), list(known_keys))
    key = found[1] if (found := re.match(r'Parser key "([\w.]+)"', message)) else None
    if key and (found := re.search(r"Option '([\w.]+)' is not accepted", message)):
        return f"There is no setting {found[1]} under {key}. --{key}.help lists them."
    if key and (found := re.fullmatch(r".*\s+Expected a typing.Literal\[(.*)\]\. Got value: (.*)", message)):
        return f"{key} must be one of {', '.join(re.findall(_QUOTED, found[1]))}, not {found[2]}."
    if key and (found := re.fullmatch(r".*\s+Expected a <class 'list'>\. Got value: (.*)", message)):
        return f"{key} must be a list, such as [{found[1]}]."
    return message


def _unknown(key: str, known_keys: list[str]) -> str:
    """Suggest the key that it misspells, or else the one of that name in another group, best of the same section."""
    section, name = key.partition(".")[0], key.rpartition(".")[2]
    misplaced = [known for known in known_keys if known.rpartition(".")[2] == name]
    misplaced = [known for known in misplaced if known.startswith(f"{section}.")] or misplaced
    guesses = difflib.get_close_matches(key, known_keys, 1, 0.9) or difflib.get_close_matches(key, misplaced, 1, 0)
    guesses = guesses or difflib.get_close_matches(key, known_keys, 1, 0.75)
    return f"There is no setting {key}. " + (f"Did you mean {guesses[0]}?" if guesses else "--help lists them all.")
