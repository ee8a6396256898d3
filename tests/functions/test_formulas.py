"""`sb.function` and `sb.vjp` on formulas of a user's own."""

import functools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import samebits as sb
from samebits import ops
from samebits.autodiff.call import Call
from samebits.targets.llvm import stacks

from support import (
    BUT_JAX_EAGER,
    HOSTS,
    Backend,
    as_dtype,
    assert_same_bits,
    threads,
    with_gradients,
)

ROW = {"dim": -1, "keepdim": True}
# Each in our operations and in torch's. All are smooth and tame wherever random numbers fall.
OPERATIONS = [
    (lambda a, b: a + b,) * 2,
    (lambda a, b: a - b,) * 2,
    (lambda a, b: a * b,) * 2,
    (lambda a, b: -a / (2 + abs(b)),) * 2,
    (lambda a, b: ops.sqrt(1 + a * a), lambda a, b: (1 + a * a).sqrt()),
    (lambda a, b: ops.exp(-a * a), lambda a, b: (-a * a).exp()),
    (
        lambda a, b: ops.where(a > 0.1, ops.log(a), b),
        lambda a, b: torch.where(a > 0.1, a.clamp(0.1).log(), b),
    ),
    (lambda a, b: ops.maximum(a, b + 0.1), lambda a, b: torch.maximum(a, b + 0.1)),
    (lambda a, b: ops.clip(a, -1.1, 0.6), lambda a, b: a.clamp(-1.1, 0.6)),
    (lambda a, b: ops.sign(a) * ops.stop_gradient(b), lambda a, b: a.sign() * b.detach()),
    (lambda a, b: ops.sum(a), lambda a, b: a.sum(**ROW).expand_as(a)),
    (lambda a, b: ops.mean(a * b), lambda a, b: (a * b).mean(**ROW).expand_as(a)),
    (lambda a, b: ops.max(a), lambda a, b: a.amax(**ROW).expand_as(a)),
    (lambda a, b: ops.min(a), lambda a, b: a.amin(**ROW).expand_as(a)),
]
picks = st.integers(0, 99)
recipes = st.lists(
    st.tuples(st.integers(0, len(OPERATIONS) - 1), picks, picks), min_size=2, max_size=7
)
shapes = mutually_broadcastable_shapes(num_shapes=3, max_dims=3, max_side=35)


def follow(recipe, which, *values):
    values = list(values)
    for operation, *operands in recipe:
        a, b = (values[-1 - i % len(values)] for i in operands)
        values.append(OPERATIONS[operation][which](a, b))
    return values[-1] * values[0] + values[1] * values[2]


@given(recipes, shapes.map(lambda x: x.input_shapes).filter(any), picks)
@example([(11, 0, 1), (3, 1, 0)], [(3, 70, 40), (40,), ()], 0)
@example([(10, 1, 1), (6, 0, 2)], [(2, 3, 4, 5), (3, 1, 1), (2, 1, 4, 5)], 1)
@example([(12, 2, 1), (2, 0, 1)], [(5, 1, 33), (4, 1), (1, 1, 1)], 2)
def test_random_formulas_against_float64(recipe, shapes, seed):
    rng = np.random.default_rng(seed)
    arrays = [rng.normal(size=shape) for shape in shapes]
    leaves = [torch.tensor(x, requires_grad=True) for x in arrays]
    y = follow(recipe, 1, *torch.broadcast_tensors(*leaves))
    grad = rng.normal(size=y.shape)
    wanted = y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(grad))
    f = sb.function(lambda a, b, c: follow(recipe, 0, a, b, c))
    actual = with_gradients(f, arrays, grad)
    for ours, theirs in zip(actual, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9, strict=True)
    assert_same_bits(with_gradients(f, arrays, grad, HOSTS[0]), actual)


@sb.function
def modulated(x, scale, shift, gain, keep, *, eps=1e-3):
    y = x / ops.sqrt(ops.mean(x * x) + eps) * scale + shift
    return ops.where(keep, y * gain, 0), ops.sum(y)


def problem(rng, dtype="bfloat16"):
    shapes = [(3, 37, 40), (3, 1, 40), (37, 1), (), (3, 37, 40), (3, 37)]
    *arrays, grad, each = (as_dtype(rng.normal(size=shape), dtype) for shape in shapes)
    return [*arrays, rng.random((37, 40)) < 0.8], (grad, each)


@pytest.mark.parametrize("backend", BUT_JAX_EAGER, ids=str)
def test_same_bits_on_every_backend(rng, backend):
    arrays, grads = problem(rng, "bfloat16" if backend.has("bfloat16") else "float32")
    actual = with_gradients(modulated, arrays, grads, backend)
    assert_same_bits(actual, with_gradients(modulated, arrays, grads, HOSTS[0]))


