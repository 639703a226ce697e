"""Tune every arm, run it on three seeds, and repeat GRPO and the best two on a second task.

    python -m benchmarks.study

Run it again to go on after an interruption. It prints the tables of docs/study.md and draws its figure.
"""

import argparse
from itertools import chain
from pathlib import Path

from benchmarks.study import design, results
from benchmarks.study.plot import plot
from benchmarks.study.running import Planner, carry_out


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("runs/study"), help="the folder for the runs")
    parser.add_argument("--workers", type=int, default=2, help="runs at a time; each needs about 4 GB")
    options = parser.parse_args(arguments)
    first, second = (Planner(options.output, task) for task in design.TASKS)

    tuning = {arm: first.tuning(arm) for arm, each in design.ARMS.items() if len(each.candidates) > 1}
    carry_out([run for candidates in tuning.values() for run in candidates.values()], options.workers)
    chosen = {arm: next(iter(each.candidates)) for arm, each in design.ARMS.items()}
    chosen |= {arm: max(runs, key=lambda name: results.merit([runs[name]])) for arm, runs in tuning.items()}

    reported = {arm: first.reported(arm, chosen[arm]) for arm in design.ARMS}
    recovery = {factor: first.recovery(chosen["target_entropy"], factor) for factor in (0.1, 10)}
    carry_out([first.untrained(), *chain(*reported.values()), *recovery.values()], options.workers)

    best = sorted(set(reported) - {design.BASELINE}, key=lambda arm: (-results.merit(reported[arm]), arm))[:2]
    repeated = {arm: second.reported(arm, chosen[arm]) for arm in [design.BASELINE, *best]}
    carry_out([second.untrained(), *chain(*repeated.values())], options.workers)

    results.print_tuning(tuning, chosen)
    for planner, arms in [(first, reported), (second, repeated)]:
        results.print_arms(titled(planner, arms))
        results.print_rules(planner.folder.name)
    recovery[1] = reported["target_entropy"][0]
    results.print_recovery({factor * design.STARTING_ALPHA: recovery[factor] for factor in sorted(recovery)})
    plot(titled(first, reported), options.output / "study.png")
    print(f"The figure is in {options.output / 'study.png'}")


def titled(planner, arms):
    return {"Untrained": [planner.untrained()]} | {design.ARMS[arm].title: runs for arm, runs in arms.items()}


if __name__ == "__main__":
    main()
