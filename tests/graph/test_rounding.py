"""Conversions to and from the half types, against NumPy's and ml_dtypes' own."""

import functools

import numpy as np
import pytest

from samebits.arrays import dtypes
from samebits.graph.rounding import cast

from support import HOSTS, JAXES, any_bits, as_dtype, assert_same_bits, evaluate


def every(dtype):
    return np.arange(1 << 16, dtype=np.uint16).view(dtypes.NUMPY[dtype])


def flush(x):
    with np.errstate(invalid="ignore"):
        return np.where(abs(x) < 2.0**-126, np.copysign(np.float32(0), x), x)


def hard_cases(rng, dtype):
    """Every half value and every midpoint between two, their neighbours, and random bits."""
    values = as_dtype(as_dtype(every(dtype), "float32"), "float64")
    with np.errstate(invalid="ignore"):
        points = as_dtype(
            np.concatenate([values, (values[1:] + values[:-1]) / 2, [65520]]), "float32"
        )
    near = [(points.view(np.int32) + offset).view(np.float32) for offset in (-1, 0, 1)]
    return np.concatenate([*near, any_bits(rng, 100_000, "float32")])


def check_conversions(rng, dtype, **where):
    widened = evaluate(functools.partial(cast, dtype="float32"), every(dtype), **where)
    assert_same_bits(widened, flush(as_dtype(every(dtype), "float32")))
    x = hard_cases(rng, dtype)
    narrowed = evaluate(functools.partial(cast, dtype=dtype), x, **where)
    assert_same_bits(narrowed, as_dtype(flush(x), dtype))


@pytest.mark.parametrize("backend", HOSTS + JAXES, ids=str)
@pytest.mark.parametrize("dtype", dtypes.HALVES)
def test_conversions_are_exact_and_to_nearest_even(rng, dtype, backend):
    check_conversions(rng, dtype, backend=backend)


@pytest.mark.parametrize("dtype", dtypes.HALVES)
def test_conversions_on_every_machine(rng, dtype, each_machine):
    check_conversions(rng, dtype)


def test_float64_narrows_by_way_of_float32():
    just_over_a_tie = np.array([1 + 2.0**-11 + 2.0**-40])
    assert evaluate(lambda x: cast(x, "float16"), just_over_a_tie).tolist() == [1]


@pytest.mark.parametrize("dtype", dtypes.HALVES)
@pytest.mark.parametrize(
    "value", [1.0003, -0.99999, 3.14159, 6.1e-5, -1.3 * 2.0**-24, 2.0**-30, 65500]
)
def test_stochastic_rounding_is_exact_over_all_noise(dtype, value):
    x, noise = np.full(1 << 16, value, np.float32), np.arange(1 << 16, dtype=np.int32)
    results = as_dtype(evaluate(lambda x, noise: cast(x, dtype, noise), x, noise), "float64")
    neighbours = np.unique(results)
    assert len(neighbours) <= 2
    assert abs(results.mean() - float(x[0])) <= np.ptp(neighbours) / 2**16


@pytest.mark.parametrize("dtype", dtypes.HALVES)
@pytest.mark.parametrize("noise", [0, 0xFFFF])
def test_stochastic_rounding_keeps_what_is_representable(dtype, noise):
    x = as_dtype(every(dtype), "float32")
    results = evaluate(lambda x, n: cast(x, dtype, n), x, np.full(x.shape, noise, np.int32))
    assert_same_bits(results, as_dtype(flush(x), dtype))
