"""The fixtures that every folder shares, and the profiles for property tests."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, settings

from support.harness import Lab

# The default profile draws the same examples in every run, so that CI fails only for a change in the code.
# `--hypothesis-profile=fuzz` draws new ones, and more of them where a test sets no number of its own.
_UNTIMED = settings(deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("seeded", _UNTIMED, derandomize=True, database=None)
settings.register_profile("fuzz", _UNTIMED, derandomize=False, max_examples=1000, print_blob=True)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all-templates", action="store_true", help="test every template of llama.cpp's on every engine")


@pytest.fixture
def lab(tmp_path):
    """A Lab for one test."""
    lab = Lab(tmp_path)
    with lab.stack:
        yield lab


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    """A Lab that the tests of one file share."""
    lab = Lab(tmp_path_factory.mktemp("lab"))
    with lab.stack:
        yield lab


@pytest.fixture
def later():
    """Runs a call in the background, and returns its future."""
    pool = ThreadPoolExecutor(32)
    yield pool.submit
    pool.shutdown(wait=False, cancel_futures=True)
