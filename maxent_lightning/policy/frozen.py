"""Keeping LoRA's base out of checkpoints. It never changes, and each run loads it from its source anyway."""

import torch
from torch import Tensor, nn

from maxent_lightning.errors import require

_VALUES_PER_WEIGHT = 16


def drop_frozen(module: nn.Module, state: dict[str, Tensor]) -> Tensor:
    """Remove the frozen weights from the module's state dict. Returns a sample by which to know them again."""
    frozen = _frozen(module)
    for name in frozen:
        del state[name]
    return _sample(frozen)


def restore_frozen(module: nn.Module, state: dict[str, Tensor], sample: Tensor) -> None:
    """Complete such a state dict with the module's own frozen weights, if they are the ones that were dropped."""
    frozen = _frozen(module)
    require(
        frozen and torch.equal(_sample(frozen), sample.cpu()),
        "The checkpoint's adapters belong to other base weights. Set model.policy.name_or_path, revision, dtype and "
        "lora.target_modules as in its run.",
    )
    state.update(frozen)


def _frozen(module: nn.Module) -> dict[str, Tensor]:
    weights = module.named_parameters(remove_duplicate=False)
    return {name: weight.detach() for name, weight in weights if not weight.requires_grad}


def _sample(weights: dict[str, Tensor]) -> Tensor:
    return torch.cat([weights[name].flatten()[:_VALUES_PER_WEIGHT].float() for name in sorted(weights)]).cpu()
