"""Whole runs of a tiny model, described as a config is."""

import zlib
from copy import deepcopy

import torch
import yaml
from jsonargparse import ArgumentParser
from lightning.pytorch import Callback, Trainer

from maxent_lightning import MaxEntGRPO, PromptDataModule

ROWS = [{"problem": f"Name a multiple of {k}" + "!" * k, "answer": str(k)} for k in range(2, 9)]

OBJECTIVES = {
    "grpo": {"name": "grpo", "beta": 0.1},
    "grpo_entropy_bonus": {"name": "grpo_entropy_bonus", "entropy_bonus": 0.3, "aggregation": "grpo"},
    "maxent_entropy": {"name": "maxent_entropy", "alpha": 0.1, "aggregation": "dr_grpo"},
    "maxent_listwise": {"name": "maxent_listwise", "beta": 0.1, "listwise": {"tau": 0.5, "clip_coef": 0.5}},
}


def checksum_reward(completion_ids, **_):
    """0 or 1, at random but the same for the same completion, so that a random model has something to learn from."""
    return [float(zlib.crc32(repr(list(ids)).encode()) & 1) for ids in completion_ids]


def constant_reward(completions, **_):
    return [0.0] * len(completions)


def merged(base, changes):
    """`base` with the nested dict `changes` laid over it."""
    result = deepcopy(base)
    for key, value in changes.items():
        both_dicts = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both_dicts else value
    return result


def model_section(model_dir, **groups):
    """A `model:` section whose completions end at uneven lengths, after a dozen tokens at most."""
    base = {
        "policy": {"name_or_path": str(model_dir)},
        "generation": {"num_generations": 4, "max_completion_length": 12, "stop": ["e", "a", "o", "1", "2"]},
        "rewards": {"functions": ["tests.support.runs.checksum_reward"]},
        "optimizer": {"learning_rate": 1e-3, "schedule": "constant"},
    }
    return merged(base, groups)


_PARSER = ArgumentParser(exit_on_error=False)
_PARSER.add_class_arguments(MaxEntGRPO, "model")


def make_module(model_dir, **groups):
    """A module from config groups given as dicts, such as `objective={"name": "grpo"}`."""
    return _PARSER.instantiate(_PARSER.parse_object({"model": model_section(model_dir, **groups)})).model


def make_data(rows=ROWS, **options):
    return PromptDataModule(rows, **{"prompts_per_rollout": 3} | options)


def make_trainer(steps=2, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    defaults = {"accelerator": "cpu", "max_steps": steps, "logger": False, "log_every_n_steps": 1, **quiet}
    return Trainer(**defaults | options)


class Recorder(Callback):
    """Keeps each step's metrics (without their `train/`), each rollout's groups, and each gradient before clipping."""

    def __init__(self):
        self.metrics, self.rollouts, self.targets, self.gradients = [], [], [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        grads = [weight.grad.flatten() for weight in module.policy.parameters() if weight.grad is not None]
        self.gradients.append(torch.cat(grads).clone())

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.module = module
        self.metrics.append({name.removeprefix("train/"): value for name, value in outputs["metrics"].items()})
        if "groups" in outputs:
            self.rollouts.append(outputs["groups"])
            self.targets.append(outputs["targets"])

    def series(self, name):
        return [metrics[name] for metrics in self.metrics]

    @property
    def samples(self):
        return [[each.token_ids for group in groups for each in group.completions] for groups in self.rollouts]

    @property
    def weights(self):
        return torch.cat([weight.detach().flatten() for weight in self.module.policy.parameters()])


def fit(model_dir, steps=2, *, data=None, trainer=None, callbacks=(), **groups):
    """Train, and return the `Recorder` that watched. `data` and `trainer` are dicts of their options."""
    recorder = Recorder()
    trainer = make_trainer(steps, callbacks=[recorder, *callbacks], **trainer or {})
    trainer.fit(make_module(model_dir, **groups), datamodule=make_data(**data or {}))
    return recorder


def write_config(folder, model_dir, **sections):
    """Write the same run as a config file and a data file for the command line. It writes to `folder / "run"`."""
    rows = folder / "rows.csv"
    rows.write_text("problem,answer\n" + "".join(f"{row['problem']},{row['answer']}\n" for row in ROWS))
    base = {
        "trainer": {"accelerator": "cpu", "max_steps": 2, "default_root_dir": str(folder / "run")},
        "model": model_section(model_dir),
        "data": {"train": {"source": str(rows)}, "prompts_per_rollout": 3},
    }
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump(merged(base, sections)))
    return str(path)
