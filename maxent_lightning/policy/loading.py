"""Reading models and tokenizers, with a short message for each common mistake."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from maxent_lightning.config.policy import PolicyConfig
from maxent_lightning.errors import UsageError, require
from maxent_lightning.policy.model import Policy

log = logging.getLogger(__name__)


def load_tokenizer(config: PolicyConfig, setting: str = "model.policy") -> PreTrainedTokenizerBase:
    with _explained(config, setting):
        AutoConfig.from_pretrained(config.name_or_path, **_hub_options(config))  # its errors say best what is wrong
        tokenizer = AutoTokenizer.from_pretrained(config.name_or_path, **_hub_options(config))
    require(len(tokenizer) > len(tokenizer.all_special_ids), f"{setting}: {config.name_or_path} holds no tokenizer.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def context_length(config: PolicyConfig) -> int | None:
    """The longest sequence that the model can take, read without loading its weights."""
    with _explained(config, "model.policy"):
        model_config = AutoConfig.from_pretrained(config.name_or_path, **_hub_options(config)).get_text_config()
    settings = model_config.to_dict()
    rope = settings.get("rope_parameters") or {}
    if rope.get("rope_type") == "longrope":
        # Past this length the model switches encodings for a whole batch, so a score would depend on other rows.
        return rope.get("original_max_position_embeddings") or settings["original_max_position_embeddings"]
    return settings.get(model_config.attribute_map.get("max_position_embeddings", "max_position_embeddings"))


def load_model(config: PolicyConfig, setting: str = "model.policy") -> PreTrainedModel:
    with _explained(config, setting):
        return AutoModelForCausalLM.from_pretrained(
            config.name_or_path,
            dtype=config.dtype,
            attn_implementation=config.attn_implementation,
            **_hub_options(config),
        )


def load_policy(config: PolicyConfig, tokenizer: PreTrainedTokenizerBase) -> Policy:
    """The model to train, with its adapters, checkpointing and compilation."""
    policy = Policy(load_model(config), len(tokenizer), share_prompts=config.attn_implementation is None)
    if config.lora:
        from maxent_lightning.policy.lora import attach_adapters  # peft takes seconds to import

        policy.adapters = attach_adapters(policy.model, config.lora)
    elif policy.model.dtype.itemsize < 4:
        log.warning("%s weights ignore most small updates. Set model.policy.dtype to float32.", policy.model.dtype)
    policy.tune_training_passes(activation_checkpointing=config.activation_checkpointing, compile=config.compile)
    return policy


def _hub_options(config: PolicyConfig) -> dict[str, Any]:
    return {"revision": config.revision, "trust_remote_code": config.trust_remote_code}


@contextmanager
def _explained(config: PolicyConfig, setting: str) -> Iterator[None]:
    name = config.name_or_path
    require(name[0] not in "./~" or Path(name).is_dir(), f"{setting}.name_or_path: there is no folder {name}.")
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        reason = " ".join(str(error).split())[:400]
        raise UsageError(f"{setting}.name_or_path: cannot load {config.name_or_path!r}. {reason}") from error
