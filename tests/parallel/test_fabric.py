"""The example's loop makes the same update as the Trainer."""

import runpy
from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric, strategies
from lightning.fabric.loggers import Logger

from tests.parallel.runs import SMALL_PASSES, run
from tests.parallel.strategies import NAMES
from tests.support.runs import OBJECTIVES, make_data, make_module

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fabric_loop.py"))
GROUPS = {
    "objective": OBJECTIVES["grpo"],
    "update": SMALL_PASSES | {"updates_per_rollout": 2},
    "optimizer": {"epsilon": 1e-5},
    "seed": EXAMPLE["SEED"],
}


class Norms(Logger):
    name = version = "norms"

    def __init__(self):
        self.values = []

    def log_metrics(self, metrics, step=None):
        self.values.append(metrics["grad_norm"])

    def log_hyperparams(self, params):
        pass


def with_fabric(model_dir, options):
    """Three rollouts, of which the last is in a second epoch."""
    fabric = Fabric(**options, loggers=Norms())
    fabric.launch()
    weights = EXAMPLE["train"](fabric, make_module(model_dir, **GROUPS).config, make_data(), 3)
    return fabric.logger.values, weights


def assert_same_update(result, expected):
    norms, weights = result
    assert norms == pytest.approx(expected.series("grad_norm"), rel=1e-4)
    torch.testing.assert_close(weights, expected.weights, rtol=0, atol=5e-6)


def test_on_one_device(model_dir):
    assert_same_update(with_fabric(model_dir, {"accelerator": "cpu"}), run(model_dir, 6, **GROUPS))


@pytest.mark.parametrize("name", NAMES)
def test_on_several_ranks(cluster, name, model_dir):
    expected = cluster.alone(lambda options: run(model_dir, 6, trainer=options, **GROUPS))
    for result in cluster.run(lambda: with_fabric(model_dir, cluster.options(name, strategies))):
        assert_same_update(result, expected)


def test_mixed_precision_sees_each_update(model_dir):
    """An autocast that outlasts a step would go on using its 16-bit copies of the first weights."""
    options = {"accelerator": "cpu", "precision": "bf16-mixed"}
    assert_same_update(with_fabric(model_dir, options), run(model_dir, 6, trainer=options, **GROUPS))


@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
def test_mixed_precision_on_several_ranks(cluster, name, model_dir):
    def both():
        expected = run(model_dir, 6, trainer=cluster.options(name, precision="bf16-mixed"), **GROUPS)
        return with_fabric(model_dir, cluster.options(name, strategies, precision="bf16-mixed")), expected

    for result, expected in cluster.run(both):
        assert_same_update(result, expected)
