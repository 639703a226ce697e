"""Reading the cases in tests/golden."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

GOLDEN = Path(__file__).parents[1] / "golden"


def cases(name):
    """Parametrise a test's `case` (with `.input` and `.output`) over one golden file."""
    file = json.loads((GOLDEN / f"{name}.json").read_text(encoding="utf-8"))
    found = [
        pytest.param(
            SimpleNamespace(
                input=case["input"], output=case.get("ours", case)["output"], rtol=file["rtol"], atol=file["atol"]
            ),
            id=case["name"],
        )
        for case in file["cases"]
    ]
    return pytest.mark.parametrize("case", found)


def assert_matches(case, **results):
    """Compare each result, which may be a nested list, with the case's output of the same name."""
    for name, result in results.items():
        _compare(result, case.output[name], case, name)


def _compare(got, want, case, where):
    if isinstance(want, list):
        assert len(got) == len(want), where
        for index, pair in enumerate(zip(got, want, strict=True)):
            _compare(*pair, case, f"{where}[{index}]")
    elif isinstance(want, int | float) and not isinstance(want, bool):
        assert abs(float(got) - want) <= case.atol + case.rtol * abs(want), f"{where}: {got} != {want}"
    else:
        assert got == want, where
