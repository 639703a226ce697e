from pathlib import Path

import pytest
import yaml

from benchmarks.study import design
from benchmarks.study.__main__ import main
from maxent_lightning.tasks.registry import make_task

COMPARE = Path(__file__).parents[2] / "configs/compare"


@pytest.mark.parametrize("task", design.TASKS)
def test_no_prompt_is_in_two_splits(task):
    train, dev, test = ({row["problem"] for row in design.TASKS[task](split)} for split in ("train", "dev", "test"))
    assert len(test) >= 100 and len(train | dev | test) == len(train) + len(dev) + len(test)


@pytest.mark.parametrize(("name", "arm", "candidate"), [("grpo", "grpo", "scaled"), ("pass_at_k", "pass_at_k", "4")])
def test_the_readmes_comparison_is_a_seed_of_the_study(name, arm, candidate):
    shipped = yaml.safe_load((COMPARE / f"{name}.yaml").read_text())
    studied = design.config(design.ARMS[arm].candidates[candidate], design.SEEDS[0], "", "")
    assert (shipped["model"], shipped["seed_everything"]) == (studied["model"], studied["seed_everything"])
    assert shipped["data"]["prompt"] == studied["data"]["prompt"]
    assert make_task("multiples", shipped["data"]["train"]["task_options"]).rows("test") == design.multiples("test")


@pytest.mark.slow
def test_a_small_study_runs_to_its_tables_and_resumes(model_dir, tmp_path, monkeypatch, capsys):
    arms = {name: design.ARMS[name] for name in ("grpo", "target_entropy")}
    small = {"MODEL": str(model_dir), "STEPS": 4, "SEEDS": (1, 2), "TUNING_PROMPTS": 3, "TEST_PROMPTS": 3, "ARMS": arms}
    for name, value in small.items():
        monkeypatch.setattr(design, name, value)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    main(["--output", str(tmp_path / "study")])
    first = capsys.readouterr().out.splitlines()

    (tmp_path / "study").rename(tmp_path / "moved")
    (tmp_path / "moved/multiples/reported/grpo/seed-2/done.json").unlink()
    main(["--output", str(tmp_path / "moved"), "--workers", "2"])
    second = capsys.readouterr().out.splitlines()
    assert [sum(line.startswith("Finished") for line in lines) for lines in (first, second)] == [16, 1]
    assert [line for line in first if "|" in line] == [line for line in second if "|" in line] != []
    assert (tmp_path / "moved/study.png").stat().st_size
