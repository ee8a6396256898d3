"""exp, log, pow and cos: close to mpmath, and the same everywhere."""

import mpmath
import numpy as np
import pytest

from samebits import ops
from samebits.graph.value import convert

from support import (
    BACKENDS,
    REFERENCE,
    any_bits,
    as_dtype,
    assert_same_bits,
    edges,
    evaluate,
    some,
    ulps,
)

DTYPES = ["float32", "float64"]


def worst(function, oracle, dtype, *arrays):
    """The largest error in ulps. NumPy's float64 is exact enough to judge float32."""
    arrays = [x if x.dtype == np.int32 else as_dtype(x, dtype) for x in arrays]
    if dtype == "float32":
        exact = oracle(np, *(x.astype(np.float64) for x in arrays))
        return ulps(evaluate(function, *arrays), exact, dtype).max()
    arrays = [x[:: len(x) // 1500] for x in arrays]
    with mpmath.workprec(150):
        exact = [
            oracle(mpmath, *map(mpmath.mpf, xs))
            for xs in zip(*(x.tolist() for x in arrays), strict=True)
        ]
        return ulps(evaluate(function, *arrays), np.array(exact), dtype).max()


def span(dtype):
    return 87 if dtype == "float32" else 708


@pytest.mark.parametrize("dtype", DTYPES)
def test_exp(rng, dtype):
    x = np.concatenate(
        [rng.uniform(-span(dtype), span(dtype) + 1.7, 10**6), rng.normal(size=10**6)]
    )
    assert worst(ops.exp, lambda m, x: m.exp(x), dtype, x) <= 1.2


@pytest.mark.parametrize("dtype", DTYPES)
def test_log(rng, dtype):
    x = np.exp(rng.uniform(-1, 1, 10**6) * span(dtype) * 10.0 ** rng.uniform(-8, 0, 10**6))
    assert worst(ops.log, lambda m, x: m.log(x), dtype, x) <= 0.51


@pytest.mark.parametrize("dtype", DTYPES)
def test_power(rng, dtype):
    base = as_dtype(np.exp(rng.normal(size=10**6) * 10.0 ** rng.uniform(-4, 1, 10**6)), dtype)
    base = base[base != 1]
    exponent = rng.uniform(-1, 1, base.size) * span(dtype) / np.log(base)
    assert worst(ops.power, lambda m, x, y: x**y, dtype, base, exponent) <= 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_cos(rng, dtype):
    near_zeros = (rng.integers(0, 300_000, 10**5) + 0.5) * np.pi
    x = np.concatenate([rng.uniform(-1, 1, 10**6) * 2 ** rng.uniform(-4, 20, 10**6), near_zeros])
    assert worst(ops.cos, lambda m, x: m.cos(x), dtype, x) <= 0.6


@pytest.mark.parametrize("dtype", DTYPES)
def test_bias_correction_is_accurate_at_any_step(rng, dtype):
    count = 10**6
    beta = np.where(rng.random(count) < 0.8, 1 - 2 ** rng.uniform(-24, 0, count), rng.random(count))
    beta = np.clip(beta, 1e-30, 1 - 2.0**-24)
    step = np.minimum(2 ** rng.uniform(0, 31.2, count), 2**31 - 1).astype(np.int32)

    def ours(beta, step):
        return ops.bias_correction(beta, convert(step, dtype))

    assert worst(ours, lambda m, beta, step: -m.expm1(step * m.log(beta)), dtype, beta, step) <= 1.5
    assert evaluate(ours, np.zeros(2, dtype), np.int32([1, 2**31 - 1])).tolist() == [1, 1]


@pytest.mark.parametrize("dtype", DTYPES)
def test_special_values_are_those_of_c(dtype):
    special = np.array(
        [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, np.inf, -np.inf, np.nan, 1e30], dtype
    )
    base, exponent = (x.ravel() for x in np.meshgrid(special, special))
    with np.errstate(all="ignore"):
        for ours, expected in [
            (evaluate(ops.exp, special), np.exp(special)),
            (evaluate(ops.log, special), np.log(special)),
            (evaluate(ops.cos, special), np.cos(special)),
            (evaluate(ops.power, base, exponent), np.power(base, exponent)),
        ]:
            np.testing.assert_allclose(ours, expected, rtol=3 * np.finfo(dtype).eps)
            known = ~np.isnan(expected)
            assert (np.signbit(ours) == np.signbit(expected))[known].all()


@pytest.mark.parametrize("dtype", some(DTYPES, ["float64"]))
@pytest.mark.parametrize("function", some([ops.exp, ops.log, ops.cos, ops.power], [ops.power]))
def test_same_bits_on_every_backend(rng, function, dtype):
    def sample():
        ordinary = as_dtype(rng.normal(size=3000) * 2 ** rng.uniform(-3, 9, 3000), dtype)
        return rng.permutation(np.concatenate([any_bits(rng, 3000, dtype), edges(dtype), ordinary]))

    arrays = [sample() for _ in range(2 if function is ops.power else 1)]
    expected = evaluate(function, *arrays, backend=REFERENCE)
    for backend in BACKENDS[1:]:
        assert_same_bits(evaluate(function, *arrays, backend=backend), expected, backend)
