"""Cross-entropy: the same bits everywhere, and the right ones."""

import tracemalloc

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

import samebits as sb
from samebits.arrays import dtypes

from support import (
    BUT_JAX_EAGER,
    HOSTS,
    NATIVE,
    REFERENCE,
    as_dtype,
    assert_same_bits,
    threads,
    ulps,
    wild,
    x64_for,
)

OPTIONS = [
    {},
    {"reduction": "none", "label_smoothing": 0.1},
    {"reduction": "sum", "z_loss": 0.01, "ignore_index": 3},
    {"denominator": 77, "label_smoothing": 0.2, "z_loss": 1e-3},
]


def batch(rng, shape, dtype, ignore_index=-100, **_):
    labels = rng.integers(shape[-1], size=shape[:-1], dtype=np.int32)
    labels[rng.random(labels.shape) < 0.2] = ignore_index
    return as_dtype(3 * rng.normal(size=shape), dtype), labels


def run(backend, logits, labels, **options):
    with x64_for(logits):
        arrays = backend.put([logits, labels])
        return sb.cross_entropy_and_grad(*arrays, compiled=backend.compiled, **options)


@pytest.mark.parametrize("case", range(4))
@pytest.mark.parametrize("backend", BUT_JAX_EAGER, ids=str)
def test_same_bits_on_every_backend(rng, backend, case):
    dtype = dtypes.FLOATS[case] if backend.has(dtypes.FLOATS[case]) else "float32"
    logits, labels = batch(rng, (3, 7, 45), dtype, **OPTIONS[case])
    if OPTIONS[case].get("reduction") == "none":
        logits[0] = wild(rng, (7, 45), dtype, 0.02)
    expected = run(REFERENCE, logits, labels, **OPTIONS[case])
    assert_same_bits(run(backend, logits, labels, **OPTIONS[case]), expected)


def test_any_length_and_any_threads(rng, monkeypatch):
    for shape in [*((2, n) for n in range(1, 301, 7)), (6, 50_257), (2, 2**20), (9000, 20)]:
        logits, labels = batch(rng, shape, "bfloat16")
        expected = run(REFERENCE, logits, labels)
        for count in (1, 3):
            with threads(count, monkeypatch):
                assert_same_bits(run(NATIVE, logits, labels), expected, str(shape))
                assert_same_bits(sb.cross_entropy(logits, labels), expected[0], str(shape))


def oracle(logits, labels, z_loss=0.0, denominator=None, reduction="mean", **options):
    x, labels = (
        torch.tensor(logits.astype(np.float64), requires_grad=True),
        torch.tensor(labels).long(),
    )
    counts = labels != options.get("ignore_index", -100)
    losses = functional.cross_entropy(x, labels, reduction="none", **options)
    loss = losses + counts * x.logsumexp(-1) ** 2 * z_loss
    if reduction != "none":
        loss = loss.sum() / (1 if reduction == "sum" else denominator or counts.sum())
    loss.sum().backward()
    return loss.detach().numpy(), x.grad.numpy()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-14)])
def test_against_torch_in_float64(rng, options, dtype, tolerance):
    logits, labels = batch(rng, (50, 300), dtype, **options)
    for ours, exact in zip(
        run(NATIVE, logits, labels, **options), oracle(logits, labels, **options), strict=True
    ):
        assert ours.dtype == dtype
        np.testing.assert_allclose(ours, exact, rtol=2 * tolerance, atol=tolerance * 1e-3)


@pytest.mark.parametrize("dtype", dtypes.HALVES)
def test_half_logits_give_a_float32_loss_and_a_gradient_rounded_once(rng, dtype):
    logits, labels = batch(rng, (16, 5000), dtype)
    (loss, gradient), exact = run(NATIVE, logits, labels), oracle(logits, labels)
    assert (loss.dtype, gradient.dtype) == (np.float32, logits.dtype)
    assert ulps(loss, exact[0], "float32") < 2
    assert ulps(gradient, exact[1], dtype).max() <= 0.51


def test_a_confident_row_keeps_its_digits_under_any_offset():
    logits = np.float32([[0, 40, 1]])
    loss, gradient = sb.cross_entropy_and_grad(logits, [1])
    rest = np.exp(-40.0) + np.exp(-39.0)
    np.testing.assert_allclose([loss, -gradient[0, 1]], rest, rtol=3e-7)
    assert_same_bits(sb.cross_entropy_and_grad(logits + 1e6, [1]), (loss, gradient))


