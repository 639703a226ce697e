"""The command line, started as users start it."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from maxent_lightning.cli import main
from maxent_lightning.cli.run import RunCLI
from tests.parallel.strategies import import_deepspeed
from tests.support.ranks import free_port, on_ranks
from tests.support.runs import OBJECTIVES, write_config

ROOT = Path(__file__).parents[2]
OVERLAYS = ROOT / "configs" / "strategies"
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}

pytestmark = pytest.mark.ranks


def config_in(folder, model_dir):
    return write_config(folder, model_dir, model={"objective": OBJECTIVES["grpo"], "optimizer": {"epsilon": 1e-5}})


def final_weights(folder):
    return AutoModelForCausalLM.from_pretrained(folder / "run" / "final").state_dict()


@pytest.fixture(scope="module")
def expected(tmp_path_factory, model_dir):
    folder = tmp_path_factory.mktemp("alone")
    on_ranks(lambda: main(["fit", "--config", config_in(folder, model_dir)]), 1)  # which leaves this process as it is
    return final_weights(folder)


def run_together(*commands):
    with ExitStack() as stack:
        processes = [stack.enter_context(subprocess.Popen(each, env=os.environ | LOOPBACK)) for each in commands]
        for process in processes:
            stack.callback(process.terminate)
        assert [process.wait(300) for process in processes] == [0] * len(commands)


def test_lightning_starts_the_other_ranks(tmp_path, model_dir, expected):
    fit = [sys.executable, "-m", "maxent_lightning", "fit", "--config", config_in(tmp_path, model_dir)]
    run_together([*fit, "--config", OVERLAYS / "fsdp2.yaml", "--trainer.devices", "2"])
    torch.testing.assert_close(final_weights(tmp_path), expected, rtol=0, atol=5e-6)


def test_torchrun_as_two_nodes(tmp_path, model_dir, expected):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    fit = ["-m", "maxent_lightning", "fit", "--config", config_in(tmp_path, model_dir)]
    fit += ["--config", OVERLAYS / "ddp.yaml", "--trainer.devices", "1", "--trainer.num_nodes", "2"]
    run_together(*([*torchrun, f"--node-rank={node}", *fit] for node in range(2)))
    torch.testing.assert_close(final_weights(tmp_path), expected, rtol=0, atol=5e-6)


def test_each_overlay_names_its_strategy(tmp_path, model_dir):
    import_deepspeed()
    config = config_in(tmp_path, model_dir)

    def parsed(overlay):
        RunCLI.instantiate_classes = lambda self: None  # a CPU is refused by half of them
        return RunCLI("fit", ["--config", config, "--config", str(overlay)]).config.trainer.strategy

    overlays = sorted(OVERLAYS.glob("*.yaml"))
    (names,) = on_ranks(lambda: [parsed(overlay) for overlay in overlays], 1)
    assert len(names) == 6 and names == [overlay.stem for overlay in overlays]
