"""The rules of style for which ruff has no check."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def compressed(source):
    """Find the lines that assign several values, or that return a conditional expression."""
    for node in ast.walk(ast.parse(source)):
        if (isinstance(node, ast.Return) and isinstance(node.value, ast.IfExp)) or (
            isinstance(node, ast.Assign) and (len(node.targets) > 1 or _is_side_by_side(node))
        ):
            yield node.lineno


def _is_side_by_side(node):
    if not (isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple)):
        return False
    is_swap = set(map(ast.unparse, node.targets[0].elts)) == set(map(ast.unparse, node.value.elts))
    return not is_swap


@pytest.mark.parametrize(
    ("source", "lines"),
    [("a, b = 1, 2", [1]), ("a = b = 1", [1]), ("return a if b else c", [1]), ("a, b = b, a", []), ("a, b = c", [])],
)
def test_the_check_finds_what_it_should(source, lines):
    assert list(compressed(source)) == lines


def test_the_source_has_one_thing_a_line():
    files = {path.resolve() for folder in ("ckpt_service", "actors") for path in (ROOT / folder).rglob("*.py")}
    assert files
    assert [f"{path}:{line}" for path in sorted(files) for line in compressed(path.read_text())] == []