@pytest.mark.parametrize("backend", HOSTS[:2], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"denominator": 0}, {"label_smoothing": 0.1, "z_loss": 0.1}]
)
def test_ignored_rows_give_nothing_whatever_they_hold(backend, options):
    logits = np.float32([[-np.inf] * 2, [np.nan, 0], [np.inf, 1]])
    zeros = np.zeros((), np.float32), np.zeros_like(logits)
    assert_same_bits(run(backend, logits, np.full(3, -100), **options), zeros)
    assert run(backend, logits[:0], np.zeros(0, int), **options)[0] == 0


def test_a_fully_masked_row_has_no_gradient_by_either_function():
    logits = np.float32([[-np.inf] * 2, [0, 1]])
    for f in (sb.cross_entropy, lambda *x: sb.cross_entropy_and_grad(*x)[0]):
        assert sb.vjp(f, logits, [0, 1])[1](1)[0][0].tolist() == [0, 0]


def test_masked_classes_and_nans():
    logits = np.float32([[0, -np.inf], [0, -np.inf], [-np.inf] * 2, [np.nan, 0]])
    for smoothing in (0.0, np.float32(0)):
        loss, gradient = sb.cross_entropy_and_grad(
            logits, [0, 1, 0, 1], reduction="none", label_smoothing=smoothing
        )
        assert_same_bits(loss, np.float32([0, np.inf, np.inf, np.nan]))
        assert_same_bits(gradient, np.float32([[0, 0], [1, -1], [0, 0], [np.nan] * 2]))


@pytest.mark.parametrize("dtype", dtypes.INTEGERS)
def test_labels_of_any_integer_dtype(dtype):
    logits, labels = np.float32([[1, 2, 4]] * 2), np.array([2, 0], dtype)
    assert_same_bits(sb.cross_entropy(logits, labels), sb.cross_entropy(logits, [2, 0]))


def test_micro_batches_with_a_denominator_give_the_gradient_of_the_whole(rng):
    logits, labels = batch(rng, (12, 50), "bfloat16")
    count = (labels >= 0).sum()
    parts = [run(NATIVE, logits[s], labels[s], denominator=count)[1] for s in np.s_[:5, 5:]]
    assert_same_bits(np.concatenate(parts), run(NATIVE, logits, labels)[1])


def test_only_the_gradient_is_allocated_even_for_a_slice(rng):
    logits, labels = batch(rng, (4, 9, 20_000), "bfloat16")
    logits, labels = logits[:, :-1], labels[:, 1:]
    expected = run(NATIVE, logits, labels)
    tracemalloc.start()
    actual = sb.cross_entropy_and_grad(logits, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * logits.nbytes
    assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"labels": [0, 3]}, ValueError, "labels holds 3, but there are 3 classes"),
        ({"labels": [0, -1]}, ValueError, "labels holds -1"),
        ({"labels": np.array([0, 2**32])}, ValueError, "labels holds 4294967296"),
        ({"labels": [0.0, 1.0]}, TypeError, "Pass the number of each row's class"),
        ({"labels": [0, 1, 2]}, ValueError, "classes on the last axis"),
        ({"logits": np.ones((2, 3), int)}, TypeError, "logits has dtype int64"),
        ({"label_smoothing": 1.1}, ValueError, r"label_smoothing must be in \[0, 1\]"),
        ({"z_loss": -1}, ValueError, "z_loss must be in"),
        ({"denominator": -1}, ValueError, "denominator must be in"),
        ({"denominator": 2, "reduction": "sum"}, ValueError, "Leave out one"),
        ({"reduction": "avg"}, ValueError, "reduction must be one of"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index must be an integer"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        sb.cross_entropy(**{"logits": np.ones((2, 3), np.float32), "labels": [0, 1]} | arguments)


def test_a_traced_label_out_of_range_makes_its_row_nan():
    traced = jax.jit(lambda x, labels: sb.cross_entropy_and_grad(x, labels, reduction="none"))
    loss, gradient = traced(np.ones((4, 3), np.float32), np.int32([0, 3, -1, 2**31 - 1]))
    assert np.isnan(loss).tolist() == np.isnan(gradient).all(-1).tolist() == [False] + [True] * 3
