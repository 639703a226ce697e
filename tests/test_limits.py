"""Input far past a stated limit is refused by a process that has little memory and processor time to do it in."""

import subprocess
import sys

import pytest

# The caps count from the end of the imports. The system ends a process that passes the one on time.
CAPPED = """
import resource, time
from pathlib import Path
import psutil
from maxent_lightning.errors import UsageError
{imports}

def refused(message, function, *arguments):
    try:
        function(*arguments)
    except UsageError as error:
        assert message in str(error), str(error)[:500]
    else:
        raise AssertionError(f"accepted instead of: {{message}}")

def saved(name, text, size=None):
    with open(name, "w") as file:
        file.write(text)
        file.truncate(size)
    return Path(name)

memory, seconds = psutil.Process().memory_info().vms + 512 * 2**20, int(time.process_time()) + 20
resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
{checks}
"""

YAML = (
    "from maxent_lightning.config.yaml_files import read_yaml",
    r"""
lists = "a: [&a0 [x]" + "".join(f", &a{n + 1} [*a{n}, *a{n}]" for n in range(60)) + "]"
merges = "a0: &a0 {x: 1}" + "".join(f"\na{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}" for n in range(60))
long_keys = f"a0: &a0 {{? {'k' * 150_000} : 1}}" + merges.partition("}")[2]
refused("20,000 values", read_yaml, saved("a.yaml", lists))
refused("20,000 values", read_yaml, saved("a.yaml", merges))
refused("a key has more than", read_yaml, saved("a.yaml", long_keys))
refused("characters, counting", read_yaml, saved("a.yaml", f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 15_000}]"))
refused("32 levels", read_yaml, saved("a.yaml", "a: &a [*a]"))
refused("32 levels", read_yaml, saved("a.yaml", "a: " + "[" * 190_000))
refused("32 levels", read_yaml, saved("a.yaml", "a: " + "[" * 33 + "]" * 33))
refused("200,000 bytes", read_yaml, saved("a.yaml", "a: 1", size=2**32))
assert read_yaml(saved("a.yaml", "a: " + "[" * 32 + "]" * 32))
""",
)
ANSWERS = (
    "from maxent_lightning.rewards import math_accuracy\nfrom maxent_lightning.tasks import judge",
    r"""
countdown = {"verifier": "countdown", "numbers": [2, 3], "target": 5}
for answer in ("9" * 10**6, "(" * 10**5 + "5" + ")" * 10**5, r"\boxed{" * 10**5, "-" * 250 + "2", "9**" * 80 + "9"):
    assert not judge(countdown, r"\boxed{" + answer + "}").correct
for answer in ("9" * 10**6, "(" * 10**5 + "5" + ")" * 10**5, r"\boxed{" * 10**5, r"\frac{1}{" * 99 + "1" + "}" * 99):
    assert math_accuracy([r"\boxed{" + answer + "}"], ["5"]) == [0]
""",
)
DATA = (
    "from maxent_lightning.config.data import SourceConfig\n"
    "from maxent_lightning.data.columns import ColumnFinder\nfrom maxent_lightning.data.files import read_file",
    r"""
def read(path):
    finder = ColumnFinder(SourceConfig())
    rows = [row for _, row in read_file(path, finder.is_known)]
    return list(map(finder.find(rows, "the file").split, rows))

refused("longer than 64,000,000", read, saved("a.jsonl", '{"problem": "', size=2**32))
refused("longer than 64,000,000", read, saved("a.csv", "problem,answer\n", size=2**32))
refused("prompt is longer than 1,000,000", read, saved("a.csv", "problem,answer\n" + "q" * 10**7 + ",1"))
refused("answer is longer than 1,000,000", read, saved("a.jsonl", '{"problem": "q", "answer": "%s"}' % ("1" * 10**7)))
refused("row 1 cannot be read", read, saved("a.jsonl", '{"problem": "q", "answer": %s}' % ("1" * 10**7)))
refused("recursion", read, saved("a.json", "[" * 10**7))
refused("32 levels", read, saved("a.jsonl", '{"problem": "q", "x": ' + "[" * 500 + "]" * 500 + "}"))
""",
)


@pytest.mark.parametrize(
    ("imports", "checks"), [YAML, ANSWERS, pytest.param(*DATA, marks=pytest.mark.slow)], ids=["yaml", "answers", "data"]
)
def test_under_caps(tmp_path, imports, checks):
    script = CAPPED.format(imports=imports, checks=checks)
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
