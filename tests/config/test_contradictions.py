"""Each setting that is out of range, contradicts another or would have no effect is refused by name."""

import math
from dataclasses import fields
from pathlib import Path

import pytest

import maxent_lightning
from maxent_lightning import GenerationConfig, LoraConfig, ObjectiveConfig, PolicyConfig, ReferenceConfig, UsageError
from tests.support.runs import make_module

LISTWISE = {"name": "maxent_listwise", "listwise": {"tau": 1.0}}
GRPO = {"name": "grpo"}


@pytest.mark.parametrize(
    ("groups", "named"),
    [
        ({"generation": {"num_generations": 1}}, "generation.num_generations"),
        ({"generation": {"temperature": 0}}, "generation.temperature"),
        ({"generation": {"top_p": 1.5}}, "generation.top_p"),
        ({"generation": {"top_k": 1}}, "generation.top_k"),
        ({"generation": {"stop": [""]}}, "generation.stop"),
        ({"objective": GRPO | {"alpha": 0.1}}, "objective.alpha has no effect"),
        ({"objective": {"entropy_bonus": 0.1}}, "objective.entropy_bonus has no effect"),
        ({"objective": {"name": "grpo_entropy_bonus"}}, "objective.entropy_bonus above 0"),
        ({"objective": {"entropy_estimator": "sample"}}, "objective.entropy_estimator"),
        ({"objective": {"name": "maxent_listwise"}}, "listwise.tau"),
        ({"objective": {"listwise": {"tau": 1.0}}}, "objective.listwise has no effect"),
        ({"objective": LISTWISE | {"surrogate": "gspo"}}, "objective.surrogate"),
        ({"objective": LISTWISE | {"pass_at_k": 2}}, "objective.pass_at_k"),
        ({"objective": LISTWISE | {"top_entropy_share": 0.2}}, "objective.top_entropy_share"),
        ({"objective": LISTWISE | {"clip": {"low": 0.1}}}, "objective.clip has no effect"),
        ({"objective": LISTWISE | {"listwise": {"tau": 1.0, "clip_range": 0.1}}}, "listwise.clip_range"),
        ({"objective": {"clip": {"ratio_cap": 1.1}}}, "clip.ratio_cap"),
        ({"objective": {"pass_at_k": 4}}, "objective.pass_at_k must be below"),
        ({"objective": {"pass_at_k": 2, "answer_entropy": 0.5}}, "answer_entropy"),
        ({"objective": {"seed_grpo": {"alpha": 1.0}}}, "objective.seed_grpo"),
        ({"objective": GRPO | {"xdr": {"tau": 1.0}}}, "objective.xdr needs"),
        ({"reference": {"name_or_path": "other"}}, "reference.name_or_path has no effect"),
        ({"objective": {"beta": 0.1}, "reference": {"source": "policy", "revision": "a"}}, "reference.revision"),
        ({"objective": GRPO | {"beta": 0.1}, "reference": {"ema": {"momentum": 0.5}}}, "reference.ema needs"),
        ({"control": {"beta": {"kl_target": 0.1}}}, "objective.beta"),
        ({"control": {"tau": {"target": 1.0, "learning_rate": 0.1}}}, "control.tau needs"),
        ({"objective": LISTWISE, "control": {"tau": {"target": 1.0}}}, "control.tau.learning_rate"),
        ({"control": {"adaptive_alpha": {"raise_on_low_kl": True}}}, "control.adaptive_alpha needs"),
        ({"control": {"meta": {"every_n_steps": 2}}}, "control.meta has nothing to steer"),
        ({"control": {"reset_on_resume": True}}, "control.reset_on_resume has no effect"),
        ({"optimizer": {"warmup_steps": 3, "warmup_ratio": 0.1}}, "optimizer.warmup_ratio"),
        ({"optimizer": {"beta2": 1.0}}, "optimizer.beta2"),
        ({"update": {"micro_batch_tokens": 0}}, "update.micro_batch_tokens"),
        ({"policy": {"dtype": "float16"}}, "policy.dtype"),
    ],
    ids=str,
)
def test_refused_before_anything_is_loaded(groups, named):
    with pytest.raises(ValueError, match=named):
        make_module("no/such-model", **groups)


@pytest.mark.parametrize("name", ["Generation", "Objective", "Clip", "Listwise", "Optimizer", "Xdr", "Ema", "Lora"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_no_number_may_be_nan_or_infinite(name, value):
    config = getattr(maxent_lightning, f"{name}Config")
    numbers = [field.name for field in fields(config) if field.type in (float, float | None)]
    assert numbers
    for number in numbers:
        with pytest.raises(UsageError, match=number):
            config(**{number: value})


def test_python_callers_get_the_checks_that_the_command_line_makes_by_type():
    with pytest.raises(UsageError, match="aggregation must be one of grpo, bnpo"):
        ObjectiveConfig(aggregation="drgrpo")
    with pytest.raises(UsageError, match="dtype must be one of"):
        PolicyConfig("model", dtype="bf16")
    with pytest.raises(UsageError, match="stop must be a list"):
        GenerationConfig(stop="</answer>")


def test_a_folder_may_start_with_a_tilde_or_be_a_path(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    policy = PolicyConfig("~/model", lora=LoraConfig(adapter="~/adapter"))
    assert (policy.name_or_path, policy.lora.adapter) == ("/home/me/model", "/home/me/adapter")
    assert ReferenceConfig(name_or_path=Path("~/other")).name_or_path == "/home/me/other"
    assert PolicyConfig("./owner/model").name_or_path == "./owner/model"