def test_same_bits_on_every_cpu(rng, each_machine):
    arrays, grads = problem(rng)
    assert_same_bits(*(with_gradients(modulated, arrays, grads, backend) for backend in HOSTS[:2]))


def test_a_sum_that_cancels_to_a_subnormal_is_flushed_on_every_cpu(each_machine):
    tiny = np.float32([1.5, -1.25, 0, 0, 1, 0]) * np.float32(2.0**-126)
    assert sb.sum(tiny) == sb.sum(np.stack([tiny] * 2, 1), 0)[0] == tiny[4]


@pytest.mark.parametrize("shape", [(3, 171, 33), (1100, 700), (8200, 64)], ids=str)
def test_weights_gradients_that_are_summed_in_stacks(rng, shape, monkeypatch):
    x, grad = as_dtype(rng.normal(size=(2, *shape)), "bfloat16")
    arrays = [x, *np.float32(rng.normal(size=(2, shape[-1])))]
    calls, fuse = [], stacks._fuse
    monkeypatch.setattr(stacks, "_fuse", lambda *x: calls.append(1) or fuse(*x))
    with threads(3, monkeypatch):
        actual = with_gradients(sb.layer_norm, arrays, grad)
    assert calls
    assert_same_bits(actual, with_gradients(sb.layer_norm, arrays, grad, HOSTS[0]))


@sb.function
def product(x, weight):
    return x * weight


@pytest.mark.parametrize("shape", [(45,), (7, 1, 45), (600, 1), (7, 1, 1), ()], ids=str)
def test_a_broadcast_arrays_gradient_is_the_documented_sum(rng, shape, monkeypatch):
    x, grad = rng.normal(size=(2, 7, 600, 45)).astype(np.float32)
    terms = x * grad if shape[-1:] == (45,) else sb.sum(x * grad, -1)
    padded = (1,) * (3 - len(shape)) + shape
    wanted = sb.sum(terms, [i for i in (0, 1) if padded[i] == 1]).reshape(shape)
    for count in (1, 3):
        with threads(count, monkeypatch):
            assert_same_bits(
                with_gradients(product, [x, np.ones(shape, np.float32)], grad)[2], wanted
            )


def test_a_weights_gradient_needs_no_array_of_its_terms(monkeypatch):
    x, weight = np.ones((4, 511, 256), np.float32), np.ones(256, np.float32)
    pullback, programs = sb.vjp(sb.layer_norm, x, weight, weight)[1], []
    build = Call.build
    monkeypatch.setattr(Call, "build", lambda *args: programs.append(build(*args)) or programs[0])
    pullback(x)
    (program,) = programs
    assert x.size < sum(spec.size for spec in program.specs[program.arity :]) < 1.05 * x.size


def test_gradients_are_added_in_the_documented_order():
    f = sb.function(lambda x: (x * 1.0 + x * 2.0**24) + x * -(2.0**24))
    one = np.ones(1, np.float32)
    assert sb.vjp(f, one)[1](one)[0] == 1  # From the last use to the first: the large ones cancel.
    g = sb.function(lambda x: (x * 2.0**24 + x * -(2.0**24)) + x * 0.5)
    assert sb.vjp(g, one)[1](one)[0] == 0


def test_a_branch_that_is_not_taken_gives_no_nan():
    f = sb.function(lambda x: ops.where(x > 0, ops.sqrt(x) * ops.log(x), x))
    assert sb.vjp(f, np.float32([-1, 0, 1]))[1](np.ones(3, np.float32))[0].tolist() == [1, 1, 1]


def test_a_branch_that_no_element_takes_gives_a_row_no_nan():
    f = sb.function(lambda x, s: ops.where(x > 0, x * ops.sqrt(s) / ops.sqrt(ops.sum(x * x)), x))
    zeros = [np.zeros(2, np.float32), np.zeros((), np.float32)]
    assert [x.tolist() for x in with_gradients(f, zeros, zeros[0] + 1)] == [[0, 0], [1, 1], 0]


@pytest.mark.parametrize("backend", [HOSTS[1], HOSTS[3], Backend("jax", True)], ids=str)
def test_an_unused_result_has_no_part_in_the_gradient(backend):
    two, zeros = sb.function(lambda x: (ops.sqrt(x), x * 2)), np.zeros(2, np.float32)
    assert with_gradients(lambda x, compiled: two(x)[1], [zeros], zeros + 1, backend)[1][0] == 2


def test_a_masked_row_gets_no_gradient_whatever_it_holds():
    f = sb.function(lambda x, w, keep: ops.where(keep, sb.rms_norm(x, w), 0))
    x = np.float32([[np.nan, 0], [3, 4]])
    _, dx, dw = with_gradients(f, [x, x[1], np.array([[False], [True]])], np.ones_like(x))
    assert (dx[0].tolist(), np.isfinite([dx[1], dw]).all()) == ([0, 0], True)


