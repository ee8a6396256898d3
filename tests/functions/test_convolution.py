"""conv has the bits of loops in the promised order, and torch's values."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import samebits as sb

import oracles
from support import HOSTS, NATIVE, STRICT, as_dtype, assert_same_bits, threads, with_gradients


def loops(x, w, bias, grad, stride, padding, dilation, groups):
    """The result and the gradients. Each turn of a loop is one term of every sum."""
    (samples, _, *lengths), (outputs, inputs, *window) = x.shape, w.shape
    padded = np.pad(x, [(0, 0), (0, 0), *padding])
    ones, taps = (1,) * len(window), list(np.ndindex(*window))
    each, group = outputs // groups, np.arange(outputs) // (outputs // groups)

    def under(tap):
        spans = zip(tap, dilation, stride, grad.shape[2:], strict=True)
        return ..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in spans)

    def zeros(shape):
        return np.zeros(shape, oracles.wide(x).dtype)

    forward = (
        (padded[:, group * inputs + i][under(tap)], w[:, i, *tap].reshape(-1, *ones))
        for i, tap in itertools.product(range(inputs), taps)
    )
    y = oracles.chain(forward, zeros(grad.shape)) + oracles.wide(bias).reshape(-1, *ones)

    windows = np.stack([padded[under(tap)] for tap in taps], 2)
    windows = windows.reshape(samples, groups, inputs, *window, -1)[:, group]
    flat = grad.reshape(samples, outputs, 1, *ones, -1)
    places = itertools.product(range(samples), range(flat.shape[-1]))
    dw = oracles.chain(((flat[n, ..., i], windows[n, ..., i]) for n, i in places), zeros(w.shape))

    dx, channel = zeros(padded.shape), np.arange(groups * inputs)
    for o, tap in itertools.product(range(each), taps):
        output = channel // inputs * each + o
        factors = grad[:, output], w[output, channel % inputs, *tap].reshape(-1, *ones)
        dx[under(tap)] = oracles.fma(*map(oracles.wide, factors), dx[under(tap)])
    dx = dx[..., *(slice(a, a + n) for (a, _), n in zip(padding, lengths, strict=True))]
    db = sb.sum(grad, (0, *range(2, grad.ndim)))
    return *(oracles.finished(total, x.dtype) for total in (y, dx, dw)), db


def assert_right(seed, x, w, dtype="float32", backends=(NATIVE,), **options):
    rng = np.random.default_rng(seed)
    arrays = [as_dtype(rng.normal(size=shape), dtype) for shape in (x, w, w[:1])]
    grad = as_dtype(rng.normal(size=sb.conv(*arrays, **options).shape), dtype)
    expected = loops(*arrays, grad, **options)
    for backend in backends:
        assert_same_bits(
            with_gradients(sb.conv, arrays, grad, backend, **options), expected, backend
        )

    def stock(x, w, bias):
        x = functional.pad(x, [n for pair in reversed(options["padding"]) for n in pair])
        return getattr(functional, f"conv{w.ndim - 2}d")(x, w, bias, **options | {"padding": 0})

    y, pullback = torch.func.vjp(stock, *(torch.tensor(np.float64(x)) for x in arrays))
    for ours, exact in zip(expected, [y, *pullback(torch.tensor(np.float64(grad)))], strict=True):
        np.testing.assert_allclose(
            np.float64(ours), exact, 1e-2 if dtype == "bfloat16" else 0, 1e-3
        )


@st.composite
def geometries(draw):
    rank, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))

    def each(*choices):
        return draw(st.tuples(*[st.sampled_from(choices)] * rank))

    window, dilation = each(1, 2, 3), each(1, 1, 2, 3)
    padding = list(zip(each(0, 0, 1, 4), each(0, 0, 1, 2), strict=True))
    spans = zip(window, dilation, padding, each(0, 1, 5), strict=True)
    lengths = [max(1, d * (k - 1) + 1 - sum(p) + more) for k, d, p, more in spans]
    samples, inputs, outputs = (draw(st.integers(1, 3)) for _ in range(3))
    options = {
        "stride": each(1, 2, 3, 4),
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
    }
    return (samples, groups * inputs, *lengths), (groups * outputs, inputs, *window), options


@given(geometries(), st.integers(0, 99))
def test_any_geometry(geometry, seed):
    x, w, options = geometry
    assert_right(seed, x, w, **options)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_host(dtype):
    options = {"stride": (2, 1), "padding": [(1, 2), (0, 1)], "dilation": (1, 2), "groups": 2}
    backends = [backend for backend in (*HOSTS, STRICT) if backend.has(dtype)]
    assert_right(0, (2, 4, 5, 4), (6, 2, 3, 2), dtype, backends, **options)


@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 1), (1, 32)])
def test_layers_of_many_tiles_on_several_threads(stride, groups, monkeypatch):
    options = {
        "stride": (stride,) * 2,
        "padding": [(1, 1)] * 2,
        "dilation": (1, 1),
        "groups": groups,
    }
    with threads(3, monkeypatch):
        assert_right(1, (2, 32, 7, 35), (64, 32 // groups, 3, 3), **options)


def test_other_ways_to_say_the_same(rng):
    x, w = np.float32(rng.normal(size=(2, 3, 6, 7))), np.float32(rng.normal(size=(4, 3, 2, 3)))
    y = sb.conv(x, w, padding=[(0, 1), 1])
    assert_same_bits(sb.conv(x, w, padding="same"), y)
    assert_same_bits(sb.conv(x[1], w, padding="same", stride=[np.int64(1)]), y[1])
    assert_same_bits(sb.conv(x, w, padding="valid"), y[..., :-1, 1:-1])
    last = (torch.tensor(each).contiguous(memory_format=torch.channels_last) for each in (x, w))
    assert_same_bits(sb.conv(*last, padding="same"), y)
    assert not sb.vjp(sb.conv, x[:0], w, padding=1)[1](np.ones((0, 4, 7, 7), np.float32))[1].any()


def test_an_axis_may_be_nothing_but_padding():
    x, w = np.ones((2, 0, 7), np.float32), np.ones((1, 2, 1, 2), np.float32)
    assert_same_bits(sb.conv(x, w, padding=[(1, 0), 0]), np.zeros((1, 1, 6), np.float32))


def test_padding_keeps_subnormals():
    x, w = np.float32([[1e-40, 3e-41]]), np.float32([[[2.0**100]]])
    for compiled in (False, True):
        assert_same_bits(sb.conv(x, w, padding=1, compiled=compiled)[:, 1:3], x * w[0])


MISTAKES = [
    ((1, 3, 5), (2, 3), {}, ValueError, "1 to 3 spatial axes"),
    ((1, 3, 5, 5, 5), (2, 3, 1), {}, ValueError, "weight has 1 spatial axes"),
    ((1, 4, 5), (2, 3, 1), {}, ValueError, "x has 4 channels"),
    ((1, 4, 5), (3, 2, 1), {"groups": 2}, ValueError, "groups divides both"),
    ((1, 3, 5), (2, 3, 4), {"dilation": 2}, ValueError, "covers 7 places"),
    ((1, 3, 5), (2, 3, 0), {}, ValueError, "at least 1"),
    ((1, 3, 5), (2, 3, 1), {"stride": (1, 1)}, ValueError, "stride has 2 entries"),
    ((1, 3, 5), (2, 3, 1), {"stride": 0}, ValueError, "stride must be from 1"),
    ((1, 3, 5), (2, 3, 1), {"stride": math.pi}, TypeError, "stride must be an integer"),
    ((1, 3, 5), (2, 3, 1), {"padding": -1}, ValueError, "padding must be from 0"),
    ((1, 3, 5), (2, 3, 1), {"padding": [(1, 2, 3)]}, ValueError, "before, after"),
    ((1, 3, 5), (2, 3, 1), {"padding": "full"}, ValueError, "'same', 'valid'"),
    ((1, 3, 5), (2, 3, 1), {"padding": "same", "stride": 2}, ValueError, "stride of 1"),
]


@pytest.mark.parametrize(
    ("x", "w", "options", "error", "message"), MISTAKES, ids=[x[-1] for x in MISTAKES]
)
def test_mistakes(x, w, options, error, message):
    with pytest.raises(error, match=message):
        sb.conv(np.ones(x, np.float32), np.ones(w, np.float32), **options)


@pytest.mark.parametrize(("side", "stride"), [(7, 1), (13, 2)])
def test_wide_layers_on_short_rows_are_exact_for_small_integers(rng, each_machine, side, stride):
    """Runs of a few neighbours fill the panels, and a left factor is transposed."""
    shapes = (3, 130, side, side), (140, 130, 3, 3), (140,), (3, 140, 7, 7)
    *arrays, grad = (np.float32(rng.integers(-3, 4, shape)) for shape in shapes)
    y, pullback = sb.vjp(sb.conv, *arrays, stride=stride, padding=1)
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    exact = torch.nn.functional.conv2d(*tensors, stride, 1)
    expected = exact, *torch.autograd.grad(exact, tensors, torch.tensor(grad).double())
    for found, wanted in zip([y, *pullback(grad)], expected, strict=True):
        assert np.array_equal(found, wanted.detach().numpy())
