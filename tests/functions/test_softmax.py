"""Softmax and its relatives: the same bits everywhere, and the right ones."""

import functools

import jax
import numpy as np
import pytest
import scipy.special
import torch
from hypothesis import given
from hypothesis import strategies as st

import samebits as sb
from samebits.arrays import dtypes

from support import (
    BUT_JAX_EAGER,
    HOSTS,
    JAXES,
    NATIVE,
    REFERENCE,
    STRICT,
    Backend,
    as_dtype,
    assert_same_bits,
    flushing,
    host,
    in_turns,
    some,
    threads,
    ulps,
    wild,
    x64_for,
)

NAMES = ["softmax", "log_softmax", "softmin", "logsumexp"]
TORCH, JAX = Backend("torch", True), Backend("jax", True)


def value_and_gradient(name, x, seed=0, backend=NATIVE, axis=-1, temperature=1.0, **options):
    """Through the backward functions, with a random incoming gradient."""
    masks = {k: backend.put(options.pop(k)) for k in ("mask", "length") if k in options}
    shared = {"axis": axis, "temperature": temperature, "compiled": backend.compiled}
    with x64_for([x, np.zeros((), dtypes.NUMPY[options.get("dtype", "float32")])]):
        y = getattr(sb, name)(backend.put(x), **shared, **masks, **options)
        grad = backend.put(incoming(y, seed))
        backward = functools.partial(getattr(sb, f"{name}_backward"), dtype=x.dtype, **shared)
        gradient = (
            backward(backend.put(x), grad, **masks) if name == "logsumexp" else backward(y, grad)
        )
    return host(y), host(gradient)


def incoming(y, seed=0):
    return as_dtype(np.random.default_rng(seed).normal(size=y.shape), dtypes.name_of(y.dtype))


def logits(rng, shape, dtype, spread=4):
    return as_dtype(spread * rng.normal(size=shape), dtype)


def awkward(rng, dtype, length=37):
    """Rows of ordinary, wild and special numbers, and a mask and lengths for them."""
    x = np.concatenate([logits(rng, (9, length), dtype, 30), wild(rng, (9, length), dtype, 0.02)])
    x[0], x[1], x[2, ::2] = -np.inf, -0.0, 0.0
    return x, {"mask": rng.random(x.shape) < 0.8, "length": as_dtype(np.arange(18) * 2, "int32")}


