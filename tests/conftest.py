import os

# Threads that spin while they wait take the cores from the other test processes.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Inductor would start processes that each import torch: a pool, and one for each instruction set.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

import functools
import gc
import tempfile

import hypothesis
import numpy as np
import pytest

from samebits.targets import dispatch
from samebits.targets.llvm import target

import kernel_cache
from support import MACHINES, Backend, some

SLOW_TO_START = [Backend("jax", False), Backend("xla", True)]
"""XLA compiles for seconds on these, so without --full each test runs only its first case there."""
SLOWEST = [
    "tests/jax_mode/test_primitives.py",
    "tests/jax_mode/test_models.py",
    "tests/distributed/test_any_number.py",
    "tests/distributed/test_example.py",
    "tests/test_check.py",
    "tests/test_train.py",
    "tests/test_docs.py",
    "tests/targets/test_native.py",
    "tests/targets/test_endurance.py",
    "tests/targets/test_random_graphs.py",
    "tests/targets/test_gate.py",
]
"""These files would come last. They go first, so that no worker is left to finish alone."""

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=20,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.register_profile(
    "long", hypothesis.settings.get_profile("quick"), derandomize=False, max_examples=2000
)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the wide sweeps too, at full length")


def pytest_configure(config):
    gc.set_threshold(50_000)  # Imports and tracing make many objects, and few cycles.
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="samebits-kernels-")
        config.add_cleanup(folder.cleanup)
        os.environ[kernel_cache.VARIABLE] = folder.name
    kernel_cache.install()


def pytest_collection_finish():
    gc.freeze()  # Each full collection would search all that the imports have made.


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton's bindings report leaks at exit.


def pytest_collection_modifyitems(config, items):
    order = {name: i for i, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: order.get(item.nodeid.partition("::")[0], len(order)))
    if config.getoption("--full"):
        return
    seen, kept, dropped = set(), [], []
    for item in items:
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        slow = [(item.function, x) for x in values if isinstance(x, Backend) and x in SLOW_TO_START]
        is_wide = item.get_closest_marker("full") or seen.intersection(slow)
        (dropped if is_wide else kept).append(item)
        seen.update(slow)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.fixture(scope="session")
def full(request):
    """Whether a test is to run at full length."""
    return request.config.getoption("--full")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=some(MACHINES, ["host", "written-out-flush", "plain-x86-64"]))
def each_machine(request, monkeypatch):
    """Makes the llvm target generate code for each CPU that this one can stand in for."""
    monkeypatch.setattr(target, "host", lambda: MACHINES[request.param])
    monkeypatch.setattr(dispatch, "_target", functools.cache(dispatch._target.__wrapped__))
