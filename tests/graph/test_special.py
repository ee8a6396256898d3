"""sin, tanh, erf, the activations and their like, and the slopes of every composite in `ops`."""

import functools
import hashlib
from fractions import Fraction

import jax
import mpmath as mp
import numpy as np
import pytest

from samebits import ops
from samebits.arrays import dtypes
from samebits.graph.activations import gelu, gelu_tanh, silu
from samebits.graph.kernel import Tracer
from samebits.graph.node import ordered
from samebits.graph.value import Value, const, where

from support import (
    BACKENDS,
    LIBRARIES,
    NATIVE,
    REFERENCE,
    Backend,
    any_bits,
    as_dtype,
    assert_same_bits,
    edges,
    errors,
    evaluate,
    some,
)

each_dtype = pytest.mark.parametrize("dtype", dtypes.WIDE)
INF, NAN = np.inf, np.nan


def logistic(x):
    return 1 / (1 + mp.exp(-x))


def bell(x):
    return logistic(x) * logistic(-x)


def cubic(x, factor=1):
    return mp.sqrt(8 / mp.pi) * (x + factor * mp.mpf("0.044715") * x**3)


def normal(x):
    return mp.ncdf(min(max(x, -100), 100))


# The function, its slope, their bounds in ulps, and where the tail ends in float32 and float64.
CASES = {
    ops.sin: (mp.sin, mp.cos, (0.6, 0.6), (1e7, 1e7)),
    ops.cos: (mp.cos, lambda x: -mp.sin(x), (0.6, 0.6), (1e7, 1e7)),
    ops.expm1: (mp.expm1, mp.exp, (1.5, 1.2), (90, 711)),
    ops.log1p: (mp.log1p, lambda x: 1 / (1 + x), (1, 1.5), (1, 1)),
    ops.tanh: (mp.tanh, lambda x: 4 * bell(2 * x), (1.6, 4), (46, 356)),
    ops.sigmoid: (logistic, bell, (2, 4), (90, 711)),
    ops.erf: (mp.erf, lambda x: 2 / mp.sqrt(mp.pi) * mp.exp(-x * x), (1.4, 4), (10, 27)),
    silu: (lambda x: x * logistic(x), lambda x: logistic(x) + x * bell(x), (4, 6), (94, 717)),
    gelu: (lambda x: x * normal(x), lambda x: normal(x) + x * mp.npdf(x), (7, 7), (14, 38)),
    gelu_tanh: (
        lambda x: x * logistic(cubic(x)),
        lambda x: logistic(cubic(x)) + bell(cubic(x)) * cubic(x, 3),
        (4, 6),
        (11, 22),
    ),
}
ACTIVATIONS = [silu, gelu, gelu_tanh]
each_function = pytest.mark.parametrize("function", CASES)


def derivative(y, x):
    """dy/dx by the chain rule, which knows only the operations that a slope may use."""
    found = {x.node: const(1, x.dtype)}
    for node in ordered([y.node]):
        if node.dtype == "bool" or not any(arg in found for arg in node.args):
            continue
        result, args = Value(node), [Value(arg) for arg in node.args]
        if node.op == "where":
            found[node] = where(args[0], *(found.get(a, const(0, x.dtype)) for a in node.args[1:]))
            continue
        if node.op == "call":
            slopes = node.attr.slopes(result, *args)
        elif node.op == "div":
            slopes = [1 / args[1], -result / args[1]]
        else:
            slopes = {"add": [1, 1], "sub": [1, -1], "neg": [-1], "mul": args[::-1]}[node.op]
        terms = [found[a] * s for a, s in zip(node.args, slopes, strict=True) if a in found]
        found[node] = sum(terms[1:], terms[0])
    return found.get(y.node, const(0, x.dtype))


@functools.cache
def derived(function, *by):
    """The derivative of a function by the operands at these positions, one after the other."""
    return lambda *xs: functools.reduce(lambda y, i: derivative(y, xs[i]), by, function(*xs))


