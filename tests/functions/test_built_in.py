"""Each built-in function that is a plain formula is found here by itself."""

import itertools

import mpmath
import numpy as np
import pytest
import torch
from torch.nn import functional

import samebits as sb
from samebits.cli.cases import formulas

from support import (
    HOSTS,
    REFERENCE,
    Backend,
    as_dtype,
    assert_same_bits,
    threads,
    ulps,
    with_gradients,
)

CALLS = [(name, flags) for name, formula in formulas().items() for flags in formula.flags]


def arguments(rng, name, shape, dtype):
    shapes = [shape, *[shape[-1:]] * (formulas()[name].arrays - 1)]
    arrays = [as_dtype(3 * rng.normal(size=each), dtype) for each in shapes]
    return arrays, as_dtype(rng.normal(size=getattr(sb, name)(*arrays).shape), dtype)


@pytest.mark.parametrize(("name", "flags"), CALLS, ids=str)
def test_each_autodiff_and_thread_count_gives_the_same_bits(rng, name, flags, monkeypatch):
    """`samebits check` has the other targets."""
    arrays, grad = arguments(rng, name, (2, 290, 270), "bfloat16")
    expected = with_gradients(getattr(sb, name), arrays, grad, REFERENCE, **flags)
    for backend, count in [(HOSTS[1], 3), (HOSTS[3], 1), (Backend("jax", True), 2)]:
        with threads(count, monkeypatch):
            actual = with_gradients(getattr(sb, name), arrays, grad, backend, **flags)
        assert_same_bits(actual, expected, str(backend))
    if expected[0].ndim:  # A row does not depend on its batch.
        alone = with_gradients(
            getattr(sb, name), [arrays[0][1, 7:9], *arrays[1:]], grad[1, 7:9], **flags
        )
        assert_same_bits(alone[:2], tuple(x[1, 7:9] for x in expected[:2]))


@pytest.mark.parametrize(("name", "flags"), CALLS, ids=str)
def test_gradients_against_finite_differences(rng, name, flags):
    arrays = [
        torch.tensor(x, requires_grad=True) for x in arguments(rng, name, (3, 5), "float64")[0]
    ]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda *x: getattr(sb, name)(*x, **flags), arrays, fast_mode=True)


def cubic(x):
    return mpmath.sqrt(8 / mpmath.pi) * (x + mpmath.mpf("0.044715") * x**3)


def sigmoid(x):
    return 1 / (1 + mpmath.exp(-x))


def normal(x):
    return mpmath.ncdf(max(min(x, 10**6), -(10**6)))


EXACT = [
    ("sigmoid", {}, lambda x: (sigmoid(x), sigmoid(x) * sigmoid(-x))),
    ("tanh", {}, lambda x: (mpmath.tanh(x), mpmath.sech(x) ** 2)),
    ("silu", {}, lambda x: (x * sigmoid(x), sigmoid(x) * (1 + x * sigmoid(-x)))),
    ("gelu", {}, lambda x: (x * normal(x), normal(x) + x * mpmath.npdf(x))),
    (
        "gelu",
        {"approximate": True},
        lambda x: (
            x * sigmoid(cubic(x)),
            sigmoid(cubic(x)) * (1 + x * mpmath.diff(cubic, x) * sigmoid(-cubic(x))),
        ),
    ),
]


