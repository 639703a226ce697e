"""LightningCLI's parser, with the checks on config files that it lacks."""

import re
from os import PathLike
from pathlib import Path
from typing import Any

import jsonargparse
import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from maxent_lightning.config.yaml_files import read_yaml, walk
from maxent_lightning.errors import require

_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
_OCTAL_OR_BASE_60 = re.compile(r"[-+]?0[0-9_]+|.*:.*")


class Parser(LightningArgumentParser):
    def parse_path(self, path: str | PathLike, *args: Any, **kwargs: Any) -> Namespace:
        """Read the file ourselves: jsonargparse would decode it by the locale, and keep the last of a repeated key."""
        file = Path(path).expanduser()
        root = read_yaml(file)
        for keys, node in walk(root):
            require(
                node.tag not in _NUMBER_TAGS or not _OCTAL_OR_BASE_60.fullmatch(str(node.value)),
                f"{file}, line {node.start_mark.line + 1}: YAML would change the value of {'.'.join(keys)}. "
                "Write a number without leading zeros, and a time or text in quotes.",
            )
        with jsonargparse.Path(file).relative_path_context():
            return self.parse_string(yaml.serialize(root), file.name, *args, **kwargs)

    def refuse_missing_values(self, config: Namespace) -> None:
        """jsonargparse lets `key:` with nothing after it pass for any type, and a switch would then be off."""
        defaults = self.get_defaults()
        for key, value in config.items():
            if value is None and defaults.get(key) is not None:
                require(self._takes_null(key), f"{key} has no value. Give it one, or remove it to get the default.")

    def _takes_null(self, key: str) -> bool:
        try:
            self.validate(Namespace({key: None}), skip_unset=False, skip_required=True)
        except TypeError:
            return False
        return key not in (self.groups or {})
