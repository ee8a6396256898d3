import os

# Threads that spin while they wait take the cores from the other test processes.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import functools

import hypothesis
import numpy as np
import pytest

from samebits.targets import dispatch
from samebits.targets.llvm import target

from support import MACHINES

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.register_profile(
    "long", hypothesis.settings.get_profile("quick"), derandomize=False, max_examples=2000
)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the wide sweeps too, at full length")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("full")])
        items[:] = [x for x in items if not x.get_closest_marker("full")]


@pytest.fixture
def full(request):
    """Whether a test is to run at full length."""
    return request.config.getoption("--full")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=MACHINES)
def each_machine(request, monkeypatch):
    """Makes the llvm target generate code for each CPU that this one can stand in for."""
    monkeypatch.setattr(target, "host", lambda: MACHINES[request.param])
    monkeypatch.setattr(dispatch, "_target", functools.cache(dispatch._target.__wrapped__))
