import json
from contextlib import closing

import psutil
import pytest

from maxent_lightning.config.rewards import CodeConfig, RewardConfig
from maxent_lightning.rewards import RewardSet
from maxent_lightning.rewards.code.suites import read_suite
from maxent_lightning.rollout import Completion, Prompt
from tests.rewards.support import descendants, row, said

RIGHT = "def f(x):\n    return 3 * x\n"
ASSERTS = row(test_list=["assert f(1) == 3", "assert f(2) == 6"])
PRINTS = row(input_output=json.dumps({"inputs": ["1\n", "2\n"], "outputs": ["3\n", "6\n"]}))


def unit_tests(**limits):
    return closing(RewardSet(RewardConfig(["python_unit_tests"], code=CodeConfig(allow_execution=True, **limits))))


@pytest.fixture(scope="module")
def rewards():
    with unit_tests() as rewards:
        yield rewards


def scores(rewards, prompt, *texts):
    return [grade.reward for grade in rewards.grade([prompt], [said(*texts)], step=0).groups[0].grades]


@pytest.mark.parametrize(
    ("program", "score"),
    [
        (RIGHT, 1),
        (f"Here:\n```py\n{RIGHT}```\nRun it:\n```bash\npython f.py\n```", 1),
        (f"```\n{RIGHT}```", 1),
        (f"<answer>{RIGHT}</answer>", 1),
        (RIGHT + "if __name__ == '__main__':\n    input()", 1),
        ("def f(x):\n    return 3", 0.5),
        ("exit(0)", 0),
        (RIGHT + "import os; os._exit(0)", 0),
        ("import sys\ndef f(x):\n    sys.exit(0)", 0),
        ("print(1.0); print('2/2 passed')", 0),
        ("import builtins; builtins.exec = lambda *_: None", 0),
        (RIGHT + "raise ValueError", 0),
        (RIGHT + "\0\ud800", 0),
    ],
)
def test_asserts(rewards, program, score):
    assert scores(rewards, ASSERTS, program) == [score]


@pytest.mark.parametrize(
    ("program", "score"),
    [
        ("print(); print(3 * int(input()), ' '); exit(0)", 1),
        ("print(3 * int(open(0).read()))", 1),
        ("import sys\nif __name__ == '__main__': print(3 * int(sys.stdin.buffer.read()))", 1),
        ("import threading; threading.Timer(0.05, lambda: print(3 * int(input()))).start()", 1),
        ("import atexit; atexit.register(print, 3 * int(input()))", 1),
        ("print(3 * int(input())); exit(1)", 0),
        ("exit(0)", 0),
    ],
)
def test_input_and_output(rewards, program, score):
    assert scores(rewards, PRINTS, program) == [score]


def test_a_program_is_its_own_answer_key(rewards):
    texts = [RIGHT, f"Sure!\n```python\n{RIGHT}\n```", "f = lambda x: x * 3"]
    first, second, third = rewards.grade([ASSERTS], [said(*texts)], step=0).groups[0].grades
    assert first.key == second.key != third.key


def test_the_shapes_that_tests_come_in(rewards):
    check = "def check(candidate):\n    assert candidate(2) == 6"
    stub = 'from math import prod\ndef f(x):\n    """Triple it."""\n'
    for prompt in [
        row(answer="y = 3\nassert f(1) == y\nassert f(\n2) == 6"),
        row(answer="['assert f(1) == 3']"),
        row(
            answer={"test_list": ["assert f(y) == math.floor(3.5)"]},
            test_setup_code="y = 1",
            test_imports=["import math"],
        ),
        row(answer=RIGHT, test_list=["assert f(1) == 3"]),
        row(test=check, entry_point="f"),
        row(stub, answer=check),
        row(input_output={"fn_name": "f", "inputs": [[1], [2]], "outputs": [3, [6]]}),
    ]:
        assert scores(rewards, prompt, RIGHT, "def f(x): return 0") == [1, 0]
    body = "    return prod([3, x])"
    assert scores(rewards, row(stub, test=check), body, f"```python\ndef f(x):\n{body}\n```") == [1, 1]


def test_a_program_has_a_folder_of_its_own_and_none_of_our_environment(monkeypatch):
    monkeypatch.setenv("OURS", "1")
    tests = row(test_list=["assert os.listdir() == []", "assert set(os.environ) == {'OPENBLAS_NUM_THREADS'}"])
    with unit_tests() as rewards:
        assert scores(rewards, tests, "import os") == [1]


