"""The rules of this folder's own layout."""

import ast
from pathlib import Path

TESTS = Path(__file__).parents[1]


def imported_names(file):
    """Every part of every dotted name that a file imports."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module:
            yield from node.module.split(".")
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                yield from alias.name.split(".")


def test_no_file_imports_a_test_file():
    for file in TESTS.rglob("*.py"):
        imported_tests = [name for name in imported_names(file) if name.startswith("test_")]
        assert not imported_tests, f"Move what {file} needs from them to tests/support/."


def test_the_tests_that_need_an_engine_are_those_in_real():
    for file in TESTS.rglob("test_*.py"):
        if file.parent.name == "real":
            assert "\npytestmark = pytest.mark.engines\n" in file.read_text(), file
        elif file != Path(__file__):
            assert "mark.engines" not in file.read_text(), f"Move those tests of {file} to tests/real/."
