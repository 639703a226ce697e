"""The work that every contestant is given: 4 prompts x 8 samples a step, Dr. GRPO, no KL, float32."""

import json
import zlib
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS_PER_STEP, GROUP_SIZE, LEARNING_RATE = 4, 8, 1e-6
SYSTEM_MESSAGE = r"Please reason step by step, and put your final answer within \boxed{}."


@dataclass(frozen=True)
class Workload:
    completion_cap: int
    one_group_in: int
    """One group in so many has a signal; the others score 0."""
    steps: int
    model: str = MODEL


WORKLOADS = {"dense": Workload(192, 1, 2), "sparse": Workload(384, 4, 2), "short": Workload(8, 1, 6)}


def read_rows(questions: Path, workload: Workload) -> list[dict]:
    """The first questions of GSM8K's test.jsonl, as chats."""
    with questions.open(encoding="utf-8") as file:
        texts = [json.loads(line)["question"] for line in islice(file, workload.steps * PROMPTS_PER_STEP)]
    return [
        {
            "prompt": [{"role": "system", "content": SYSTEM_MESSAGE}, {"role": "user", "content": text}],
            "has_signal": row % workload.one_group_in == 0,
        }
        for row, text in enumerate(texts)
    ]


def checksum_reward(completion_ids, has_signal, **_):
    """One bit of a checksum, so that the work does not depend on the model's skill."""
    bits = [zlib.crc32(repr(list(ids)).encode()) & 1 for ids in completion_ids]
    return [float(bit and signal) for bit, signal in zip(bits, has_signal, strict=True)]
