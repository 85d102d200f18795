"""A short run of benchmarks/chaos.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


@pytest.mark.slow
def test_a_short_chaos_run():
    command = [sys.executable, TESTS.parent / "benchmarks/chaos.py", "--requests", "1500", "--no-memory"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(TESTS)}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
