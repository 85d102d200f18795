"""A short run of benchmarks/engine_chaos.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import real

pytestmark = pytest.mark.engines

TESTS = Path(__file__).parents[1]


def test_a_short_chaos_run_on_real_engines():
    real.need("mlx-lm")
    real.need("llama-server")
    program = TESTS.parent / "benchmarks/engine_chaos.py"
    command = [sys.executable, program, "--requests", "48", "--clients", "6", "--mean-gap", "1.5", "--short"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(TESTS)}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