@pytest.mark.parametrize("case", range(4), ids=lambda i: NAMES[i])
@pytest.mark.parametrize("backend", BUT_JAX_EAGER, ids=str)
def test_same_bits_on_every_backend(rng, backend, case, full):
    """The dtypes and options take turns: two for a function, or one where compiling is slow."""
    turns = range(4) if full else [case, (case + 1) % 4]
    for turn, dtype in enumerate(dtypes.FLOATS):
        if backend.has(dtype) and turn in (turns if backend in [*HOSTS, STRICT] else [case]):
            x, masks = awkward(rng, dtype)
            options = {"temperature": 0.7, **masks} if (turn + case // 2) % 2 else {}
            actual = value_and_gradient(NAMES[case], x, backend=backend, **options)
            assert_same_bits(actual, value_and_gradient(NAMES[case], x, 0, REFERENCE, **options))


@pytest.mark.parametrize("name", some(["softmax", "log_softmax"], ["log_softmax"]))
def test_every_length_from_1_to_300(rng, name, full):
    """Without --full, every length up to two tiles, and then those around the end of a tile."""
    for length in (n for n in range(1, 301) if full or n < 64 or n % 32 in (31, 0, 1)):
        x = logits(rng, (3, length), "bfloat16" if name == "softmax" else "float32")
        expected = value_and_gradient(name, x, backend=REFERENCE)
        for backend in (NATIVE, TORCH):
            assert_same_bits(value_and_gradient(name, x, backend=backend), expected, str(length))
        assert_same_bits(getattr(sb, name)(x.T.copy(), 0).T, expected[0], str(length))


@pytest.mark.parametrize("length", [513, 50_257, 2**20])
def test_long_rows_on_any_axis_and_any_threads(rng, length, monkeypatch):
    x = logits(rng, (2, length), "float32", 1)
    expected = value_and_gradient("softmax", x, backend=REFERENCE)
    for backend in [
        TORCH,
        JAX,
        *([Backend("torch", False), STRICT, JAXES[2]] * (length == 50_257)),
    ]:
        assert_same_bits(value_and_gradient("softmax", x, backend=backend), expected, str(backend))
    for count in (1, 2, 3):
        with threads(count, monkeypatch):
            assert_same_bits(value_and_gradient("softmax", x), expected)
            assert_same_bits(sb.softmax(np.tile(x.T, 3), 0)[:, :2].T, expected[0])


def test_every_machine(rng, each_machine):
    for name, dtype, axis in [("softmax", "float16", -1), ("log_softmax", "bfloat16", 0)]:
        x, masks = awkward(rng, dtype)
        run = functools.partial(value_and_gradient, name, x, axis=axis, mask=masks["mask"])
        assert_same_bits(run(), run(backend=REFERENCE))


def test_hardware_flushing_changes_nothing(rng):
    x = np.concatenate([logits(rng, (20, 50), "float32", 40), wild(rng, (20, 50), "float32")])
    expected = [value_and_gradient(name, x) for name in NAMES]
    with flushing():
        assert_same_bits([value_and_gradient(name, x, 0, REFERENCE) for name in NAMES], expected)


@given(
    st.lists(st.integers(0, 70), min_size=1, max_size=3),
    st.integers(0, 2),
    st.sampled_from(["softmax", "logsumexp"]),
    st.lists(st.sampled_from([1, 2, -1]), min_size=3, max_size=3),
    st.randoms(),
)
def test_any_axis_strides_and_broadcast_mask(shape, axis, name, steps, random):
    rng, axis = np.random.default_rng(random.getrandbits(32)), axis % len(shape)
    view = tuple(slice(None, None, step) for step in steps[: len(shape)])
    x = logits(rng, shape, "float32")[view].transpose(random.sample(range(len(shape)), len(shape)))
    mask = rng.random([random.choice([1, n]) for n in x.shape]) < 0.8
    rows = [np.moveaxis(a, axis, -1).copy() for a in np.broadcast_arrays(x, mask)]
    expected = getattr(sb, name)(rows[0], mask=rows[1], compiled=False)
    expected = expected if name == "logsumexp" else np.moveaxis(expected, -1, axis)
    for compiled in (False, True):
        assert_same_bits(getattr(sb, name)(x, axis, mask=mask, compiled=compiled), expected)


@pytest.mark.parametrize("name", NAMES)
def test_a_row_depends_on_neither_its_batch_nor_its_padding(rng, name):
    x, function = logits(rng, (41, 700), "float32"), getattr(sb, name)
    assert_same_bits(np.stack([function(row) for row in x]), function(x))
    padded = function(x, length=333)
    assert_same_bits(padded if name == "logsumexp" else padded[:, :333], function(x[:, :333]))


def exact(name, x, temperature=1.0):
    z = x.astype(np.float64) / np.float64(np.float32(temperature))
    return getattr(scipy.special, name.replace("min", "max"))(
        -z if name == "softmin" else z, axis=-1
    )


@pytest.mark.parametrize("case", in_turns(NAMES, dtypes.HALVES, [1.0, 0.3]), ids=str)
def test_half_results_are_within_half_an_ulp(rng, case):
    name, dtype, temperature = case
    for shape in [(2000, 33), (4, 50_257)]:
        x = logits(rng, shape, dtype, 3)
        errors = ulps(
            getattr(sb, name)(x, temperature=temperature), exact(name, x, temperature), dtype
        )
        assert errors[abs(exact(name, x, temperature)) > 2.0**-120].max() <= 0.51


@pytest.mark.parametrize("shape", [(4000, 64), (500, 512), (8, 50_257)], ids=str)
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_float32_results_are_no_worse_than_torchs(rng, name, shape):
    x = logits(rng, shape, "float32", 3)
    ours, theirs = (
        ulps(y, exact(name, x), "float32")
        for y in (getattr(sb, name)(x), getattr(torch, name)(torch.from_numpy(x), -1).numpy())
    )
    assert ours.mean() <= 1.02 * theirs.mean()
    assert ours.max() <= theirs.max() + 1


@pytest.mark.parametrize("name", NAMES)
def test_float64_values_and_gradients_match_torch(rng, name):
    x = logits(rng, (5, 41), "float64")
    y, gradient = value_and_gradient(name, x, temperature=0.5)
    leaf = torch.tensor(x, requires_grad=True)
    expected = getattr(torch, name.replace("min", "max"))(
        leaf / (-0.5 if name == "softmin" else 0.5), -1
    )
    expected.backward(torch.tensor(incoming(y)))
    np.testing.assert_allclose(y, expected.detach(), rtol=1e-14, atol=1e-15)
    np.testing.assert_allclose(gradient, leaf.grad, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("dtype", dtypes.HALVES)
def test_half_gradients_are_rounded_once(rng, dtype):
    y, gradient = value_and_gradient("softmax", logits(rng, (4, 5000), dtype, 1))
    grad, y = incoming(y).astype(np.float64), y.astype(np.float64)
    expected = y * (grad - (grad * y).sum(-1, keepdims=True))
    assert np.quantile(ulps(gradient, expected, dtype), 0.999) <= 0.51


def test_results_near_zero_keep_their_digits():
    x = np.float32([[30, 0, 1], [0, -60, -61]])
    rest = np.exp(np.float64(x[:, 1:] - x[:, :1])).sum(-1)
    y = sb.log_softmax(x)
    np.testing.assert_allclose(y[:, 0], -rest, rtol=3e-7)
    np.testing.assert_allclose(sb.logsumexp(x)[1], rest[1], rtol=3e-7)
    gradient = sb.log_softmax_backward(y, np.float32([[1, 0, 0]] * 2))
    np.testing.assert_allclose(gradient[:, 0], rest, rtol=3e-7)


@pytest.mark.parametrize("name", NAMES[:3])
def test_a_shared_offset_changes_nothing(rng, name):
    x = as_dtype(rng.integers(-80, 80, (5, 40)) / 8, "float32")
    run = functools.partial(value_and_gradient, name, temperature=0.3)
    assert_same_bits(run(x + 2**20), run(x))


def test_the_accumulator_is_wide():
    assert sb.log_softmax(np.zeros(70_000, np.float16))[0] == np.float16(-11.156)
    assert sb.softmax(as_dtype(np.zeros(1000), "bfloat16"), dtype="float32")[0] == np.float32(1e-3)


def test_dtype_sets_the_result_and_may_widen_the_maths(rng):
    x = logits(rng, (3, 9), "float16")
    for dtype in dtypes.FLOATS:
        wide = x.astype(dtypes.compute_dtype(dtype))
        y, gradient = value_and_gradient("softmax", x, dtype=dtype)
        assert_same_bits(y, as_dtype(sb.softmax(wide), dtype))
        assert gradient.dtype == x.dtype
    assert sb.softmax(torch.ones(2), dtype=torch.float16).dtype == torch.float16
    with pytest.raises(ValueError, match="no float64 while x64 is off"):
        sb.softmax(jax.numpy.ones(2), dtype="float64")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("junk", [np.nan, np.inf, -np.inf, 3e38])
def test_masked_positions_give_nothing_whatever_they_hold(name, junk):
    mask = np.array([[True, False, True], [False] * 3])
    x = np.where(mask, np.float32([1, 0, 2]), np.float32(junk))
    y, gradient = value_and_gradient(name, x, mask=mask)
    assert_same_bits((y, gradient), value_and_gradient(name, np.where(mask, x, 0), mask=mask))
    assert (y[1] == (-np.inf if name.startswith("log") else 0)).all()
    assert gradient[~mask].tolist() == [0] * 4
    assert np.isfinite(y[0] if name == "logsumexp" else y[mask]).all()


def test_infinities_and_nans():
    x = np.float32([[-np.inf, -np.inf], [np.nan, -np.inf], [np.inf, 0], [0, -np.inf]])
    y, gradient = value_and_gradient("softmax", x)
    assert_same_bits(y, np.float32([[0, 0], [np.nan] * 2, [np.nan] * 2, [1, 0]]))
    assert gradient[[0, 3]].tolist() == [[0, 0]] * 2
    assert_same_bits(sb.logsumexp(x), np.float32([-np.inf, np.nan, np.inf, 0]))
    assert_same_bits(sb.softmax(x[1], length=[1]), np.float32([np.nan, 0]))
    assert sb.softmax_backward(y[3], np.float32([1, np.nan])).tolist() == [0, 0]
    assert np.isnan(sb.softmax_backward(y[3], np.float32([np.nan, 1]))[0])


@pytest.mark.parametrize("backend", [REFERENCE, NATIVE, JAX], ids=str)
def test_empty_arrays(backend):
    x = backend.put(np.zeros((2, 0), np.float32))
    for axis in (0, 1):
        assert sb.softmax(x, axis, compiled=backend.compiled).shape == (2, 0)
    assert sb.logsumexp(x, compiled=backend.compiled).tolist() == [-np.inf] * 2


X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X.astype(int)}, TypeError, "x has dtype int64. Convert"),
        ({"x": X.astype(np.complex64)}, TypeError, "x has dtype complex64"),
        ({"x": [1.0]}, TypeError, "x is a list, not an array"),
        ({"x": np.float32(1)}, ValueError, "no axis -1"),
        ({"axis": 2}, ValueError, "no axis 2. Choose one from -2 to 1"),
        ({"axis": (0, 1)}, TypeError, "axis must be one integer"),
        ({"axis": True}, TypeError, "axis must be an integer"),
        ({"temperature": 0}, ValueError, "temperature must be in"),
        ({"temperature": -1.0}, ValueError, "temperature must be in"),
        ({"temperature": np.nan}, ValueError, "temperature must be in"),
        ({"temperature": 1e-60}, ValueError, "rounds to 0"),
        ({"dtype": "int32"}, ValueError, "dtype must be one of"),
        ({"mask": np.ones(2, bool)}, ValueError, r"shape \(2,\), which does not broadcast"),
        ({"mask": np.ones((1, 2, 3), bool)}, ValueError, "does not broadcast"),
        ({"mask": X}, TypeError, "must be bool"),
        ({"mask": torch.ones(3, dtype=bool)}, TypeError, "mask is an array of torch"),
        ({"length": [1, 4]}, ValueError, "length must be from 0 to 3, got 4"),
        ({"length": -1}, ValueError, "length must be from 0 to 3, got -1"),
        ({"length": 2**32}, ValueError, "out of range"),
        ({"length": 1.5}, TypeError, "Pass integers"),
        ({"length": [1, 1, 1]}, ValueError, "does not broadcast"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        sb.softmax(**{"x": X} | arguments)


def test_a_gradient_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"grad has shape \(3,\)"):
        sb.softmax_backward(X, X[0])


def test_bad_values_that_are_traced_make_their_row_nan():
    traced = jax.jit(lambda length, t: sb.softmax(JAX.put(X), length=length, temperature=t))
    assert_same_bits(traced(np.int32([4, 1]), 1.0), np.float32([[np.nan] * 3, [1, 0, 0]]))
    assert np.isnan(traced(np.int32([-1, 3]), 1.0)[0]).all()
    assert np.isnan(traced(np.int32([3, 3]), -1.0)).all()


def test_one_bool_as_the_mask_of_empty_rows():
    assert sb.softmax(np.zeros((2, 0), np.float32), mask=True).shape == (2, 0)
