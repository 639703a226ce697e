"""Mixed precision keeps what must not be rounded."""

import pytest
import torch
from lightning.pytorch import Callback

from tests.parallel.runs import run
from tests.parallel.strategies import NAMES
from tests.support.runs import OBJECTIVES
from tests.support.tiny import tiny_model


class CheckRotaryFrequencies(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        for model in (module.model, module.reference.model):
            assert model.model.rotary_emb.inv_freq.dtype == torch.float32


@pytest.mark.parametrize("name", NAMES)
def test_tiny_steps_reach_the_exported_weights_and_the_trailing_reference(cluster, name, tmp_path, tokenizer):
    start = tiny_model().bfloat16()  # as models are published
    start.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    groups = {
        "objective": OBJECTIVES["maxent_listwise"],
        "reference": {"ema": {"warmup_steps": 1, "momentum": 0.75}},
        "optimizer": {"learning_rate": 1e-5},
        "callbacks": [CheckRotaryFrequencies()],
    }
    outcome = cluster.run(lambda: run(tmp_path, 1, trainer=cluster.options(name, precision="bf16-mixed"), **groups))[0]

    assert outcome.series("kl")[0] < 1e-4
    for key, before in start.float().state_dict().items():
        change = outcome.weights[key] - before
        assert outcome.weights[key].dtype == torch.float32
        assert change.abs().max() < 1.1e-5
        assert (change != 0).float().mean() > 0.9
        torch.testing.assert_close(outcome.reference[f"model.{key}"] - before, change / 4, rtol=0, atol=2e-7)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "fsdp"])
def test_adapters_train_in_float32_on_a_16_bit_base(cluster, name, model_dir):
    groups = {"policy": {"lora": {"rank": 4}, "dtype": "bfloat16"}, "objective": OBJECTIVES["grpo"]}

    def both():
        return [
            run(model_dir, 2, trainer=cluster.options(name, precision=p), **groups) for p in ("bf16-mixed", "32-true")
        ]

    for outcome in cluster.run(both)[0]:
        base = {key.replace(".base_layer", ""): each for key, each in outcome.weights.items() if "lora_" not in key}
        torch.testing.assert_close(base, tiny_model().bfloat16().state_dict(), rtol=0, atol=0, check_dtype=False)
        trained = [each for key, each in outcome.weights.items() if "lora_B" in key]
        assert all(each.dtype == torch.float32 and each.any() for each in trained)
