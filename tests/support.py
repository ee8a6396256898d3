"""What the tests share: backends, awkward numbers, and comparison by bits."""

import contextlib
import functools
import itertools
import math
import os
import subprocess
import sys
import textwrap
from typing import NamedTuple

import array_api_strict
import jax
import mpmath as mp
import numpy as np
import optree
import pytest
import torch

import samebits as sb
from samebits.arrays import dtypes, trees
from samebits.arrays.finding import library_of
from samebits.checkpoint.hashing import canonical_bits
from samebits.graph.kernel import Tracer
from samebits.graph.node import BLOCK, Level
from samebits.optim.moments import MOMENT_STORAGES
from samebits.optim.weights import WEIGHT_STORAGES
from samebits.targets import dispatch, machine
from samebits.targets.program import Program, Spec

jax.config.update("jax_num_cpu_devices", 4)

BF16 = dtypes.NUMPY["bfloat16"]
LIBRARIES = {
    "numpy": library_of(np.zeros(1), ""),
    "torch": library_of(torch.zeros(1), ""),
    "jax": library_of(jax.numpy.zeros(1), ""),
    "strict": library_of(array_api_strict.zeros(1), ""),
}


HOST = machine.host()


class _Wide(machine.Machine):
    """Gets the loops and tiles of AVX-512, whose vectors LLVM then splits to fit this CPU."""

    lanes, registers = 16, 32


MACHINES = {
    "host": HOST,
    "written-out-flush": machine.Machine(HOST.triple, HOST.cpu, HOST.features),
}
if HOST.triple.startswith("x86_64"):
    MACHINES["plain-x86-64"] = machine.Machine(HOST.triple, "x86-64", hardware_flush=True)
    MACHINES["plain-x86-64-written-out-flush"] = machine.Machine(HOST.triple, "x86-64")
if HOST.has("avx2"):
    MACHINES["avx2"] = machine.Machine(HOST.triple, "x86-64-v3", "+avx,+avx2,+f16c", True)
if HOST.lanes == 8:
    MACHINES["16-lanes"] = _Wide(HOST.triple, HOST.cpu, HOST.features, True)


def sharding(*spec, devices=4, explicit=False):
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((devices,), ("x",), (kind,), devices=jax.devices()[:devices])
    return jax.NamedSharding(mesh, jax.P(*spec))


def x64_for(tree):
    """Turns on JAX's 64-bit types if the tree has any."""
    wide = any(dtypes.real(x.dtype.name) == "float64" for x in optree.tree_leaves(tree))
    return jax.enable_x64(wide or jax.config.jax_enable_x64)


class Backend(NamedTuple):
    library: str
    """"xla" is JAX on two devices, where the native call cannot go."""
    compiled: bool

    def put(self, tree):
        """A copy of a tree of NumPy arrays in this backend's library."""
        if self.library == "xla":
            return jax.device_put(Backend("jax", True).put(tree), sharding(devices=2))
        return optree.tree_map(lambda x: LIBRARIES[self.library].from_numpy(np.asarray(x)), tree)

    def has(self, dtype):
        return self.library != "strict" or dtype not in dtypes.HALVES

    def __str__(self):
        return f"{self.library}-{'compiled' if self.compiled else 'eager'}"


REFERENCE, NATIVE = Backend("numpy", False), Backend("numpy", True)
HOSTS = [REFERENCE, NATIVE, Backend("torch", False), Backend("torch", True)]
STRICT = Backend("strict", False)
JAXES = [Backend("jax", False), Backend("jax", True), Backend("xla", True)]
BACKENDS = [*HOSTS, STRICT, *JAXES]


def host(array):
    return library_of(array, "array").to_numpy(array)


def as_dtype(values, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtypes.NUMPY[dtype])


def assert_trained(params, state):
    """A run has done something that a comparison could find wrong."""
    assert host(state.step).all(), "no step was applied"
    with np.errstate(all="ignore"):
        finite = np.concatenate([np.isfinite(host(x)).ravel() for x in trees.flatten(params)[0]])
    assert finite.mean() > 0.5, f"only {finite.mean():.0%} of the weights are finite"


