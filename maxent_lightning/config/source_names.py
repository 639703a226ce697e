"""What the name of a data source or a model can mean, short of reading it."""

import re

MODEL_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
"""On the Hub, where the oldest models have no owner."""

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

# Hub id, split and prompt column. The gold is in `answer`.
PRESETS = {
    "aime24": ("HuggingFaceH4/aime_2024", "train", "problem"),
    "aime25": ("yentinglin/aime_2025", "train", "problem"),
    "amc": ("AI-MO/aimo-validation-amc", "train", "problem"),
    "math_500": ("HuggingFaceH4/MATH-500", "test", "problem"),
    "minerva": ("math-ai/minervamath", "test", "question"),
    "olympiad_bench": ("knoveleng/OlympiadBench", "train", "question"),
}
# The benchmark suite calls its tasks, and finds its files, by these names too.
_SUITE_NAMES = {"aime2024": "aime24", "aime2025": "aime25", "math": "math_500"}
_SPELLINGS = {name.replace("_", ""): name for name in PRESETS} | _SUITE_NAMES


def preset_called(name: str) -> str | None:
    return _SPELLINGS.get(re.sub("[-_]", "", name.lower()))


def is_file_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def is_hub_id(name: str) -> bool:
    """Whether it has the form owner/name, as a relative folder may have too."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not is_file_name(name)