def test_the_usual_softplus_has_its_slope_at_zero():
    f = sb.function(lambda x: ops.maximum(+x, 0) + ops.log1p(ops.exp(-abs(x))))
    assert sb.vjp(f, np.float32(0))[1](1) == (0.5,)


def test_numpy_arrays_may_join_those_of_jax():
    weight = Backend("jax", True).put(X[0] * 2)
    for arrays in ([X, weight], [weight, X]):
        assert_same_bits(sb.rms_norm(*arrays), sb.rms_norm(*map(np.asarray, arrays)))


def test_a_mask_counts_in_the_compute_dtype():
    f = sb.function(lambda x, keep: ops.sum(ops.where(keep, x, 0)) / ops.sum(ops.where(keep, 1, 0)))
    assert f(np.float64([1, 2, 9]), np.array([True, True, False])) == 1.5


def test_static_numbers_that_python_calls_equal_are_not():
    f = sb.function(static=["c"])(lambda x, *, c: x * c + (-0.0 if type(c) is float else 5))
    one, values = torch.ones(1), [0.0, -0.0, 0, 1.0, True, -np.inf]
    compiled = torch.compile(
        lambda x: [f(x, c=c) for c in values], backend="aot_eager", fullgraph=True
    )
    for results in ([f(one, c=c) for c in values], compiled(one)):
        assert_same_bits(torch.cat(results), np.float32([0.0, -0.0, 5, 1, 6, -np.inf]))


def test_vjp_compares_but_does_not_nest():
    x = np.float32([0, 1, 2])
    assert sb.vjp(lambda x: sb.softmax(x, mask=x != 0), x)[0][0] == 0
    for inner in (
        lambda a: sb.vjp(product, a, x),
        lambda a: sb.vjp(lambda b: product(a, b), x),
        lambda a: sb.vjp(lambda b: sb.silu(a), x),
    ):
        with pytest.raises(TypeError, match="cannot nest"):
            sb.vjp(lambda a, inner=inner: product(a, inner(a)[0]), x)


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.reshape(3, -1),
        lambda x: x.reshape((4, 6)).T,
        lambda x: x.swapaxes(0, -1).reshape(-1),
        lambda x: x.mT,
    ],
)
def test_vjp_follows_elements_that_move(move):
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    for backend in (HOSTS[1], HOSTS[3], Backend("jax", True)):
        y, pullback = sb.vjp(move, backend.put(x))
        assert_same_bits((y, *pullback(y)), (move(x), x))


def test_the_largest_value_of_a_row():
    x, f = np.float32([[1, 3, 3], [1, np.nan, 2]]), sb.function(lambda x: ops.max(x))
    y, gradient = with_gradients(f, [x], np.float32([4, 0]))
    assert_same_bits((y, gradient[0]), (np.float32([3, np.nan]), np.float32([0, 2, 2])))


def test_a_gradient_of_ones_own():
    def straight_through(grad, y, x, scale, *, dtype_name):
        return grad * scale, grad * y

    @sb.function(gradient=straight_through)
    def rounded(x, scale, *, dtype_name="float16"):
        return ops.round_to(x, dtype_name) * scale

    arrays = [np.float32([1 + 2**-9, 3]), np.array(2, np.float32)]
    for backend in (HOSTS[1], HOSTS[3], Backend("jax", True)):
        actual = with_gradients(
            rounded, arrays, np.float32([1, 10]), backend, dtype_name="bfloat16"
        )
        assert [x.tolist() for x in actual] == [[2, 6], [2, 20], 62]


def test_numbers_flags_and_optional_arrays():
    traced = []

    @sb.function(static=["power"])
    def f(x, bias=None, *, scale=1.0, negate=False, floor=None, power=1):
        traced.append(1)
        y = functools.reduce(lambda a, b: a * b, [x] * power) * scale
        y = y if floor is None else ops.maximum(y, floor)
        return (-y if negate else y) + (0 if bias is None else bias)

    x = np.float16([1, 2])
    assert [f(x, scale=scale)[1] for scale in (2, 0.5, np.float32(3))] == [4, 1, 6]
    assert len(traced) == 1
    assert f(x, bias=x, negate=True, floor=5, power=3).tolist() == [-4, -6]
    assert f(x, dtype="float64").dtype == np.float64
    assert pickle.loads(pickle.dumps(product)) is product
    assert pickle.loads(pickle.dumps(sb.function(ops.sqrt)))(2 * x)[1] == 2