def assert_same_bits(actual, expected, context="", *, trained=True):
    """Two trees hold the same names, dtypes, shapes and bits. Any NaN equals any other.

    If they are parameters and an optimizer's state, the run must be `trained`.
    """
    if trained and isinstance(expected, tuple) and isinstance(expected[-1], sb.OptimizerState):
        assert_trained(*expected)
    (left, structure), (right, other) = trees.flatten(actual), trees.flatten(expected)
    assert structure.names == other.names, context
    for name, a, b in zip(structure.names, map(host, left), map(host, right), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), f"{context} {name}"
        if a.tobytes() != b.tobytes():
            bits = canonical_bits(a), canonical_bits(b)
            wrong = np.flatnonzero(bits[0] != bits[1])
            assert not wrong.size, (
                f"{context} {name}: {wrong.size} of {a.size} differ, first at {wrong[0]}: "
                f"{bits[0][wrong[0]]:#x} != {bits[1][wrong[0]]:#x}"
            )


def wild(rng, shape, dtype, specials=0.0):
    """Magnitudes from 1e-44 to 1e19 among ordinary ones, zeros, and a share of inf and NaN."""
    if dtype in dtypes.COMPONENTS:
        parts = wild(rng, (*np.empty(shape).shape, 2), dtypes.real(dtype), specials)
        return parts.view(dtype)[..., 0]
    top = 4 if dtype == "float16" else 19
    exponent = np.where(rng.random(shape) < 0.5, rng.uniform(-44, top, shape), -2)
    x = rng.normal(size=shape) * 10.0**exponent * (rng.random(shape) > 0.1)
    odd = rng.choice([np.inf, -np.inf, np.nan], shape)
    return as_dtype(np.where(rng.random(shape) < specials, odd, x), dtype)


def any_bits(rng, size, dtype):
    """Uniformly random bit patterns."""
    return np.frombuffer(rng.bytes(size * dtypes.itemsize(dtype)), dtypes.NUMPY[dtype]).copy()


def edges(dtype):
    """The values at which floating-point code goes wrong, with both signs."""
    info = np.finfo(dtype)
    tiny = float(info.tiny)
    values = [0, info.smallest_subnormal, tiny * (1 - float(info.eps)), tiny, 2 * tiny, 0.5, 1, 2]
    values += [1 - info.epsneg, 1 + info.eps, 3, info.max, np.inf, np.nan]
    return np.array(values + [-x for x in values], dtype)


def ulps(actual, exact, dtype):
    """The error in units of the last place of `dtype`."""
    layout = dtypes.FORMATS[dtype]
    exponent = np.frexp(np.asarray(exact, np.float64))[1] - 1
    unit = np.ldexp(1.0, np.maximum(exponent, layout.min_exponent) - layout.fraction_bits)
    return np.asarray(np.abs(np.asarray(actual).astype(np.float64) - exact) / unit, np.float64)


@contextlib.contextmanager
def flushing():
    """This thread's hardware flushes subnormals, for NumPy as for torch."""
    assert torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@contextlib.contextmanager
def threads(count, monkeypatch):
    before = torch.get_num_threads()
    monkeypatch.setenv("OMP_NUM_THREADS", str(count))
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Formula(NamedTuple):
    """A task that applies a function of values to arrays of one shape."""

    function: object

    def label(self, argument):
        return f"Argument {argument}"

    def build(self, specs):
        t, program = Tracer(), Program(specs)
        levels = [Level.ELEMENT if s.shape == specs[0].shape else Level.SHARED for s in specs]
        inputs = [t.read(str(i), s.dtype, levels[i]) for i, s in enumerate(specs)]
        result = self.function(*inputs)
        t.write("result", result)
        register = program.result(Spec(result.dtype, specs[0].shape), like=0, tag="result")
        program.launch(t.kernel(), {str(i): i for i in range(len(specs))} | {"result": register})
        return program


