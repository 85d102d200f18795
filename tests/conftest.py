from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, settings

from support.harness import Lab

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    with lab.stack:
        yield lab


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("lab"))
    with lab.stack:
        yield lab


@pytest.fixture
def later():
    """Runs a call in the background, and returns its future."""
    pool = ThreadPoolExecutor(32)
    yield pool.submit
    pool.shutdown(wait=False, cancel_futures=True)