@pytest.mark.parametrize(
    ("name", "flags", "exact"), EXACT, ids=lambda x: "" if callable(x) else str(x)
)
def test_activations_and_their_gradients_in_the_tails(name, flags, exact):
    x = np.float32([[3, 9, 20, 80, 100, 1e4, 3e38]]) * np.float32([[1], [-1]])
    actual = with_gradients(getattr(sb, name), [x], np.full_like(x, 4), **flags)
    wanted = np.float64([[float(y) for y in exact(mpmath.mpf(float(v)))] for v in x.flat]).T
    wanted[abs(wanted) < 2.0**-126] = 0
    assert ulps(actual[0].ravel(), wanted[0], "float32").max() <= 7
    assert ulps(actual[1].ravel(), 4 * wanted[1], "float32").max() <= 7


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mean", [0, 1000])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_norms_are_no_worse_than_torchs(rng, name, mean, dtype):
    (x, *weights), grad = arguments(rng, name, (300, 768), dtype)
    arrays = [as_dtype(x.astype(np.float64) + mean, dtype), *weights]

    def stock(x, *weights, compiled):
        return getattr(functional, name)(x, [768], *weights, eps=1e-5)

    exact = with_gradients(stock, [x.astype(float) for x in arrays], grad.astype(float), HOSTS[3])
    ours, theirs = (with_gradients(f, arrays, grad, HOSTS[3]) for f in (getattr(sb, name), stock))
    for a, b, truth in zip(ours, theirs, exact, strict=True):
        errors = [np.sqrt(np.mean((x.astype(float) - truth) ** 2)) for x in (a, b)]
        assert errors[0] <= 1.02 * errors[1]


def test_a_constant_row_has_no_variance():
    x = np.full((2, 77), 1e10, np.float32)
    assert_same_bits(sb.layer_norm(x), 0 * x)


def tree(x):
    """The order of a row's sum, as the manual gives it."""
    tiles = np.pad(x, (0, -len(x) % 32 if len(x) else 32)).reshape(-1, 32)
    while len(tiles) > 1:
        groups = np.pad(tiles, [(0, -len(tiles) % 16), (0, 0)]).reshape(-1, 16, 32)
        tiles = np.add.accumulate(groups, axis=1)[:, -1]
    lanes = tiles[0, ::2] + tiles[0, 1::2]
    while len(lanes) > 1:
        lanes = lanes[: len(lanes) // 2] + lanes[len(lanes) // 2 :]
    return lanes[0]


@pytest.mark.parametrize("size", [0, 33, 131_071, 131_072, 139_264, 2_100_001])
def test_a_whole_sum_keeps_the_tree_on_any_number_of_threads(rng, size, monkeypatch):
    for dtype in ("float32", "bfloat16"):
        x = as_dtype(rng.normal(size=(2, size)), dtype)
        for count in (1, 3):
            with threads(count, monkeypatch):
                assert sb.sum(x, dtype="float32") == tree(np.float32(x).ravel())
                assert sb.sum(x[:, 1:], 1, dtype="float32")[1] == tree(np.float32(x[1, 1:]))


def test_a_long_column_of_a_matrix(rng):
    x = np.float32(rng.normal(size=(140_000, 2)))
    for view in (x[:, :1], x[::-1, :1], x[:, 0]):
        assert sb.sum(view, 0) == tree(view.ravel())


def test_a_whole_sum_is_work_for_many_threads(monkeypatch):
    from samebits.targets.llvm import target

    plans, plan = [], target.Plan
    monkeypatch.setattr(target, "Plan", lambda *a, **k: plans.append(plan(*a, **k)) or plans[0])
    sb.mean(np.ones((1021, 1024), np.float32))
    assert plans[0].chunks == 16


def test_sums_over_any_axes(rng):
    x = np.float32(rng.normal(size=(3, 40, 1, 35)))
    for axes in itertools.chain(*(itertools.combinations(range(4), n) for n in range(5))):
        for name in ("sum", "mean"):
            grad = np.float32(rng.normal(size=x.sum(axes, keepdims=True).shape))
            y, gradient = with_gradients(getattr(sb, name), [x], grad, axis=axes, keepdims=True)
            np.testing.assert_allclose(
                y, getattr(np, name)(np.float64(x), axes, keepdims=True), atol=3e-5
            )
            share = grad / np.float32(x.size // y.size if name == "mean" else 1)
            assert_same_bits(gradient, np.broadcast_to(share, x.shape))
        assert_same_bits(sb.sum(np.asfortranarray(x), axes), sb.sum(x, axes, compiled=False))
    assert sb.sum(x, (0, 1))[0, 5] == tree(x[:, :, 0, 5].ravel())
    assert sb.sum(x, (0, 3))[4, 0] == tree(np.float32([tree(row) for row in x[:, 4, 0]]))
    assert np.isnan(sb.mean(x[:0]))