def evaluate(function, *arrays, backend=NATIVE):
    """`function` of NumPy arrays, computed by a backend."""
    with x64_for(arrays):
        arrays = backend.put(list(arrays))
        return host(dispatch.run(Formula(function), arrays, compiled=backend.compiled)[1][0])


def errors(function, oracle, *arrays):
    """In ulps, and absolute. They are 0 where the result has rightly underflowed or overflowed."""
    actual, info = evaluate(function, *arrays, backend=REFERENCE), np.finfo(arrays[0].dtype)
    with mp.workprec(120), np.errstate(all="ignore"):
        exact = np.array([oracle(*(mp.mpf(float(x)) for x in xs)) for xs in np.stack(arrays, 1)])
        rounded = exact.astype(np.float64)
        beyond = np.where(abs(rounded) < info.tiny, 0, as_dtype(rounded, info.dtype.name))
        kept = (actual != beyond) | (np.isfinite(beyond) & (beyond != 0))
        found = np.zeros((2, actual.size))
        found[0, kept] = ulps(actual[kept], exact[kept], info.dtype.name)
        found[1, kept] = abs(actual[kept] - rounded[kept])
    return found


def with_gradients(f, arrays, grad, backend=NATIVE, **options):
    """The results for NumPy arrays, then each float's gradient, by the backend's own autodiff."""
    floats = [i for i, x in enumerate(arrays) if x.dtype.name in dtypes.FLOATS]
    vjp = {"torch": torch.func.vjp, "jax": jax.vjp, "xla": jax.vjp}.get(backend.library, sb.vjp)

    def run(arrays, grad):
        def of_floats(*values):
            given = dict(enumerate(arrays)) | dict(zip(floats, values, strict=True))
            return f(*given.values(), compiled=backend.compiled, **options)

        y, pullback = vjp(of_floats, *(arrays[i] for i in floats))
        return *(y if isinstance(y, tuple) else [y]), *pullback(grad)

    with x64_for(arrays):
        is_jitted = vjp is jax.vjp and backend.compiled
        results = (jax.jit(run) if is_jitted else run)(*backend.put((list(arrays), grad)))
    return tuple(map(host, results))


def train(opt, params, gradients, backend=NATIVE):
    """Yields the parameters and state after each step. Every other step is in place."""
    initial = params
    with x64_for(initial):
        params = backend.put(params)
        state = opt.init(params)
    for step, grads in enumerate(gradients):
        with x64_for(initial):
            params, state = opt.step(params, backend.put(grads), state, donate=step % 2 == 1)
        yield params, state


def final(opt, params, gradients, backend=NATIVE):
    return functools.reduce(lambda _, new: new, train(opt, params, gradients, backend))


def assert_backends_agree(make, params, gradients, backends):
    """`make(compiled=...)` gives an optimizer whose every step is the same on all backends."""
    assert_runs_agree({b: train(make(compiled=b.compiled), params, gradients, b) for b in backends})


def assert_runs_agree(runs):
    """Named runs, which yield parameters and state, are the same at each step, and end trained."""
    for step, (expected, *others) in enumerate(zip(*runs.values(), strict=True)):
        for name, actual in zip(list(runs)[1:], others, strict=True):
            assert_same_bits(actual, expected, f"{name}, step {step}:", trained=False)
    assert_trained(*expected)


