"""LoRA through peft. The adapters sit inside the Hugging Face model, whose base weights are never written."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import cast

import peft
import torch
from peft.tuners.lora import Linear, LoraLayer
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from maxent_lightning.config.policy import LoraConfig
from maxent_lightning.errors import UsageError, require


class Adapters:
    """A handle on a model's adapters. It is no module, so the model's weights appear in a checkpoint only once."""

    def __init__(self, peft_model: peft.PeftModel) -> None:
        self.peft_model = peft_model

    @contextmanager
    def off(self) -> Iterator[None]:
        """Within this context the model is its base. peft's own switch also freezes the adapters, which breaks FSDP."""
        layers = [module for module in self.peft_model.modules() if isinstance(module, LoraLayer)]
        for layer in layers:
            layer._disable_adapters = True
        try:
            yield
        finally:
            for layer in layers:
                layer._disable_adapters = False

    def merged(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """From the adapted model's state dict to that of a plain model which computes the same.

        Merged weights are new float32 tensors: 16 bits would round most of what was learnt away.
        """
        model, held = self.peft_model.get_base_model(), {}
        for name, tensor in weights:
            found = re.fullmatch(r"(.+)\.(base_layer|lora_A|lora_B)\.(?:default\.)?weight", name)
            if not found:
                yield name.replace(".base_layer.", "."), tensor
                continue
            path = found[1]
            held[found[2]] = tensor.clone()  # a sharded weight is whole only until the next one is read
            if len(held) == 3:
                layer, base = cast(Linear, model.get_submodule(path)), held.pop("base_layer")
                with torch.autocast(base.device.type, enabled=False):
                    change = held.pop("lora_B").float() @ held.pop("lora_A").float() * layer.scaling["default"]
                yield f"{path}.weight", base.float() + (change.T if layer.fan_in_fan_out else change)


def attach_adapters(model: PreTrainedModel, config: LoraConfig) -> Adapters:
    """Add new or trained adapters in place, and freeze everything else."""
    head = model.get_output_embeddings()
    try:
        if config.adapter is not None:
            peft_model = peft.PeftModel.from_pretrained(model, config.adapter, is_trainable=True)
        else:
            settings = peft.LoraConfig(
                r=config.rank,
                lora_alpha=config.alpha,  # type: ignore[arg-type]
                target_modules=config.target_modules or "all-linear",
                fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
                task_type="CAUSAL_LM",
            )
            peft_model = peft.get_peft_model(model, settings)
    except (OSError, ValueError) as error:
        raise UsageError(f"model.policy.lora: {error}") from error
    require(model.get_output_embeddings() is head, "model.policy.lora cannot adapt the output head.")
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    require(
        all(name.endswith((".lora_A.default.weight", ".lora_B.default.weight")) for name in trained),
        "model.policy.lora supports plain LoRA on linear layers: no DoRA, embeddings, biases or modules_to_save.",
    )
    model.eval()
    return Adapters(peft_model)
