"""Carrying out runs through the command line's own entry point, several at a time, and each only once."""

import contextvars
import gc
import hashlib
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import yaml

from benchmarks.study import design
from maxent_lightning.cli import main


@dataclass(frozen=True)
class Run:
    task: Path
    """The task's folder. The run works in it, so that its config holds no path of this machine."""
    name: str
    config: dict

    @property
    def folder(self):
        return self.task / self.name

    @property
    def record(self):
        """What the run depends on, apart from the code."""
        data = self.config["data"]
        files = [self.task / source["source"] for source in (data["train"], *data["validation"])]
        return {"config": self.config, "prompts": [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]}

    @property
    def is_done(self):
        """A run that was cut short, or whose config or prompts have changed since, starts again."""
        done = self.folder / "done.json"
        return done.exists() and json.loads(done.read_text(encoding="utf-8")) == self.record


class Planner:
    """Names the runs of one task, and writes its prompts where they read them."""

    def __init__(self, root, task):
        self.folder = root.resolve() / task
        self.folder.mkdir(parents=True, exist_ok=True)
        sizes = {"train": None, "dev": design.TUNING_PROMPTS, "test": design.TEST_PROMPTS}
        for split, size in sizes.items():
            lines = [json.dumps(row) + "\n" for row in design.TASKS[task](split)[:size]]
            (self.folder / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")

    def tuning(self, arm):
        """A run for each candidate."""
        return {
            name: self._run(f"tuning/{arm}/{number}", model, design.TUNING_SEED, "dev")
            for number, (name, model) in enumerate(design.ARMS[arm].candidates.items(), 1)
        }

    def reported(self, arm, candidate):
        """A run for each seed."""
        model = design.ARMS[arm].candidates[candidate]
        return [self._run(f"reported/{arm}/seed-{seed}", model, seed, "test") for seed in design.SEEDS]

    def untrained(self):
        run = self._run("untrained", {}, design.SEEDS[0], "test")
        run.config["trainer"]["max_steps"] = 1
        run.config["evaluation"] = {"before_training": True, "at_end": False}
        return run

    def recovery(self, candidate, factor):
        """The first reported run of target entropy, from an alpha that is off by this factor."""
        model = design.ARMS["target_entropy"].candidates[candidate]
        model = model | {"objective": model["objective"] | {"alpha": round(factor * design.STARTING_ALPHA, 9)}}
        return self._run(f"recovery/times-{factor:g}", model, design.SEEDS[0], "test")

    def _run(self, name, model, seed, split):
        return Run(self.folder, name, design.config(model, seed, "train.jsonl", f"{split}.jsonl"))


def carry_out(runs, workers):
    """A process with one thread for each core gets more done than one process with all of them."""
    os.environ["OMP_NUM_THREADS"] = str(max(1, os.cpu_count() // workers))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for folder in pool.map(_carry_out, [run for run in runs if not run.is_done]):
            print(f"Finished {folder}", flush=True)


def _carry_out(run):
    run.folder.mkdir(parents=True, exist_ok=True)
    done, config, log_file = (run.folder / name for name in ("done.json", "arm.yaml", "log.txt"))
    done.unlink(missing_ok=True)
    config.write_text(yaml.safe_dump(run.config), encoding="utf-8")
    arguments = ["fit", "--config", str(config), "--trainer.default_root_dir", run.name]
    with chdir(run.task), log_file.open("w", 1, encoding="utf-8") as log, redirect_stdout(log), redirect_stderr(log):
        try:
            contextvars.Context().run(main, arguments)  # the argument parser keeps the run alive in a context variable
        except SystemExit:
            raise SystemExit(f"A run stopped early. See {log_file}") from None
    gc.collect()
    done.write_text(json.dumps(run.record), encoding="utf-8")
    return run.folder
