"""The basic operations: one rounding each, and x86's rule for subnormals."""

import operator
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebits import ops
from samebits.graph.value import convert

from support import (
    BACKENDS,
    NATIVE,
    REFERENCE,
    any_bits,
    as_dtype,
    assert_same_bits,
    edges,
    evaluate,
    flushing,
)

OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv]


def operands(rng, dtype, op):
    """Random bits, every pair of edges, and pairs whose result lies at the smallest normal."""
    tiny, count = np.finfo(dtype).tiny, 20_000
    grid = [x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype))]
    b = as_dtype(rng.uniform(0.01, 0.99, count), dtype)
    if op in (operator.add, operator.sub):
        a, b = as_dtype(tiny * rng.uniform(-3, 3, (2, count)), dtype)
    else:
        a, b = (tiny / b, b) if op is operator.mul else (tiny * (1 / b), 1 / b)
        a = (a.view(f"i{a.itemsize}") + rng.integers(-1, 2, count, f"i{a.itemsize}")).view(dtype)
    return [
        np.concatenate([any_bits(rng, count, dtype), g, x])
        for g, x in zip(grid, (a, b), strict=True)
    ]


def flushed_by_hardware(op, *arrays):
    with flushing(), np.errstate(all="ignore"):
        return op(*arrays)


def exactly(op, a, b):
    """The rule in rational arithmetic, for normal operands and a result far from overflow."""
    result = op(Fraction(float(a)), Fraction(float(b)))
    exponent = int(np.frexp(float(result * 2**200))[1]) - 200 - 24
    rounded = round(result / Fraction(2) ** exponent) * Fraction(2) ** exponent
    return float(rounded) if abs(rounded) >= Fraction(2) ** -126 else 0.0 * float(result)


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", OPERATORS)
def test_operations_round_as_flushing_hardware_does(rng, op, dtype, backend):
    a, b = operands(rng, dtype, op)
    expected = flushed_by_hardware(op, a, b)
    assert_same_bits(evaluate(op, a, b, backend=backend), expected)
    with flushing():
        assert_same_bits(evaluate(op, a, b, backend=backend), expected)


@pytest.mark.parametrize("op", OPERATORS)
def test_results_at_the_smallest_normal_match_rational_arithmetic(rng, op):
    a, b = (x[-2000:] for x in operands(rng, "float32", op))
    normal = (abs(a) >= 2.0**-126) & (abs(b) >= 2.0**-126)
    a, b = a[normal], b[normal]
    expected = np.float32([exactly(op, x, y) for x, y in zip(a, b, strict=True)])
    assert (expected == 0).any()
    assert_same_bits(evaluate(op, a, b, backend=REFERENCE), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", OPERATORS)
def test_every_machine_follows_the_rule(rng, op, dtype, each_machine):
    a, b = operands(rng, dtype, op)
    assert_same_bits(evaluate(op, a, b), flushed_by_hardware(op, a, b))


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_square_root_is_correctly_rounded(rng, dtype, backend):
    x = np.concatenate([any_bits(rng, 50_000, dtype), edges(dtype)])
    assert_same_bits(evaluate(ops.sqrt, x, backend=backend), flushed_by_hardware(np.sqrt, x))


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_float64_narrows_by_the_same_rule(rng, backend):
    near = 2.0**-126 * (1 + rng.uniform(-3, 3, 5000) * 2.0**-24)
    x = np.concatenate([near, -near, edges("float64"), rng.normal(size=999)])
    expected = flushed_by_hardware(lambda x: x.astype(np.float32), x)
    assert_same_bits(evaluate(lambda x: convert(x, "float32"), x, backend=backend), expected)


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize(
    "identity",
    [lambda x: x, lambda x: x * 1, lambda x: x / 1, lambda x: x - 0, lambda x: -(-x * 1)],
)
def test_no_identity_lets_a_subnormal_through(identity, backend):
    x = np.float32([1e-40, -1e-40, 1.5, -0.0])
    assert_same_bits(evaluate(identity, x, backend=backend), np.float32([0.0, -0.0, 1.5, -0.0]))


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b, c: a * b + c,
        lambda a, b, c: a / b / c,
        lambda a, b, c: a / (b / c),
        lambda a, b, c: a * 0.1 * 0.7 + (b + 0.1 + 0.7),
        lambda a, b, c: a / 3 + 3 / b,
        lambda a, b, c: (a + 12582912.0) - 12582912.0,
    ],
)
def test_nothing_is_fused_or_reassociated(rng, formula, backend):
    arrays = rng.normal(size=(3, 5000)).astype(np.float32)
    assert_same_bits(evaluate(formula, *arrays, backend=backend), formula(*arrays))


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_division_by_a_scalar_is_a_division(rng, backend):
    x, divisor = rng.normal(size=5000).astype(np.float32), np.array(0.7, np.float32)
    assert_same_bits(evaluate(operator.truediv, x, divisor, backend=backend), x / divisor)


@given(st.floats(width=32), st.floats(width=32))
def test_maximum_and_minimum_keep_nan(a, b):
    a, b = np.float32([a]), np.float32([b])
    for ours, theirs in ((ops.maximum, np.maximum), (ops.minimum, np.minimum)):
        expected = flushed_by_hardware(lambda a, b: theirs(a * 1, b * 1), a, b)  # noqa: B023
        np.testing.assert_array_equal(evaluate(ours, a, b, backend=NATIVE), expected)
