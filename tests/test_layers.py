"""Imports point one way, and only `harness` knows lm_eval."""

import ast
from graphlib import TopologicalSorter

import pytest
from support import ROOT

PACKAGE = ROOT / "lm_eval_kprobe"
LAYERS = [
    *("cli", "api", "harness", "running", "results", "probes", "grading", "training", "editors"),
    *("mining", "wording", "plugins", "options", "models", "stats", "data", "common"),
]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_part_of_the_package_is_a_layer():
    parts = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts} == {*LAYERS, "__init__"}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    for path in [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]:
        for module in imported_modules(path):
            top, *rest = module.split(".")
            assert top != "lm_eval" or layer == "harness", f"{path} imports {module}"
            if top == "lm_eval_kprobe":
                assert rest[0] in LAYERS[LAYERS.index(layer) :], f"{path} imports {module}"


def test_no_modules_import_each_other_even_for_types():
    files = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in PACKAGE.rglob("*.py")}
    imports = {
        name: {m for full in imported_modules(path) for m in (full, full.rpartition(".")[0])}
        - {name}
        for name, path in files.items()
    }
    order = list(TopologicalSorter(imports).static_order())  # raises CycleError
    assert order.index("lm_eval_kprobe.models.local.weights") < order.index(
        "lm_eval_kprobe.models.base"
    )
