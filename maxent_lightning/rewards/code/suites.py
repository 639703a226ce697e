"""Finding the program in a completion and the tests in a row."""

import ast
import hashlib
import json
import re
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from maxent_lightning.boxes import answer_tag
from maxent_lightning.errors import require
from maxent_lightning.rollout import Prompt

_DEFINITION = re.compile(r"^[ \t]*def (\w+)", re.MULTILINE)


@dataclass(frozen=True)
class Asserts:
    """Statements that must run without raising, after the program (MBPP, HumanEval)."""

    tests: tuple[str, ...]
    setup: str = ""
    stub: str = ""
    """The prompt, where it is the start of the program: its imports, its helpers and the function's header."""


@dataclass(frozen=True)
class InputOutput:
    """What the program must print for each standard input (APPS)."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def program_in(text: str) -> str:
    """The last Python fence, else the last fence, else the answer tag, else the whole text."""
    fences = [block.partition("\n") for block in text.split("```")[1:-1:2]]
    python = [code for label, _, code in fences if label.strip().lower() in ("python", "python3", "py")]
    others = [code if re.fullmatch(r"[\w+#-]*\s*", label) else label + gap + code for label, gap, code in fences]
    return (python or others or [answer_tag(text) or text])[-1]


def read_suite(prompt: Prompt) -> Asserts | InputOutput | None:
    """The tests in the row's gold or, failing that, in the columns that MBPP, HumanEval and APPS use."""
    gold = _decoded(prompt.columns.get("answer"))
    if isinstance(gold, Mapping):
        fields = {**prompt.columns, **gold}
    elif isinstance(gold, str) and "def check(" in gold:
        fields = {**prompt.columns, "test": gold}
    elif _statements(gold) and any("assert" in test for test in _statements(gold)):
        fields = {**prompt.columns, "test_list": gold}
    else:
        fields = dict(prompt.columns)
    if tests := _statements(_decoded(fields.get("test_list"))):
        setup = [*_statements(_decoded(fields.get("test_imports"))), fields.get("test_setup_code") or ""]
        return Asserts(tests, "\n".join(setup))
    if isinstance(test := fields.get("test"), str) and "def check(" in test:
        return _check_function(test, fields.get("entry_point"), prompt)
    cases = _decoded(fields.get("input_output")) or fields
    return _input_output(cases) if isinstance(cases, Mapping) and cases.get("inputs") else None


def _decoded(value: Any) -> Any:
    """A list or a mapping that was stored as JSON or as a Python literal."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for decode in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return decode(value.strip())
    return value


def _statements(value: Any) -> tuple[str, ...]:
    if isinstance(value, list | tuple):
        return tuple(item.strip() for item in value if isinstance(item, str) and item.strip())
    if not isinstance(value, str):
        return ()
    try:
        statements = ast.parse(textwrap.dedent(value)).body
    except (SyntaxError, ValueError):
        return ()
    tests, lead = [], []
    for statement in statements:  # What prepares an assert runs with it, and earns nothing by itself.
        lead.append(ast.unparse(statement))
        if any(isinstance(node, ast.Assert) for node in ast.walk(statement)):
            tests.append("\n".join(lead))
            lead = []
    return tuple(tests) if tests else tuple(lead)


def _check_function(source: str, entry_point: str | None, prompt: Prompt) -> Asserts:
    content = prompt.content
    question = content if isinstance(content, str) else str(content[-1]["content"])
    first = _DEFINITION.search(question)
    entry_point = entry_point or (first and first[1])
    require(entry_point, "The row's tests define check(candidate), but it has no entry_point and its prompt no def.")
    return Asserts((f"{source}\ncheck({entry_point})",), stub=program_in(question) if first else "")


def _input_output(cases: Mapping[str, Any]) -> InputOutput | Asserts:
    inputs, outputs = cases["inputs"], cases.get("outputs") or []
    require(len(inputs) == len(outputs), f"The row's tests have {len(inputs)} inputs but {len(outputs)} outputs.")
    if name := cases.get("fn_name"):  # APPS problems that are called; some wrap the expected value in a list.
        function = f"(Solution().{name} if 'Solution' in globals() else {name})"
        accepted = [[out, *out] if isinstance(out, list) and len(out) == 1 else [out] for out in outputs]
        return Asserts(tuple(f"assert {function}(*{a!r}) in {b!r}" for a, b in zip(inputs, accepted, strict=True)))
    return InputOutput(tuple(map(_lines, inputs)), tuple(map(_lines, outputs)))


def _lines(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def fingerprint(output: bytes) -> bytes:
    """Equal for outputs whose trimmed, non-empty lines agree. The expected output thus never nears the program."""
    return hashlib.sha256(b"\n".join(filter(None, map(bytes.strip, output.splitlines())))).digest()
