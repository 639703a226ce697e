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
_UNREADABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)  # what `ast` raises on odd text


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
    """The tests in the columns that MBPP, HumanEval and APPS use or, failing that, in the row's gold.

    The columns come first because a gold beside them is a solution, whose own asserts say nothing about a program.
    """
    gold = _decoded(prompt.columns.get("answer"))
    if isinstance(gold, Mapping):
        return _suite_in({**prompt.columns, **gold}, prompt)
    if suite := _suite_in(prompt.columns, prompt):
        return suite
    if isinstance(gold, str) and "def check(" in gold and "assert" in gold:
        return _suite_in({**prompt.columns, "test": gold}, prompt)
    if any(map(_asserts_in, _texts(gold))):
        return _suite_in({**prompt.columns, "test_list": gold}, prompt)
    return None


def _suite_in(fields: Mapping[str, Any], prompt: Prompt) -> Asserts | InputOutput | None:
    if tests := _tests(_decoded(fields.get("test_list"))):
        setup = [*_texts(_decoded(fields.get("test_imports"))), fields.get("test_setup_code") or ""]
        return Asserts(tests, "\n".join(setup))
    if isinstance(test := fields.get("test"), str) and "def check(" in test:
        return _check_function(test, fields.get("entry_point"), prompt)
    cases = _decoded(fields.get("input_output")) or fields
    return _input_output(cases) if isinstance(cases, Mapping) and cases.get("inputs") else None


def _decoded(value: Any) -> Any:
    """A list or a mapping that was stored as JSON or as a Python literal."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for decode in (json.loads, ast.literal_eval):
            with suppress(*_UNREADABLE):
                return decode(value.strip())
    return value


def _texts(value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple) else [value]
    return [textwrap.dedent(item).strip() for item in items if isinstance(item, str) and item.strip()]


def _tests(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        return _asserts_in(textwrap.dedent(value))
    return tuple(test for test in _texts(value) if not _DEFINITION.search(test) or _asserts_in(test))


def _asserts_in(source: str) -> tuple[str, ...]:
    """One test for each statement that runs an assert. What prepares it runs with it, and earns nothing by itself."""
    tests, lead = [], []
    checkers: set[str] = set()
    with suppress(*_UNREADABLE):
        for statement in ast.parse(source).body if "assert" in source else []:
            lead.append(ast.unparse(statement))
            if _runs_assert(statement, checkers):
                tests.append("\n".join(lead))
                lead = []
            elif isinstance(statement, ast.FunctionDef) and "assert" in lead[-1]:
                checkers.add(statement.name)
        return tuple(tests)
    return ()


def _runs_assert(node: ast.AST, checkers: set[str]) -> bool:
    """An assert within a function counts only where that function, one of the `checkers`, is called."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return False
        case ast.Assert():
            return True
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name in checkers or name.startswith("assert"):
            return True
    return any(_runs_assert(child, checkers) for child in ast.iter_child_nodes(node))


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
