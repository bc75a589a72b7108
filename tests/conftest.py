import importlib.util
import sys

import numpy as np
import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


class GudhiSkipFinder:
    """An import hook that skips the test, doctest or test module that needs the geometry extra."""

    def find_spec(self, name, path=None, target=None):
        if name in ("gudhi", "skimage"):
            reason = "GUDHI is not installed; it has no build for Python 3.15"
            pytest.skip(reason, allow_module_level=True)


if importlib.util.find_spec("gudhi") is None:
    sys.meta_path.append(GudhiSkipFinder())


def limit_threads(limits):
    # Exiting this context lets any thread set a threadpoolctl limit again.
    threadpool_limits(limits)
    with threadpool_limits():
        pass


@pytest.fixture(autouse=True, scope="session")
def single_thread():
    """Limit BLAS and OpenMP to one thread: the test workers use every core, so more only spin."""
    limit_threads(1)


@pytest.fixture
def two_blas_threads():
    """Allow two BLAS threads, for tests of the library's thread limit."""
    limit_threads({"blas": 2})
    yield
    limit_threads(1)
