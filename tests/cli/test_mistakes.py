"""A mistake gets a short message that names its cause and a non-zero exit, before any weights are loaded."""

import subprocess
import sys

import pytest
import torch
from lightning.pytorch import Callback
from transformers import AutoModelForCausalLM

from maxent_lightning import __version__
from maxent_lightning.cli import main
from tests.support.runs import write_config


def failure(arguments, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    message = capsys.readouterr().err.partition("maxent-lightning: error: ")[2]
    assert stopped.value.code in (1, 2)
    assert 0 < len(message) < 700 and "Traceback" not in message
    return message


@pytest.fixture
def config(tmp_path, model_dir, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_config(tmp_path, model_dir)


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("loaded the model"))


def needs_a_column(completions, difficulty):
    return difficulty


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--model.objectiv.alpha 1", "model.objective.alpha"),
        ("--model.objective.name GRPO", "must be one of grpo, grpo_entropy_bonus"),
        ("--model.sampling.max_completion_length 3", "model.generation.max_completion_length"),
        ("--model.policy.lora.r 2", "no setting r under model.policy.lora"),
        ("--model.rewards.functions format", "must be a list, such as [format]"),
        ("--model.objective.xdr.tau 1", "needs name grpo, aggregation dr_grpo"),
        (
            "--model.rewards.functions [format] --data.prompt.template r1 "
            "--model.generation.stop null --model.generation.include_stop false",
            "include_stop",
        ),
        ("--trainer.strategy ddp_spawn", "trainer.strategy"),
        ("--hub.repo_id YOUR_HF_USER/model", "placeholder"),
        ("--model.objective.alpha -1", "model.objective.alpha"),
        ("--model.policy.lora.rank 0", "model.policy.lora.rank"),
        ("--model.policy.name_or_path ./nowhere", "no folder ./nowhere"),
        ("--model.policy.name_or_path .", "model.policy.name_or_path"),
        ("--model.generation.max_completion_length 2040", "context of 2048"),
        ("--model.update.updates_per_rollout 13", "model.update.updates_per_rollout"),
        ("--model.rewards.functions [math_acuracy]", "math_accuracy"),
        ("--model.rewards.functions [no_such_module.reward]", "no_such_module"),
        (f"--model.rewards.functions [{__name__}.needs_a_column]", "difficulty"),
        ("--model.objective.advantage no_such_module.Mine", "no_such_module"),
        ("--data.train.source missing.jsonl", "missing.jsonl"),
        ("--data.train.prompt_column question", "'problem'"),
        ("--data.prompt.max_length 3", "data.prompt.max_length"),
        ("--sampler.memory_gb 0", "sampler.memory_gb"),
        ("--trainer.max_steps many", "trainer.max_steps"),
        ("--trainer.accelerator abacus", "abacus"),
        ("--trainer.gradient_clip_val 1", "model.optimizer.max_grad_norm"),
        ("--trainer.accumulate_grad_batches 2", "data.prompts_per_rollout"),
        ("--trainer.precision bf16-true", "trainer.precision"),
        ("--trainer.max_steps -1 --trainer.max_epochs -1 --model.optimizer.schedule linear", "trainer.max_steps"),
        ("--seed_everything -1", "seed_everything"),
        ("--log_level loud", "log_level"),
        ("--config missing.yaml", "missing.yaml"),
    ],
)
def test_a_bad_flag(config, no_weights, capsys, flags, named):
    assert named in failure(["fit", "--config", config, *flags.split()], capsys)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("model:\n  optimizer:\n    learning_rte: 1e-6\n", "model.optimizer.learning_rate"),
        ("model:\n  learning_rate: 1e-6\n", "model.optimizer.learning_rate"),
        ("model:\n  objective: [\n", "line 3"),
        ("model:\n\tobjective: {}\n", "line 2"),
        ("- just\n- a list\n", "more.yaml"),
        ("model:\n  objective: {beta: 0.1}\nmodel:\n  objective: {alpha: 0.1}\n", "twice"),
    ],
)
def test_a_bad_config_file(config, no_weights, tmp_path, capsys, text, named):
    (tmp_path / "more.yaml").write_text(text)
    assert named in failure(["fit", "--config", config, "--config", "more.yaml"], capsys)


def test_a_callback_with_an_enum_default_is_no_mistake(config, tmp_path):
    main(["fit", "--config", config, "--trainer.callbacks+=lightning.pytorch.callbacks.Timer"])
    assert "Timer" in (tmp_path / "run" / "config.yaml").read_text()


def test_no_config_at_all(capsys):
    assert "model.policy.name_or_path" in failure(["fit"], capsys)


def test_a_reward_that_raises_is_named_with_its_line(config, tmp_path, capsys):
    (tmp_path / "my_failing_rewards.py").write_text("def broken(completions, **_):\n    return 1 / 0\n")
    message = failure(["fit", "--config", config, "--model.rewards.functions", "[my_failing_rewards.broken]"], capsys)
    assert all(part in message for part in ("broken", "ZeroDivisionError", "my_failing_rewards.py"))


class Glutton(Callback):
    def on_train_start(self, *_):
        torch.empty(2**55)


def test_running_out_of_memory_names_the_settings(config, capsys):
    flags = ["--model.rewards.functions", "[tests.support.runs.constant_reward]"]
    assert "micro_batch_tokens" in failure(
        ["fit", "--config", config, *flags, f"--trainer.callbacks+={__name__}.Glutton"], capsys
    )


def test_top_level_help_and_version_import_nothing_heavy():
    script = (
        "import sys\nfrom maxent_lightning.cli import main\ntry: main()\nfinally: assert 'torch' not in sys.modules"
    )
    for flag, expected in [("--help", "fit"), ("--version", __version__)]:
        assert (
            expected
            in subprocess.run([sys.executable, "-c", script, flag], capture_output=True, text=True, check=True).stdout
        )


@pytest.mark.parametrize(
    ("flag", "expected"),
    [("--help", "Tokens per forward and backward pass"), ("--model.policy.lora.help", "Rank of each adapter")],
)
def test_help_documents_the_nested_options(capsys, flag, expected):
    with pytest.raises(SystemExit):
        main(["fit", flag])
    assert expected in " ".join(capsys.readouterr().out.split())
