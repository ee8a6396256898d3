"""linear_cross_entropy has the bits of cross_entropy after linear, whatever its blocks are."""

import numpy as np
import pytest
import torch

import samebits as sb
from samebits.functions import linear_loss
from samebits.graph import chains
from samebits.targets import dispatch

from support import (
    HOSTS,
    JAXES,
    NATIVE,
    REFERENCE,
    as_dtype,
    assert_same_bits,
    some,
    with_gradients,
)


def unfused(x, weight, labels, compiled=True, **options):
    return sb.cross_entropy(sb.linear(x, weight), labels, **options)


def assert_unfused_bits(rng, dtype, backends, tokens=(3, 9), classes=41, **options):
    x, weight = (as_dtype(rng.normal(size=shape), dtype) for shape in [(*tokens, 7), (classes, 7)])
    labels = np.where(
        rng.random(tokens) < 0.2,
        options.get("ignore_index", -100),
        rng.integers(classes, size=tokens),
    )
    shape = tokens if options.get("reduction") == "none" else ()
    grad = np.asarray(rng.normal(size=shape), np.float64 if dtype == "float64" else np.float32)
    expected = with_gradients(unfused, [x, weight, labels], grad, **options)
    for backend in backends:
        actual = with_gradients(
            sb.linear_cross_entropy, [x, weight, labels], grad, backend, **options
        )
        assert_same_bits(actual, expected, backend)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(linear_loss, "_LOGITS", 1)
    monkeypatch.setattr(linear_loss, "_FEWEST", 12)
    monkeypatch.setattr(chains, "CHAIN", 16)
    monkeypatch.setattr(dispatch, "_prepared", type(dispatch._prepared)())


@pytest.mark.parametrize("dtype", some(["float32", "bfloat16", "float16", "float64"], ["bfloat16"]))
@pytest.mark.usefixtures("small_blocks")
def test_every_host(rng, dtype):
    assert_unfused_bits(rng, dtype, HOSTS)


@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing": 0.1, "z_loss": 0.01, "reduction": "none"},
        {"ignore_index": 3, "denominator": 50},
    ],
    ids=str,
)
@pytest.mark.usefixtures("small_blocks")
def test_every_option(rng, options):
    assert_unfused_bits(rng, "float32", [NATIVE, REFERENCE], **options)


@pytest.mark.parametrize("backend", some([*HOSTS, *JAXES], [NATIVE]), ids=str)
@pytest.mark.usefixtures("small_blocks")
def test_class_weights(rng, backend):
    x, weight = (as_dtype(rng.normal(size=shape), "bfloat16") for shape in [(3, 9, 7), (41, 7)])
    labels = np.where(rng.random((3, 9)) < 0.2, -100, rng.integers(41, size=(3, 9)))
    arrays = [x, weight, labels.astype(np.int32)]
    weights, grad = rng.random(41, np.float32), np.ones((), np.float32)
    options = {"label_smoothing": 0.1, "z_loss": 0.01}
    expected = with_gradients(
        lambda x, w, labels, **rest: sb.cross_entropy(sb.linear(x, w), labels, **rest),
        *(arrays, grad, REFERENCE),
        **options | {"weight": weights},
    )
    options["class_weight"] = backend.put(weights)
    actual = with_gradients(sb.linear_cross_entropy, arrays, grad, backend, **options)
    assert_same_bits(actual, expected)


def test_class_weights_that_are_refused():
    x, weight = np.ones((2, 3), np.float32), np.ones((5, 3), np.float32)

    def loss(weights):
        return sb.linear_cross_entropy(x, weight, [0, 1], class_weight=weights, compiled=False)

    with pytest.raises(TypeError, match="class_weight gets no gradient"):
        sb.vjp(loss, np.ones(5, np.float32))[1](1.0)
    with pytest.raises(TypeError, match="Pass float32"):
        loss(np.ones(5))
    with pytest.raises(ValueError, match="one for each class"):
        loss(np.ones(3, np.float32))


@pytest.mark.parametrize(("tokens", "classes"), [((), 5), ((0,), 5), ((4,), 1), ((300,), 33_000)])
def test_sizes(rng, tokens, classes):
    assert_unfused_bits(rng, "float32", [NATIVE], tokens, classes)


def test_vmap_and_a_frozen_weight(rng):
    x, weight = (torch.tensor(rng.normal(size=shape)).float() for shape in [(3, 4, 5), (6, 5)])
    labels = torch.tensor(rng.integers(6, size=(3, 4)))
    for wanted in (0, 1):
        ours, theirs = (
            torch.func.vmap(torch.func.grad(f, wanted), (0, None, 0))(x, weight, labels)
            for f in (sb.linear_cross_entropy, unfused)
        )
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize(
    ("weight", "labels", "error", "message"),
    [
        ((5, 3), [0, 5], ValueError, "holds 5, but there are 5 classes"),
        ((5, 3), [0, 1, 2], ValueError, "one label for each row"),
        ((5, 3), [[0.2] * 5] * 2, ValueError, "For soft labels, call cross_entropy"),
        ((5, 3), [0.0, 1.0], TypeError, "labels has dtype float64"),
        ((3, 5), [0, 1], ValueError, "x has 3 inputs"),
        ((3,), [0, 1], ValueError, r"\[classes, inputs\]"),
    ],
)
def test_mistakes(weight, labels, error, message):
    with pytest.raises(error, match=message):
        sb.linear_cross_entropy(np.ones((2, 3), np.float32), np.ones(weight, np.float32), labels)