def sample(rng, function, dtype, count):
    info, end = np.finfo(dtype), CASES[function][3][dtype == "float64"]
    sizes = [
        rng.uniform(0, 3, count),
        rng.uniform(0, end, count),
        rng.uniform(0.9 * end, end, count // 2),
        2 ** rng.uniform(info.minexp, info.maxexp - 0.01, count // 2),
        float(info.tiny) * np.array([1, 1.5, 2, 2.5, 5, 9]),
        [10, 20, 50, 90, 100, 1e4, 3e38, info.max],
    ]
    x = as_dtype(np.concatenate([*sizes, -np.concatenate(sizes)]), dtype)
    if function is ops.log1p:
        return x[x > -1]
    return x if function in (ops.sin, ops.cos) else x[abs(x) < 3.1e38]  # mpmath's exp is slow.


@each_dtype
@each_function
def test_values_and_slopes_are_accurate(rng, function, dtype, full):
    value, slope, (value_bound, slope_bound), _ = CASES[function]
    x = sample(rng, function, dtype, 5000 if full else 50)
    assert errors(function, value, x)[0].max() <= value_bound
    relative, absolute = errors(derived(function, 0), slope, x)
    crossing = (x > -2) & (x < 0) & (function in ACTIVATIONS)
    assert relative[~crossing].max() <= slope_bound
    assert (absolute[crossing] <= 2 * np.finfo(dtype).eps).all()


@each_dtype
@pytest.mark.parametrize(
    ("function", "values", "slopes"),
    [
        (ops.sin, [0.0, -0.0, NAN, NAN], [1, NAN, NAN]),
        (ops.cos, [1, 1, NAN, NAN], [0, NAN, NAN]),
        (ops.expm1, [0.0, -0.0, INF, -1], [1, INF, 0]),
        (ops.log1p, [0.0, -0.0, INF, NAN], [1, 0, 0]),
        (ops.tanh, [0.0, -0.0, 1, -1], [1, 0, 0]),
        (ops.sigmoid, [0.5, 0.5, 1, 0.0], [0.25, 0, 0]),
        (ops.erf, [0.0, -0.0, 1, -1], [2 / np.sqrt(np.pi), 0, 0]),
        *((function, [0.0, -0.0, INF, -0.0], [0.5, 1, 0]) for function in ACTIVATIONS),
    ],
)
def test_zeros_infinities_and_nan(function, values, slopes, dtype):
    tiny = np.finfo(dtype).smallest_subnormal
    x = np.array([tiny, -tiny, 0.0, -0.0, INF, -INF, NAN], dtype)
    expected = np.array([*values[:2], *values, NAN], dtype)
    assert_same_bits(evaluate(function, x, backend=REFERENCE), expected)
    actual = evaluate(derived(function, 0), x[3:], backend=REFERENCE)
    np.testing.assert_array_equal(actual, np.array([*slopes, NAN], dtype))


@each_dtype
def test_log1p_at_the_end_of_its_domain(dtype):
    info = np.finfo(dtype)
    x = np.array([-1, -1 - info.eps, -info.max, -1 + info.epsneg, info.max], dtype)
    expected = [-INF, NAN, NAN, np.log(info.epsneg), np.log(info.max)]
    np.testing.assert_allclose(evaluate(ops.log1p, x, backend=REFERENCE), expected, rtol=info.eps)


def nearest_to_quarter_turns(dtype, stride):
    """For each exponent, a float very close to a multiple of pi/2, from a continued fraction."""
    layout = dtypes.FORMATS[dtype]
    digits = layout.fraction_bits + 1
    with mp.workprec(1400):
        turns = Fraction(int(mp.ldexp(2 / mp.pi, 1300)), 2**1300)
    for exponent in range(layout.bias + 1 - digits, -digits, -stride):
        best = (turns * Fraction(2) ** exponent % 1).limit_denominator(2**digits - 1)
        yield best.denominator * 2.0**exponent


@each_dtype
def test_sin_and_cos_beside_their_zeros(dtype, full):
    x = list(nearest_to_quarter_turns(dtype, 1 if full or dtype == "float32" else 11))
    x = np.array(x + [6381956970095103 * 2.0**797] * (dtype == "float64"), dtype)  # The nearest.
    assert errors(ops.sin, mp.sin, x)[0].max() <= 0.6
    assert errors(ops.cos, mp.cos, x)[0].max() <= 0.6


@pytest.mark.parametrize(
    ("dtype", "digest"), [("float32", "b4acc65ecae596fb"), ("float64", "8976ab6395fb6ba4")]
)
def test_cos_keeps_its_released_bits_up_to_a_million(dtype, digest):
    x = np.arange(-4096, 4097) / 4096
    y = evaluate(ops.cos, as_dtype(x * x * x * 2**20, dtype), backend=REFERENCE)
    assert hashlib.sha256(y.astype("<f8").tobytes()).hexdigest()[:16] == digest


@each_function
def test_higher_derivatives(function):
    x = np.array([0, 1e-9, -0.4, 0.7, 1.9, 5] + [-3, -8] * (function is not ops.log1p))
    for order in (2, 3):
        with mp.workprec(120):
            expected = [float(mp.diff(CASES[function][0], point, order)) for point in x]
        actual = evaluate(derived(function, *[0] * order), x, backend=REFERENCE)
        np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-30)


@each_dtype
@pytest.mark.parametrize("function", [ops.tanh, ops.sigmoid, ops.erf, *ACTIVATIONS])
def test_second_derivatives_vanish_far_out(function, dtype):
    x = np.array([1e4, -1e4, 3e38, -3e38, INF, -INF], dtype)
    assert not evaluate(derived(function, 0, 0), x, backend=REFERENCE).any()


@each_dtype
def test_slopes_of_powers_are_accurate(rng, dtype):
    base = as_dtype(np.exp(rng.uniform(-85, 85, 200)), dtype)
    exponent = as_dtype(rng.uniform(-1, 1, 200), dtype)
    base[:3], exponent[:3] = (
        [1e-20, 1e20, 1.2e-38],
        [2.5, 2.5, -0.02],
    )  # Only the slope is in range.
    by_base, by_exponent = (derived(ops.power, i) for i in (0, 1))
    assert errors(by_base, lambda x, y: y * x ** (y - 1), base, exponent)[0].max() <= 4
    assert errors(by_exponent, lambda x, y: x**y * mp.log(x), base, exponent)[0, 3:].max() <= 4


def test_slopes_of_powers_follow_torch_at_zero_and_below():
    torch = LIBRARIES["torch"]
    arrays = [x.ravel() for x in np.meshgrid([0.0, -2, 1, 3], [0.0, 1, 2, 3, 0.5, -1, -2])]
    tensors = [torch.from_numpy(x).requires_grad_() for x in arrays]
    (tensors[0] ** tensors[1]).sum().backward()
    for i, tensor in enumerate(tensors):
        actual = evaluate(derived(ops.power, i), *arrays, backend=REFERENCE)
        np.testing.assert_allclose(actual, tensor.grad.numpy(), rtol=1e-15)


@pytest.mark.parametrize("by", [(0,), (1,), (0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize(
    ("function", "oracle"),
    [(ops.power, pow), (ops.bias_correction, lambda beta, step: 1 - beta**step)],
)
def test_derivatives_by_two_operands(function, oracle, by):
    arrays = np.array([0.9, 0.5, 0.999, 0.3]), np.array([1.0, 2.5, 100, 0])
    with mp.workprec(120):
        points = zip(*arrays, strict=True)
        expected = [float(mp.diff(oracle, point, (by.count(0), by.count(1)))) for point in points]
    actual = evaluate(derived(function, *by), *arrays, backend=REFERENCE)
    np.testing.assert_allclose(actual, expected, rtol=1e-13, atol=1e-30)


@each_function
def test_models_agree_with_definitions(function):
    x, symbol = np.float32([-0.9, -0.3, 0, 0.5, 2, 6]), Tracer().read("x", "float32")
    value = function(symbol)
    for node in ordered([derivative(derivative(value, symbol), symbol).node, value.node]):
        if node.op == "call":
            expected = evaluate(node.attr.definition, x, backend=REFERENCE)
            actual = node.attr.model(LIBRARIES["torch"], LIBRARIES["torch"].from_numpy(x))
            np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-4, atol=1e-7)


def test_jax_differentiates_the_model_of_erf():
    model = ops.erf(Tracer().read("x", "float32")).node.attr.model
    assert jax.grad(functools.partial(model, LIBRARIES["jax"]))(0.0) == pytest.approx(1.128379)


def assert_same_everywhere(rng, function, dtype, backends):
    small = np.finfo(dtype).tiny * 2 ** rng.uniform(0, 70, 500)
    x = np.concatenate([sample(rng, function, dtype, 1000), small, -small]).astype(dtype)
    x = np.concatenate([x, any_bits(rng, 2000, dtype), edges(dtype)])
    for formula in (function, derived(function, 0)):
        expected = evaluate(formula, x, backend=REFERENCE)
        for backend in backends:
            assert_same_bits(evaluate(formula, x, backend=backend), expected, backend)


@pytest.mark.parametrize("dtype", some(dtypes.WIDE, ["float32"]))
@each_function
def test_same_bits_compiled(rng, function, dtype):
    assert_same_everywhere(rng, function, dtype, [NATIVE, Backend("torch", False)])


def test_same_bits_under_xla(rng):
    assert_same_everywhere(rng, gelu, "float32", [Backend("xla", True)])


@pytest.mark.full
@each_dtype
@each_function
def test_same_bits_on_every_backend(rng, function, dtype):
    assert_same_everywhere(rng, function, dtype, BACKENDS[1:])


@pytest.mark.full
@each_dtype
@each_function
def test_same_bits_on_every_machine(rng, function, dtype, each_machine):
    assert_same_everywhere(rng, function, dtype, [NATIVE])