def problem(rng, leaves, steps, specials=0.2):
    """Wild weights and gradients for a dict of (shape, dtype).

    In one block of each leaf, the share `specials` of the elements meet an inf or a NaN. With int8
    moments that spoils the block, and under clipping or skipping a whole step.
    """
    params = {name: wild(rng, *leaf) for name, leaf in leaves.items()}
    gradients = {}
    for name, (shape, dtype) in leaves.items():
        size = math.prod(shape)
        block = rng.integers(size // BLOCK) if size >= 3 * BLOCK else (size - 1) // BLOCK
        is_hit = (np.arange(size) // BLOCK == block).reshape(shape)
        both = [wild(rng, (steps, *shape), dtype, share) for share in (specials / steps, 0)]
        gradients[name] = np.where(is_hit, *both)
    return params, [{name: x[step, ...] for name, x in gradients.items()} for step in range(steps)]


STORAGES = [{"weights": w, "moments": m} for w in WEIGHT_STORAGES for m in MOMENT_STORAGES]
MASTER, STOCHASTIC = STORAGES[0], {"weights": "stochastic", "moments": "bfloat16"}
SWITCHES = [
    {"amsgrad": a, "maximize": m, "weight_decay": w, "decoupled_weight_decay": d}
    for a, m, w, d in itertools.product([False, True], [False, True], [0.0, 0.1], [False, True])
]


def label(options):
    return "-".join(map(str, options.values()))


SEVEN_BYTES = {"weights": "master24", "moments": "int8"}
RULES = {
    name: getattr(sb, name)
    for name in sb.__all__
    if getattr(getattr(sb, name), "__module__", "").startswith("samebits.optim.rules")
}
"""Every built-in optimizer."""
WHOLE_RULES = ("adafactor", "lamb", "muon")
"""Those that see a whole tensor."""
EVERY_MOMENT = {
    "adam": {"amsgrad": True, "weight_decay": 0.1},
    "sgd": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "rmsprop": {"momentum": 0.9, "maximize": True},
    "adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.1},
    "lion": {"weight_decay": 0.1},
    "muon": {"algorithm": "auto", "ns_steps": 2},
    "adafactor": {"weight_decay": 0.1},
    "lamb": {"weight_decay": 0.1},
}
"""Arguments with which a rule uses all that it can under any storage."""


def problem_for(rng, rule, leaves, steps):
    """A `problem` for a rule. If one overflow spoils a whole leaf, only a small one meets any."""
    if rule not in WHOLE_RULES:
        return problem(rng, leaves, steps)
    leaves = {name: leaf for name, leaf in leaves.items() if leaf[1] in dtypes.FLOATS}
    params, gradients = optree.tree_map(
        lambda x: np.where(abs(x) < 1e4, x, np.ones_like(x)), problem(rng, leaves, steps, 0)
    )
    small = problem(rng, {"spoiled": ((2, 3), next(iter(leaves.values()))[1])}, steps, 0.5)
    return params | small[0], [a | b for a, b in zip(gradients, small[1], strict=True)]


def run_script(code, **environment):
    """Runs code in a process of its own, where a crash or a hang fails just one test."""
    program = "import numpy as np, samebits as sb\n" + textwrap.dedent(code)
    done = subprocess.run(
        [sys.executable, "-u", "-c", program],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def some(cases, always):
    """Parameters, of which only those in `always` run without --full."""
    return [pytest.param(x, marks=() if x in always else pytest.mark.full) for x in cases]


def in_turns(*axes, slow=()):
    """Every combination. Without --full, all of the other axes, while the last takes turns.

    A combination with a value that is `slow` runs only with --full.
    """
    *others, last = map(list, axes)
    chosen = [
        (*(x for _, x in picks), last[sum(i for i, _ in picks) % len(last)])
        for picks in itertools.product(*map(enumerate, others))
    ]
    quick = [case for case in chosen if not any(x in slow for x in case)]
    return some(itertools.product(*others, last), quick)


EACH_STORAGE = [
    pytest.param(dict(zip(("weights", "moments"), *x.values, strict=True)), marks=x.marks)
    for x in in_turns(WEIGHT_STORAGES, MOMENT_STORAGES)
]
"""Without --full, each way to store weights once, and each way to store moments at least once."""
BUT_JAX_EAGER = some(BACKENDS[1:], set(BACKENDS) - {JAXES[0]})
"""JAX compiles each operation for each shape. Without --full, `samebits check` alone tries that."""
