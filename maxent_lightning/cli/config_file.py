"""The run's `config.yaml`."""

import re
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from maxent_lightning import __version__
from maxent_lightning.callbacks.directory import RunWriter, run_directory
from maxent_lightning.callbacks.host import on_first_rank
from maxent_lightning.config.yaml_files import yaml_text
from maxent_lightning.storage.files import write_text
from maxent_lightning.storage.run import CONFIG

_SECRET = re.compile(
    r"(.*[_-])?(api[_-]?key|(access|secret)[_-]?key|secret|password|authorization)"
    r"|(.*(hf|hub|api|auth|access|bearer|session)[_-])?token",
    re.IGNORECASE,
)
_URL_CREDENTIALS = re.compile(r"^([a-z][a-z0-9+]*://)[^/\s]*@")


class ConfigFile(RunWriter):
    """Writes the resolved config, so that `fit --config` can run it again."""

    def __init__(self, resolved: dict[str, Any]) -> None:
        settings = without_secrets({key: value for key, value in resolved.items() if key != "ckpt_path"})
        self._text = f"# maxent-lightning {__version__}\n" + yaml_text(settings)

    def on_directory_ready(self, trainer: Trainer, module: LightningModule) -> None:
        on_first_rank(module, lambda: write_text(run_directory(trainer) / CONFIG, self._text))


def without_secrets(value: Any) -> Any:
    """Leave out keys, tokens and passwords, which are then read from the environment as their libraries provide."""
    if isinstance(value, dict):
        kept = {key: each for key, each in value.items() if not (isinstance(each, str) and _SECRET.fullmatch(str(key)))}
        return {key: without_secrets(each) for key, each in kept.items()}
    if isinstance(value, list):
        return [without_secrets(each) for each in value]
    return _URL_CREDENTIALS.sub(r"\1", value) if isinstance(value, str) else value
