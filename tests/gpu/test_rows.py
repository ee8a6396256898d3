"""Kernels over rows give the bits of NumPy eager, whatever the shape and layout."""

import numpy as np
import pytest
import torch

import samebits as sb
from samebits.arrays import dtypes
from samebits.graph.rows import row_max, row_sum

from support import as_dtype, assert_same_bits, in_turns, with_gradients

FUNCTIONS = ["softmax", "log_softmax", "softmin", "logsumexp"]


@sb.function
def reductions(x):
    return row_sum(x), row_max(x)


def check_reductions(gpu, x, axis):
    expected = reductions.along((axis,), [x], {}, compiled=False)
    assert_same_bits(reductions.along((axis,), [gpu.put(x)], {}), expected, str(x.shape))


def logits(rng, shape, dtype):
    x = rng.normal(size=shape) * rng.choice([0.1, 5, 60], shape)
    return as_dtype(np.where(rng.random(shape) < 0.05, -np.inf, x), dtype)


@pytest.mark.parametrize(
    "shape",
    [
        *[(3, n, 1) for n in (0, 1, 2, 3, 13, 32, 33, 100, 512, 513, 1500, 4096, 8192, 8200)],
        (0, 5, 1),
        (2, 5, 0),
        (70, 20, 1),
        (1, 140_000, 1),
        (2, 600, 3),
        (1, 9000, 2),
        (2, 3, 40),
        (2, 50, 33),
        (2, 256, 64),
        (1, 700, 36),
    ],
    ids=str,
)
def test_the_order_of_a_sum(gpu, rng, shape):
    check_reductions(gpu, rng.normal(size=shape).astype(np.float32), 1)


@pytest.mark.parametrize("shape", [(2, 40, 1), (2, 4096, 1), (1, 9000, 1), (1, 600, 32)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_partial_sum_is_flushed(gpu, rng, shape, dtype):
    check_reductions(gpu, as_dtype(rng.uniform(-2, 2, shape) * np.finfo(dtype).tiny, dtype), 1)


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("inner", [1, 5, 32, 44])
def test_the_order_of_a_sum_around_every_power_of_two(gpu, rng, inner, dtype):
    for length in {2**k + d for k in range(18 if inner == 1 else 14) for d in (-1, 0, 1)}:
        check_reductions(gpu, as_dtype(rng.normal(size=(1, length, inner)), dtype), 1)


def check_function(gpu, rng, name, x, axis=-1, **options):
    forward, backward = getattr(sb, name), getattr(sb, f"{name}_backward")
    y = forward(x, axis, **options, compiled=False)
    grad = as_dtype(rng.normal(size=y.shape), y.dtype.name)
    if name == "logsumexp":
        expected = backward(x, grad, axis, **options | {"dtype": x.dtype}, compiled=False)
    else:
        temperature = options.get("temperature", 1.0)
        expected = backward(y, grad, axis, temperature=temperature, dtype=x.dtype, compiled=False)
    leaf = gpu.put(x).requires_grad_()
    options = {k: gpu.put(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    result = forward(leaf, axis, **options)
    result.backward(gpu.put(grad))
    assert_same_bits([result, leaf.grad], [y, expected])


INPUTS = [
    ((5, 40), -1, "bfloat16"),
    ((1, 8200), -1, "float16"),
    ((300, 32), 0, "float32"),
    ((2, 7, 3), 1, "float64"),
    ((0, 4), 1, "float32"),
]


@pytest.mark.parametrize("case", in_turns(INPUTS, FUNCTIONS), ids=str)
def test_functions_and_their_gradients(gpu, rng, case):
    (shape, axis, dtype), name = case
    check_function(gpu, rng, name, logits(rng, shape, dtype), axis)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_masks_lengths_temperatures_and_special_rows(gpu, rng, name):
    x = logits(rng, (2, 4, 24), "bfloat16")
    x[0, 0], x[0, 1, 0], x[0, 2, 0] = -np.inf, np.nan, np.inf
    mask, length = rng.random((4, 24)) < 0.8, np.uint8([[24, 24, 24, 0], [1, 9, 17, 23]])
    check_function(gpu, rng, name, x, mask=mask, length=length, temperature=0.7, dtype="float32")


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :-1],
        lambda x: x[:, :, 8:24],
        lambda x: x[:, :, 1:17],
        lambda x: x[:, :, :21],
        lambda x: x[:, :, ::2],
        lambda x: x.transpose(0, 1),
        lambda x: x.transpose(1, 2),
        lambda x: x[:1].expand(4, -1, -1),
    ],
)
def test_views(gpu, rng, view):
    x = view(gpu.put(logits(rng, (3, 5, 32), "bfloat16")))
    assert_same_bits(sb.softmax(x), sb.softmax(x.cpu(), compiled=False))


def test_one_layout_at_two_alignments(gpu, rng):
    flat = gpu.put(logits(rng, 70, "float32"))
    for offset in (0, 1, 4):
        x = flat[offset : offset + 64].view(4, 16)
        assert_same_bits(sb.softmax(x), sb.softmax(x.cpu(), compiled=False))


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((2, 5, 37), "bfloat16", {}),
        ((3, 8200), "float16", {"reduction": "sum"}),
        ((6, 16), "float32", {"reduction": "none", "label_smoothing": 0.1, "z_loss": 1e-2}),
        ((4, 9), "float64", {"denominator": torch.tensor(7.0)}),
        ((0, 9), "float32", {}),
    ],
    ids=str,
)
def test_cross_entropy_and_its_gradient(gpu, rng, shape, dtype, options):
    x, labels = as_dtype(rng.normal(size=shape) * 9, dtype), rng.integers(0, shape[-1], shape[:-1])
    labels.flat[1:2] = -100
    expected = sb.cross_entropy_and_grad(x, labels, **options, compiled=False)
    leaf, labels = gpu.put(x), gpu.put(labels)
    assert_same_bits(sb.cross_entropy_and_grad(leaf, labels, **options), expected)
    loss = sb.cross_entropy(leaf.requires_grad_(), labels, **options)
    loss.backward(torch.ones_like(loss))
    assert_same_bits((loss, leaf.grad), expected)


@sb.function
def modulated(x, scale, shift, gain):
    return x * sb.ops.mean(x * scale) * gain + shift


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 37, 40), (2, 1, 40), (37, 1), ()],
        [(3, 2, 5, 3), (2, 1, 3), (3, 1, 5, 1), (3,)],
        [(600, 64), (64,), (1, 1), (600, 1)],
    ],
    ids=str,
)
def test_arrays_that_broadcast_and_their_gradients(gpu, rng, shapes):
    grad, *arrays = (as_dtype(rng.normal(size=x), "bfloat16") for x in [shapes[0], *shapes])
    y, pullback = sb.vjp(modulated, *map(gpu.put, arrays))
    assert_same_bits((y, *pullback(gpu.put(grad))), with_gradients(modulated, arrays, grad))


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_long_sums_in_segments(gpu, rng, dtype):
    x, wide = as_dtype(rng.normal(size=(2, 131_112)), dtype), dtypes.compute_dtype(dtype)
    assert_same_bits(sb.mean(gpu.put(x), 1, dtype=wide), sb.mean(x, 1, dtype=wide, compiled=False))
