"""A conversion as text."""

import re
import textwrap
from typing import Any

import yaml

from maxent_lightning.recipes.table import Note, Topic


def config_text(config: dict[str, Any]) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def notes_text(notes: list[Note]) -> str:
    """What the user must do comes last, where a terminal still shows it."""
    paragraphs = []
    for topic in reversed(Topic):
        if items := [_item(text) for each, text in notes if each is topic]:
            paragraphs.append("\n".join([f"{topic.value}:", *items, ""]))
    return "\n".join(paragraphs)


def _item(text: str) -> str:
    return textwrap.fill(
        text, 120, initial_indent="  - ", subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )


class _Dumper(yaml.SafeDumper):
    """Keeps the lines of a prompt as lines, and quotes all text that `fit` could take for something else."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = "|" if "\n" in text else None
        if not text.replace("\n", "").isprintable() or re.fullmatch(r"[-+.\d][-+.\deE_]*", text):
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)