@pytest.mark.parametrize("new_session", [False, True])
def test_a_leftover_process_scores_nothing_and_is_ended(rewards, tmp_path, new_session):
    child = f"subprocess.Popen(['/bin/sleep', '60'], start_new_session={new_session})"
    program = f"{RIGHT}import subprocess, pathlib\npathlib.Path({str(tmp_path / 'pid')!r}).write_text(str({child}.pid))"
    assert scores(rewards, ASSERTS, program, RIGHT + "import subprocess; subprocess.run('/bin/true')") == [0, 1]
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_limits(rewards):
    greedy = [RIGHT + "bytes(300 << 20)", RIGHT + "print('x' * (2 << 20))", RIGHT + "import time; time.sleep(1)"]
    assert scores(rewards, ASSERTS, *greedy) == [1, 1, 1]
    before = descendants()
    with unit_tests(timeout=0.7, memory_mb=200, output_mb=1, workers=3) as strict:
        graded = strict.grade([ASSERTS], [said(*greedy, RIGHT + "while True: pass", RIGHT)], step=0)
        assert len(descendants() - before) == 3
    assert [grade.reward for grade in graded.groups[0].grades] == [0, 0, 0, 0, 1]
    assert graded.counts == {"grader_timeouts": 2, "grader_errors": 0}
    assert descendants() == before


def test_one_endless_case_leaves_time_for_the_others():
    with unit_tests(timeout=2) as rewards:
        assert scores(rewards, PRINTS, "n = int(input())\nwhile n == 1: pass\nprint(6)") == [0.5]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "question", "solution"),
    [("mbpp", "text", "code"), ("mbpp_sanitized", "prompt", "code"), ("humaneval", "prompt", "canonical_solution")],
)
def test_every_reference_solution_passes(public_data, name, question, solution):
    rows = [json.loads(line) for line in (public_data / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()]
    prompts = [row(each.pop(question), **each) for each in rows]
    with unit_tests(timeout=60) as rewards:  # MBPP 123 needs most of the default on an idle machine.
        graded = rewards.grade(prompts, [said(f"```python\n{each[solution]}\n```") for each in rows], step=0)
    assert [group.prompt.columns["task_id"] for group in graded.groups if group.grades[0].reward != 1] == []


@pytest.mark.slow
def test_apps_rows_as_stored(public_data, rewards):
    for each in map(json.loads, (public_data / "apps_sample.jsonl").read_text(encoding="utf-8").splitlines()):
        cases = json.loads(each["input_output"])
        lookup = f"print({dict(zip(cases['inputs'], cases['outputs'], strict=True))!r}[open(0, newline='').read()])"
        assert scores(rewards, row(**each), lookup, "pass") == [1, 0]


def test_beside_a_maths_reward_a_passing_program_is_correct():
    config = RewardConfig(["math_accuracy", "python_unit_tests"], code=CodeConfig(allow_execution=True))
    prompt = Prompt([1], "Add.", {"answer": ["assert add(1, 2) == 3"]})
    with closing(RewardSet(config)) as rewards:
        (group,) = rewards.grade([prompt], [[Completion([1], "def add(a, b): return a + b", "eos")]], step=0).groups
    assert group.grades[0].correct and group.grades[0].by_function["math_accuracy"] is None


@pytest.mark.parametrize(
    "solution",
    [
        "def f(x):\n    assert x > 0\n    return 3 * x",
        RIGHT + "assert f(1) == 3",
        "def check(x):\n    assert x\n" + RIGHT,
    ],
)
def test_a_solution_does_not_replace_the_tests(rewards, solution):
    check = row(test="def check(candidate):\n    assert candidate(2) == 6", entry_point="f")
    for tests, right in ((ASSERTS, RIGHT), (check, RIGHT), (PRINTS, "print(3 * int(input()))")):
        assert scores(rewards, row(answer=solution, **tests.columns), right, "pass") == [1, 0]


def test_an_assert_counts_only_if_it_runs(rewards):
    never_called = "def test_f():\n    assert f(1) == 3\n"
    for tests in (never_called, [never_called]):
        assert read_suite(row(answer=tests)) is read_suite(row(test_list=tests)) is None
    assert scores(rewards, row(answer=never_called + "test_f()"), RIGHT, "pass") == [1, 0]


@pytest.mark.parametrize(
    "gold", ["{{1,2},{3}}", "[" * 100_000, "[" + "-" * 100_000 + "1]", "assert " + "1+" * 5000 + "1"], ids=len
)
def test_a_gold_that_python_cannot_read_holds_no_tests(gold):
    assert read_suite(row(answer=gold)) is None
