"""Accuracy and speed of `math_accuracy` on labelled completions.

    python benchmarks/grading.py grading.jsonl [--part development] [--mistakes]

Rows hold `gold`, `completion` and `correct`. A third of the golds, chosen by checksum, is the held-back part.
"""

import argparse
import json
import statistics
import time
import zlib
from pathlib import Path

from maxent_lightning.rewards import math_accuracy
from maxent_lightning.rewards.maths.answers import stated_answer


def part_of(row: dict) -> str:
    return "development" if zlib.crc32(row["gold"].encode()) % 3 else "held-back"


def grade(row: dict) -> dict:
    start = time.perf_counter()
    (score,) = math_accuracy(completions=[row["completion"]], answer=[row["gold"]])
    return row | {"accepted": score == 1, "ms": 1000 * (time.perf_counter() - start)}


def summary(rows: list[dict]) -> str:
    false_positives = sum(row["accepted"] and not row["correct"] for row in rows)
    false_negatives = sum(row["correct"] and not row["accepted"] for row in rows)
    times = sorted(row["ms"] for row in rows)
    return (
        f"{len(rows)} rows, {1 - (false_positives + false_negatives) / len(rows):.1%} right, "
        f"{false_positives} false positives of {sum(not row['correct'] for row in rows)} wrong answers, "
        f"{false_negatives} false negatives; wall ms mean {statistics.fmean(times):.1f}, "
        f"p99 {times[int(0.99 * len(times))]:.0f}, max {times[-1]:.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--part", choices=["development", "held-back"])
    parser.add_argument("--mistakes", action="store_true", help="print each row that was graded against its label")
    arguments = parser.parse_args()
    with arguments.file.open(encoding="utf-8") as lines:
        rows = [row for row in map(json.loads, lines) if arguments.part in (None, part_of(row))]
    print(f"Starting a worker: {grade({'completion': '<answer>x+x</answer>', 'gold': '2x'})['ms']:.0f} ms")
    rows = [grade(row) for row in rows]
    for part in sorted(set(map(part_of, rows))):
        print(f"{part}: {summary([row for row in rows if part_of(row) == part])}")
    print(f"all: {summary(rows)}")
    for row in rows:
        if arguments.mistakes and row["accepted"] != row["correct"]:
            print(f"labelled {row['correct']}: {row['gold'].strip()}  |  {stated_answer(row['completion'])}")


if __name__ == "__main__":
    main()
