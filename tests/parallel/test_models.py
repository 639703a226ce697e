"""Loading a run's models."""

import torch

from maxent_lightning.parallel import Parallel, load_models
from tests.support.runs import make_module


def test_the_default_device_changes_neither_where_models_load_nor_new_adapters(model_dir, tokenizer):
    """Under `ddp` and ZeRO-1 and 2, a Trainer makes the GPU the default device. Here `meta` stands in for it."""
    config, parallel = make_module(model_dir, policy={"lora": {"rank": 4}}).config, Parallel()
    expected, _ = load_models(config, tokenizer, parallel=parallel, seed=1)
    with torch.device("meta"):
        policy, _ = load_models(config, tokenizer, parallel=parallel, seed=1)
    torch.testing.assert_close(policy.state_dict(), expected.state_dict(), rtol=0, atol=0)
