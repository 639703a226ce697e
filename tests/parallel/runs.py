"""Tiny runs whose results can be compared, whatever their strategy."""

from dataclasses import dataclass

import pytest
import torch
from lightning.pytorch import Callback

from maxent_lightning import resume
from tests.support.runs import make_data, make_module, make_trainer, merged

EMA = {"ema": {"warmup_steps": 1, "every_n_steps": 1, "momentum": 0.5}}
SMALL_PASSES = {"micro_batch_tokens": 60}
# With its default epsilon, AdamW makes a whole step of a gradient that is nothing but rounding.
_STEADY = {"optimizer": {"epsilon": 1e-5}}


def sampler(weights, **options):
    return {"class_path": "maxent_lightning.BuiltinSampler", "init_args": {"weights": weights, **options}}


@dataclass
class Outcome:
    samples: list
    metrics: list
    weights: dict
    reference: dict

    def series(self, name):
        return [metrics[f"train/{name}"] for metrics in self.metrics]


class Watcher(Callback):
    def __init__(self):
        self.samples, self.metrics = [], []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.metrics.append({name: value for name, value in outputs["metrics"].items() if "/time/" not in name})
        self.samples += [each.token_ids for group in outputs.get("groups", []) for each in group.completions]

    def on_train_end(self, trainer, module):
        self.weights = whole_weights(module)
        state = module.parallel.reference_state(module.reference) if module.reference else {}
        self.reference = module.parallel.gather(lambda: {name: each.cpu().clone() for name, each in state.items()})[0]


def whole_weights(module):
    return {name: weight.cpu().clone() for name, weight in module.parallel.whole_weights(module.model)}


def run(model_dir, steps=3, *, trainer=None, data=None, callbacks=(), resume_from=None, **groups):
    watcher = Watcher()
    trainer = make_trainer(steps, callbacks=[watcher, *callbacks], **trainer or {})
    module = make_module(model_dir, **merged(_STEADY, groups))
    path = resume_from and resume(trainer, module, str(resume_from))
    trainer.fit(module, datamodule=make_data(**data or {}), ckpt_path=path, weights_only=True)
    return Outcome(watcher.samples, watcher.metrics, watcher.weights, watcher.reference)


def assert_same(ours, expected):
    """The same completions, and all else up to rounding."""
    assert ours.samples == expected.samples
    assert ours.series("grad_norm") == pytest.approx(expected.series("grad_norm"), rel=1e-4)
    for metrics, expected_metrics in zip(ours.metrics, expected.metrics, strict=True):
        assert metrics == pytest.approx(expected_metrics, rel=1e-3, abs=1e-5, nan_ok=True)
    torch.testing.assert_close(ours.weights, expected.weights, rtol=0, atol=5e-6)
    torch.testing.assert_close(ours.reference, expected.reference, rtol=0, atol=5e-6)


def assert_identical(ours, expected):
    torch.testing.assert_close(ours.weights, expected.weights, rtol=0, atol=0)
    torch.testing.assert_close(ours.reference, expected.reference, rtol=0, atol=0)
