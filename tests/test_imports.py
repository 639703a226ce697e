"""Imports point one way, as docs/architecture.md says."""

import ast
from pathlib import Path

import pytest

import maxent_lightning

PACKAGE = Path(maxent_lightning.__file__).parent
LAYERS = [
    {"errors", "rollout", "boxes", "config", "formats", "timing"},
    {"tasks"},
    {"rewards", "objectives", "control", "policy", "data", "publishing"},
    {"parallel", "recipes"},
    {"sampling", "learning"},
    {"evaluation", "storage", "preflight"},
    {"reporting"},
    {"module", "callbacks"},
    {"cli"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
WITHOUT_TORCH = {
    "errors",
    "rollout",
    "boxes",
    "config",
    "formats",
    "tasks",
    "rewards",
    "control",
    "recipes",
    "reporting",
}
WITHOUT_LIGHTNING = WITHOUT_TORCH | {"objectives", "policy", "learning"}


def imports_in(node):
    """Every module that the code imports when it runs, also inside functions."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imports_in(child)


@pytest.mark.parametrize(
    "part", sorted(p.stem for p in PACKAGE.iterdir() if p.stem not in ("py", ".") and p.name[0] != "_")
)
def test_a_part_imports_only_what_lies_below_it(part):
    files = [PACKAGE / f"{part}.py"] if (PACKAGE / f"{part}.py").exists() else (PACKAGE / part).rglob("*.py")
    imported = [name.split(".") for file in files for name in imports_in(ast.parse(file.read_text(encoding="utf-8")))]
    ours = {name[1] for name in imported if name[0] == "maxent_lightning"} - {part, "__version__"}
    libraries = {name[0] for name in imported}
    assert [name for name in ours if LEVEL[name] >= max(1, LEVEL[part])] == []
    assert part not in WITHOUT_TORCH or "torch" not in libraries
    assert part not in WITHOUT_LIGHTNING or "lightning" not in libraries


def test_every_exported_name_exists():
    assert [getattr(maxent_lightning, name).__name__ for name in maxent_lightning.__all__] == maxent_lightning.__all__
