"""Holds the package to the plan in docs/internals/architecture.md."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import pytest

import ckptfast

PACKAGE = Path(ckptfast.__file__).parent
REPOSITORY = Path(__file__).parents[1]
ROOMS = [
    *("runtime", "format", "storage", "ranks", "pipeline", "tree", "runs", "reading", "saving"),
    *("restoring", "training", "tools", "integrations", "cli"),
]
SOURCES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): file.read_text()
    for file in PACKAGE.rglob("*.py")
}


def imported_names(node):
    """All that runs under a node imports, in functions too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "a relative import"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imported_names(child)


def import_graph(sources):
    known = {*sources, "ckptfast._native"}
    return {
        module: {
            name if name in known else name.rpartition(".")[0]
            for name in imported_names(ast.parse(text))
            if name.startswith("ckptfast.")
        }
        for module, text in sources.items()
    }


def room(module):
    return [*module.split("."), ""][1]


def height(module):
    return ROOMS.index(room(module)) if room(module) in ROOMS else -1


def test_imports_point_down_and_only_the_pipeline_calls_the_extension():
    pairs = [(a, b) for a, imported in import_graph(SOURCES).items() for b in imported]
    assert len(pairs) > 100
    for module, imported in pairs:
        assert room(module) in ("", "__main__") or height(imported) <= height(module), imported
        assert imported != "ckptfast._native" or room(module) in ("runtime", "pipeline"), module


def test_no_files_import_each_other():
    graphlib.TopologicalSorter(import_graph(SOURCES)).prepare()


def test_a_cycle_inside_a_function_is_seen():
    sources = {
        "ckptfast.a": "from ckptfast.b import f",
        "ckptfast.b": "def f():\n from ckptfast import a",
    }
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(sources)).prepare()


def test_every_folder_is_a_room_with_at_most_a_quarter_of_the_package():
    assert {file.parent.name for file in PACKAGE.glob("*/__init__.py")} == set(ROOMS)
    lines = Counter()
    for module, text in SOURCES.items():
        lines[room(module)] += text.count("\n")
    assert max(lines.values()) <= lines.total() / 4


def test_a_class_name_has_one_meaning():
    names = Counter(
        node.name
        for module, text in SOURCES.items()
        if module != "ckptfast.integrations.pytorch_lightning"  # It mirrors the one for lightning.
        for node in ast.parse(text).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_only_tests_of_the_benchmarks_import_them():
    for file in (REPOSITORY / "tests").rglob("*.py"):
        roots = {name.partition(".")[0] for name in imported_names(ast.parse(file.read_text()))}
        assert "benchmarks" not in roots or file.parent.name == "benchmarks", file