def test_vjp_follows_a_chain_of_our_functions_and_nothing_else(rng):
    x, labels = rng.normal(size=(3, 5)).astype(np.float32), np.array([0, 4, 2])

    def loss(x, unused, labels):
        return sb.cross_entropy(product(x, sb.mean(x, 0, keepdims=True)), labels)

    y, pullback = sb.vjp(loss, x, x, labels)
    leaf = torch.tensor(x, requires_grad=True)
    theirs = loss(leaf, None, labels)
    first, second, third = pullback(1)
    assert_same_bits((y, first, second), (theirs, *torch.autograd.grad(theirs, leaf), 0 * abs(x)))
    assert third is None
    for other in (lambda x: sb.sum(x * 2), np.sum, lambda x: sb.sum(x[0]), lambda _: sb.sum(x)):
        with pytest.raises(TypeError, match=r"functions of samebits|ufunc"):
            sb.vjp(other, x)


X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: sb.rms_norm(X, X.T),
            ValueError,
            r"weight has shape \(3, 2\), which does not broad",
        ),
        (lambda: sb.layer_norm(X, bias=X[:, 0]), ValueError, r"bias has shape \(2,\)"),
        (lambda: sb.rms_norm(X.astype(int)), TypeError, "x has dtype int64"),
        (lambda: sb.rms_norm(X, X.astype(np.int8)), TypeError, "weight has dtype int8"),
        (lambda: sb.rms_norm(X, X > 0), TypeError, "weight has dtype bool"),
        (lambda: sb.rms_norm(X, X + 0j), TypeError, "weight has dtype complex64"),
        (lambda: sb.rms_norm(X, torch.ones(3)), TypeError, "weight is an array of torch"),
        (lambda: sb.rms_norm(X, 2.0), TypeError, "weight is a float"),
        (lambda: sb.rms_norm(None), TypeError, "x is a NoneType"),
        (lambda: sb.rms_norm(X[0, 0]), ValueError, "x has shape \\(\\), and so no axis"),
        (lambda: sb.rms_norm(X, eps=-1e-5), ValueError, "eps must be in"),
        (lambda: sb.rms_norm(X, eps=None), TypeError, "eps must be a number"),
        (lambda: sb.rms_norm(X, epsilon=1), TypeError, "unexpected keyword argument 'epsilon'"),
        (lambda: sb.rms_norm(X, X, 1e-5), TypeError, "too many positional"),
        (lambda: sb.rms_norm(X, compiled="no"), TypeError, "compiled must be True or False"),
        (lambda: product(X), TypeError, "missing a required argument: 'weight'"),
        (lambda: sb.softmax(X, temperature=None), TypeError, "temperature must be a number"),
        (lambda: sb.function(lambda x: sb.sum(x))(X), TypeError, "samebits.ops.sum"),
        (
            lambda: sb.vjp(
                sb.function(gradient=lambda g, y, x, s: (g, g))(lambda x, s: ops.sum(x + s)),
                X,
                X[0, 0],
            ),
            TypeError,
            "each element's term",
        ),
        (lambda: sb.function(lambda x: x.mean())(X), AttributeError, "samebits.ops"),
        (lambda: sb.function(lambda x: x * X)(X), TypeError, "one of the formula's arguments"),
        (lambda: sb.function(lambda x: x * (x > 0))(X), TypeError, r"where\(it, 1, 0\)"),
        (lambda: sb.function(lambda x: ops.sum(x, -1))(X), TypeError, "reduces its last axis"),
        (lambda: sb.function(lambda x: sb.softmax(x))(X), TypeError, "cannot call softmax"),
        (lambda: sb.sum(X, 2), ValueError, "no axis 2"),
        (lambda: sb.sum(X, (0, -2)), ValueError, "axis names one axis twice"),
        (lambda: sb.mean(X, 0.0), TypeError, "axis must be an integer"),
        (lambda: sb.mean(X.astype(int), dtype="float32"), TypeError, "x has dtype int64"),
        (lambda: sb.vjp(sb.softmax, X)[1](X[0]), ValueError, r"grad has shape \(3,\)"),
        (lambda: sb.vjp(sb.softmax, X)[1](np.ones((2, 3))), TypeError, "grad must be a float32"),
        (lambda: sb.function(lambda x, eps=1.0: x), TypeError, "Put it after a `\\*`"),
        (lambda: sb.function(lambda x, *, dtype: x), TypeError, "Rename it"),
        (lambda: sb.function(lambda x: x > 0)(X), TypeError, "returned a bool value"),
        (
            lambda: sb.rule(lambda w, g, m, s, lr=1.0: (ops.sum(g), {}))().init(X),
            TypeError,
            r"In a rule, write x\.sum\(\)",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_tracing_error_points_at_the_line():
    @sb.function
    def relu(x):
        y = x * 2
        return y if y > 0 else 0

    with pytest.raises(TypeError, match=r"ops.where(?s:.*)test_formulas.py.*\n +return y if y > 0"):
        relu(X)
