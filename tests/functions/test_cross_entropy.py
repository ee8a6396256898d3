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
    JAXES,
    NATIVE,
    REFERENCE,
    as_dtype,
    assert_same_bits,
    in_turns,
    threads,
    ulps,
    wild,
    with_gradients,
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


TARGETS = {
    "weights": (False, True, {}),
    "weights, smoothed": (False, True, {"label_smoothing": 0.2, "z_loss": 0.01, "ignore_index": 3}),
    "soft": (True, False, {"reduction": "none"}),
    "soft, weights": (True, True, {"label_smoothing": 0.2, "z_loss": 0.01}),
    "weights, denominator": (False, True, {"denominator": 77}),
}


def weighted(logits, labels, weight=None, f=sb.cross_entropy, **options):
    return f(logits, labels, weight=weight, **options)


def target(rng, name, dtype, shape=(3, 7, 45)):
    """The arrays, a gradient for the loss, and the options."""
    is_soft, has_weights, options = TARGETS[name]
    (logits, labels), wide = batch(rng, shape, dtype, **options), dtypes.compute_dtype(dtype)
    soft = as_dtype(rng.dirichlet(np.full(shape[-1], 0.3), shape[:-1]), dtype)
    weights = [rng.uniform(0, 3, shape[-1]).astype(wide)] * has_weights
    grad = np.ones(shape[:-1] if "reduction" in options else (), wide)
    return [logits, soft if is_soft else labels, *weights], grad, options


@pytest.mark.parametrize(
    "case",
    in_turns([*HOSTS[1:], *JAXES[1:], JAXES[0]], TARGETS, slow=JAXES[::2]),
    ids=str,
)
def test_weights_and_soft_labels_on_every_backend(rng, case):
    backend, name = case
    arrays, grad, options = target(rng, name, "bfloat16")
    expected = with_gradients(weighted, arrays, grad, REFERENCE, **options)
    assert_same_bits(with_gradients(weighted, arrays, grad, backend, **options), expected)
    options = options | {"f": sb.cross_entropy_and_grad, "compiled": backend.compiled}
    assert_same_bits(weighted(*backend.put(arrays), **options), expected[:2])


@pytest.mark.parametrize("name", TARGETS)
def test_weights_and_soft_labels_against_torch(rng, name):
    arrays, grad, options = target(rng, name, "float64", (9, 11))
    actual = with_gradients(weighted, arrays, grad, REFERENCE, **options)
    fused = weighted(*arrays, f=sb.cross_entropy_and_grad, compiled=False, **options)
    assert_same_bits(fused, actual[:2])

    x, labels, *weight = (torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays)
    given = {k: v for k, v in options.items() if k not in ("z_loss", "denominator")}
    given |= {"reduction": "sum"} if "denominator" in options else {}
    labels = labels if labels.requires_grad else labels.long()

    def loss(*weight):
        """Torch's, and for z_loss, its loss for log-probabilities that are all -logsumexp^2."""
        squares = x.logsumexp(-1, keepdim=True) ** 2
        even = {"input": torch.zeros_like(x), "target": labels, "weight": (*weight, None)[0]}
        masses = functional.cross_entropy(**even, **given | {"reduction": "none"}) / np.log(11)
        share = functional.cross_entropy(**even, **given).sum() / np.log(11) / masses.sum()
        z = options.get("z_loss", 0) * (masses * squares[:, 0]).sum() * share
        own = functional.cross_entropy(x, labels, *weight, **given)
        return (own + z) / options.get("denominator", 1)

    exact = loss(*(w.detach() for w in weight))
    gradients = torch.autograd.grad(exact.sum(), [x, labels][: 1 + labels.requires_grad])
    for ours, theirs in zip(actual, [exact.detach(), *gradients], strict=False):
        np.testing.assert_allclose(ours, theirs, rtol=1e-11, atol=1e-15)
    for w in weight:  # For integer labels torch has no such gradient.
        slopes = [
            (loss(w.detach() + h) - loss(w.detach() - h)).item()
            for h in torch.eye(11).double() / 1e5
        ]
        np.testing.assert_allclose(actual[-1], np.array(slopes) * 5e4, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("is_soft", [False, True])
def test_awkward_rows_with_weights_are_as_without(is_soft):
    logits = np.float32([[0, 40, 1], [0, -np.inf, 1], [0, -np.inf, 1], [-np.inf] * 3, [np.nan] * 3])
    labels, options = np.array([1, 0, 1, 0, 0]), {"reduction": "none", "compiled": False}
    if not is_soft:
        logits, labels = logits[[*range(5), 4]], np.append(labels, -100)
    given = np.eye(3, dtype=np.float32)[labels] if is_soft else labels
    actual = sb.cross_entropy_and_grad(logits, given, weight=np.float32([2] * 3), **options)
    for ours, plain in zip(
        actual, sb.cross_entropy_and_grad(logits, labels, **options), strict=True
    ):
        np.testing.assert_allclose(ours, 2 * plain, rtol=1e-6)


def test_a_weighted_mean_of_nothing_is_zero():
    logits, weight = np.ones((2, 3), np.float32), np.float32([0, 1, 1])
    both = sb.cross_entropy_and_grad(logits, [0, -100], weight=weight, compiled=False)
    assert_same_bits(both, (np.zeros((), np.float32), 0 * logits))


def test_weights_and_soft_labels_under_torch_compile(rng):
    x, soft, weight = map(torch.tensor, target(rng, "soft, weights", "float32")[0])

    def f(x):
        hard = sb.cross_entropy_and_grad(x, soft.argmax(-1), weight=weight)
        return *hard, sb.cross_entropy(x, soft)

    assert_same_bits(torch.compile(f, fullgraph=True, backend="eager")(x), f(x))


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
        ({"labels": np.ones(2)}, TypeError, "or an array of probabilities in the logits' shape"),
        ({"labels": None}, TypeError, "labels is None"),
        ({"labels": np.ones((2, 3)), "ignore_index": 0}, ValueError, "soft labels name no class"),
        ({"weight": np.ones(1)}, ValueError, r"Give one for each class: \(3,\)"),
        ({"weight": np.ones((2, 3))}, ValueError, "Give one for each class"),
        ({"weight": [1.0, 2, 3]}, TypeError, "^weight is a list"),
        ({"labels": np.eye(3, dtype=int)[:2]}, ValueError, "Soft labels must be floats"),
        ({"weight": np.ones(3, int)}, TypeError, "weight has dtype int64"),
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


@pytest.mark.parametrize("weight", [None, np.ones(3, np.float32)])
def test_a_traced_label_out_of_range_makes_its_row_nan(weight):
    traced = jax.jit(lambda *x: sb.cross_entropy_and_grad(*x, weight=weight, reduction="none"))
    loss, gradient = traced(np.ones((4, 3), np.float32), np.int32([0, 3, -1, 2**31 - 1]))
    assert np.isnan(loss).tolist() == np.isnan(gradient).all(-1).tolist() == [False] + [True] * 3
