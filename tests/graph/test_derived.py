"""The functions that only the modes use: inverse and hyperbolic ones, gamma, and random bits."""

import functools

import jax.extend.random
import mpmath as mp
import numpy as np
import pytest

from samebits.arrays import dtypes
from samebits.graph import derived, gamma
from samebits.graph.elementary import LN2
from samebits.graph.threefry import threefry

from support import NATIVE, REFERENCE, any_bits, as_dtype, assert_same_bits, edges, errors, evaluate

each_dtype = pytest.mark.parametrize("dtype", dtypes.WIDE)
log2, log10 = (functools.partial(derived.log_over, log_of_base=x) for x in (LN2, derived.LN10))

# The function, its oracle, NumPy's for the edges, the ends of its domain, and its bound in ulps.
CASES = {
    "asin": (derived.asin, mp.asin, np.arcsin, (-1, 1), 4),
    "acos": (derived.acos, mp.acos, np.arccos, (-1, 1), 4),
    "atan": (derived.atan, mp.atan, np.arctan, (-1e30, 1e30), 4),
    "sinh": (derived.sinh, mp.sinh, np.sinh, (-720, 720), 4),
    "cosh": (derived.cosh, mp.cosh, np.cosh, (-720, 720), 4),
    "asinh": (derived.asinh, mp.asinh, np.arcsinh, (-1e30, 1e30), 4),
    "acosh": (derived.acosh, mp.acosh, np.arccosh, (1, 1e30), 4),
    "atanh": (derived.atanh, mp.atanh, np.arctanh, (-1, 1), 4),
    "cbrt": (derived.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x)), np.cbrt, (-1e38, 1e38), 1),
    "erfc": (derived.erfc, mp.erfc, None, (-6, 27), 8),
    "erfinv": (derived.erfinv, mp.erfinv, None, (-1, 1), 4),
    "log2": (log2, lambda x: mp.log(x, 2), np.log2, (0, 1e30), 1),
    "log10": (log10, mp.log10, np.log10, (0, 1e30), 1),
}


def within(rng, low, high, dtype, count):
    """Numbers of every size, and some close to each end."""
    sizes = np.concatenate([2 ** rng.uniform(-40, 100, count), rng.uniform(0, 3, count)])
    near = 2 ** rng.uniform(-50, 0, count)
    x = np.concatenate([sizes, -sizes, low + near, high - near, rng.uniform(low, high, count)])
    x = as_dtype(x, dtype)
    return x[(x > low) & (x < high)]


@each_dtype
@pytest.mark.parametrize("name", CASES)
def test_accuracy(rng, name, dtype, full):
    function, oracle, _, ends, bound = CASES[name]
    assert (
        errors(function, oracle, within(rng, *ends, dtype, 2000 if full else 30))[0].max() <= bound
    )


@each_dtype
@pytest.mark.parametrize(
    ("function", "oracle"), [(derived.atan2, mp.atan2), (derived.hypot, mp.hypot)]
)
def test_accuracy_of_two_arguments(rng, function, oracle, dtype, full):
    shape = 2, 5000 if full else 200
    pair = as_dtype(rng.normal(size=shape) * 2 ** rng.uniform(-100, 100, shape[1]), dtype)
    assert errors(function, oracle, *pair)[0].max() <= 4


def normal_edges(dtype):
    x = edges(dtype)
    return x[(x == 0) | ~(abs(x) < np.finfo(dtype).tiny)]


def assert_same_kind(actual, expected):
    """NaNs, infinities and zeros stand in the same places, with the same signs."""
    is_special = ~np.isfinite(expected) | (expected == 0)
    assert is_special.any()
    assert_same_bits(actual[is_special], expected[is_special])
    assert np.isfinite(actual[~is_special]).all()


@each_dtype
@np.errstate(all="ignore")
def test_edges_are_those_of_c(dtype):
    x = normal_edges(dtype)
    for function, _, peer, *_ in CASES.values():
        if peer:
            assert_same_kind(evaluate(function, x, backend=REFERENCE), peer(x))
    pair = np.meshgrid(x, x)
    for function, peer in (derived.atan2, np.arctan2), (derived.hypot, np.hypot):
        assert_same_kind(evaluate(function, *pair, backend=REFERENCE), peer(*pair))


@each_dtype
@np.errstate(all="ignore")
def test_whole_numbers_are_exact(rng, dtype):
    unit = 1 / np.finfo(dtype).eps
    halves = as_dtype(np.add.outer([0, unit / 2, unit, 2 * unit], np.arange(-9, 9) / 2), dtype)
    x = np.concatenate([halves.ravel(), within(rng, -1e9, 1e9, dtype, 50)])
    x = x[x != 0]
    x = np.concatenate([x, -x, np.nextafter(x, 0), np.nextafter(x, 2 * x), normal_edges(dtype)])
    away = np.where(abs(x - np.trunc(x)) == 0.5, x + np.copysign(0.5, x), np.rint(x))
    for function, expected in [
        (derived.floor, np.floor(x)),
        (derived.ceil, np.ceil(x)),
        (derived.nearest, np.rint(x)),
        (functools.partial(derived.nearest, ties_to_even=False), away),
    ]:
        for backend in REFERENCE, NATIVE:
            assert_same_bits(evaluate(function, x, backend=backend), expected)


def test_logarithms_of_powers_of_the_base_are_exact():
    for function, base, most in (log2, 2, 1000), (log10, 10, 22):
        powers = np.array([float(base**k) for k in range(most)])
        assert evaluate(function, powers, backend=REFERENCE).tolist() == list(range(most))


@pytest.mark.parametrize(
    ("function", "oracle"),
    [
        (gamma.lgamma, lambda x: mp.loggamma(x).real),
        (gamma.digamma, mp.digamma),
        (gamma.trigamma, lambda x: mp.zeta(2, x)),
    ],
)
def test_gamma_functions(rng, function, oracle, full):
    x = within(rng, -30, 1e9, "float64", 500 if full else 10)
    relative, absolute = errors(function, oracle, x[(x > 0) | (x != x.round())])
    assert np.minimum(relative, absolute / np.finfo("float64").eps).max() < 100


def test_threefry_is_that_of_jax(rng):
    key, counters = any_bits(rng, 2, "int32"), any_bits(rng, 200, "int32")
    expected = jax.extend.random.threefry_2x32(key.view("uint32"), counters.view("uint32"))
    for word, own in enumerate(np.asarray(expected).view("int32").reshape(2, -1)):

        def formula(a, b, *key, word=word):
            return threefry(key, a, b)[word]

        for backend in REFERENCE, NATIVE:
            arrays = *counters.reshape(2, -1), key[0, ...], key[1, ...]
            assert_same_bits(evaluate(formula, *arrays, backend=backend), own)
