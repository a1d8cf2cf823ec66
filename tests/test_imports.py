"""Imports run one way: tools, trainers, sampler, store."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["store", "sampler", "trainers", "tools"]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_itself_and_those_below(layer):
    names = {(name, path) for path in (ROOT / layer).rglob("*.py") for name in imported(path)}
    ours = {(name.split(".")[1], path) for name, path in names if name.startswith("replaystore.")}
    assert ours
    assert {(used, path) for used, path in ours if LAYERS.index(used) > LAYERS.index(layer)} == set()
