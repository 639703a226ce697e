"""What is compared: the tasks, the arms with the values that each may try, and the seeds."""

import json
from dataclasses import dataclass

from maxent_lightning.tasks.registry import make_task

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, LEARNING_RATE = 40, 1e-5
STARTING_ALPHA = 0.1
TUNING_SEED, SEEDS = 100, (1, 2, 3)
TUNING_PROMPTS, TEST_PROMPTS = 64, 128


@dataclass(frozen=True)
class Arm:
    title: str
    candidates: dict[str, dict]
    """What tuning chooses from: by name, the arm's part of the config's `model:` section."""


def dr_grpo(name="grpo", scaled=False, **objective):
    return {"objective": {"name": name, "aggregation": "dr_grpo", "scale_rewards": scaled, **objective}}


def bonus(weight, scaled=False):
    return dr_grpo("grpo_entropy_bonus", scaled, entropy_bonus=weight)


def fixed(alpha, scaled=False):
    return dr_grpo("maxent_entropy", scaled, alpha=alpha)


def targeted(fraction, scaled=False, **objective):
    control = {"target_entropy": {"fraction": fraction}}
    return dr_grpo("maxent_entropy", scaled, alpha=STARTING_ALPHA, **objective) | {"control": control}


def listwise(**settings):
    return {"objective": {"name": "maxent_listwise", "listwise": settings}}


def seed_grpo(alpha, scaled=False):
    return dr_grpo(scaled=scaled, seed_grpo={"alpha": alpha})


BASELINE = "grpo"
ARMS = {
    "grpo": Arm("GRPO", {"unscaled": dr_grpo(), "scaled": dr_grpo(scaled=True)}),
    "entropy_bonus": Arm("Entropy bonus", {"0.1": bonus(0.1), "0.03, scaled": bonus(0.03, scaled=True)}),
    "token_entropy": Arm("Token entropy, fixed", {"0.05": fixed(0.05), "0.2, scaled": fixed(0.2, scaled=True)}),
    "target_entropy": Arm(
        "Token entropy, targeted", {"0.25": targeted(0.25), "0.2, scaled": targeted(0.2, scaled=True)}
    ),
    "listwise": Arm(
        "Listwise", {"0.2": listwise(tau=0.2), "0.2, skipping ties": listwise(tau=0.2, skip_zero_variance_groups=True)}
    ),
    "seed_grpo": Arm("SEED-GRPO", {"1": seed_grpo(1.0), "4, scaled": seed_grpo(4.0, scaled=True)}),
    "xdr": Arm("xDr.GRPO", {"0.5": dr_grpo(xdr={"tau": 0.5}), "0.05": dr_grpo(xdr={"tau": 0.05})}),
    "pass_at_k": Arm("pass@k advantages", {"4": dr_grpo(pass_at_k=4), "2": dr_grpo(pass_at_k=2)}),
    "answer_entropy": Arm(
        "Answer entropy", {"0.9": dr_grpo(answer_entropy=0.9), "0.9, scaled": dr_grpo(scaled=True, answer_entropy=0.9)}
    ),
    # Added after answer entropy was seen to collapse on two reported seeds. Not tuned: these are its parts' values.
    "answer_and_target": Arm("Answer + target entropy", {"0.9, 0.25": targeted(0.25, answer_entropy=0.9)}),
}


def multiples(split):
    """No bound is ever a right answer, so copying one earns nothing."""
    options = {"divisors": [2, 3, 4, 5], "low_step": 1, "widths": [10, 12, 15, 20], "bounds_can_be_answers": False}
    return make_task("multiples", options | {"train_size": 320, "test_size": TEST_PROMPTS}).rows(split)


def graph_coloring(split):
    """Two of four vertices to colour. Without examples of the answer's form, this model finds no signal."""
    sizes = {"min_vertices": 4, "max_vertices": 4, "max_edges": 4, "hidden": 2, "min_modes": 2}
    rows = make_task("graph_coloring", sizes | {"train_size": 320, "test_size": TEST_PROMPTS}).rows(split)
    for row in rows:
        graph = json.loads(row["answer"])
        edges = " ".join(f"{start}-{end}" for start, end in graph["edges"])
        colors = "".join(str(color or "?") for color in graph["partial_colors"])
        row["problem"] = (
            "Color a graph with 1, 2 and 3 so that the ends of each edge differ. Give a digit for each ?, "
            r"like \boxed{21} or \boxed{13}. "
            f"Edges: {edges}. Colors: {colors}"
        )
    return rows


RULES = {
    "multiples": {"Rule: the next round ten": lambda problem: [str(problem["low"] // 10 * 10 + 10)] * 8},
    "graph_coloring": {
        "Rule: always 21": lambda _: ["21"] * 8,
        "Rule: 21 and 13 in turn": lambda _: ["21", "13"] * 4,
        "Rule: eight different guesses": lambda _: ["11", "12", "13", "21", "23", "31", "32", "33"],
    },
}
"""Ways to give 8 answers that need no arithmetic, or no look at the graph. They show what a score is worth."""
TASKS = {"multiples": multiples, "graph_coloring": graph_coloring}


def config(model, seed, train_file, held_out_file):
    """A run's whole config. Every arm draws the same 4 prompts x 8 completions a step."""
    return {
        "seed_everything": seed,
        "trainer": {"max_steps": STEPS, "val_check_interval": STEPS, "enable_checkpointing": False},
        "model": {
            "policy": {"name_or_path": MODEL},
            "generation": {"num_generations": 8, "max_completion_length": 3},
            "rewards": {"functions": ["task_accuracy"]},
            "optimizer": {"learning_rate": LEARNING_RATE, "schedule": "constant"},
            **model,
        },
        "data": {
            "train": {"source": train_file},
            "validation": [{"source": held_out_file, "name": "held_out"}],
            "prompt": {"prefill": r"\boxed{", "system_prompt": ""},
            "prompts_per_rollout": 4,
        },
        "checkpoint": {"overwrite": True},
        "export": {"enabled": False},
    }
