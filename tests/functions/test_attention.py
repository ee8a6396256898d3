"""A query's result depends on nothing but what it sees."""

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import samebits as sb
from samebits.functions import attention_blocks
from samebits.graph import chains
from samebits.targets import dispatch

import oracles
from support import (
    HOSTS,
    NATIVE,
    REFERENCE,
    STRICT,
    as_dtype,
    assert_same_bits,
    some,
    threads,
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # Forward mode uses it.


def arrays(rng, queries, keys, heads=(4, 2), batch=(2,), dtype="float32", widths=(8, 5)):
    """q, k, v and a gradient."""
    shapes = zip(
        (*heads, *heads[::-1]), (queries, keys, keys, queries), np.repeat(widths, 2), strict=True
    )
    return [as_dtype(rng.normal(size=(*batch, *shape)), dtype) for shape in shapes]


def attend(q, k, v, mask=None, **options):
    return sb.attention(q, k, v, mask=mask, **options)


def unfused(q, k, v, mask=None, causal=False, scale=None):
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if mask is not None:
        scores = scores.masked_fill(~mask, -np.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        seen = torch.ones(scores.shape[-2:], dtype=bool).tril(k.shape[-2] - q.shape[-2])
        scores = scores.masked_fill(~seen, -np.inf)
    is_empty = (scores == -np.inf).all(-1, keepdim=True)
    return (scores.masked_fill(is_empty, 0).softmax(-1) * ~is_empty) @ v


def assert_near_float64(actual, given, grad, **options):
    given = [torch.tensor(x if x.dtype == bool else np.float64(x)) for x in given]
    floats = [x.requires_grad_() for x in given if x.dtype != torch.bool]
    y = unfused(*given, **options)
    exact = y.detach(), *torch.autograd.grad(y, floats, torch.tensor(np.float64(grad)))
    for ours, theirs in zip(actual, exact, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 2e-5)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(attention_blocks, "_IN_CACHE", attention_blocks._Sizes(6, 6, 4))
    monkeypatch.setattr(attention_blocks, "_AT_ONCE", attention_blocks._Sizes(7, 7, 16))
    monkeypatch.setattr(dispatch, "_prepared", type(dispatch._prepared)())


@sb.function
def weights_of(scores, seen):
    scores = sb.ops.where(seen, scores * 0.3, -np.inf)
    return sb.ops.exp(scores - sb.ops.max(scores))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_weights_and_the_weighted_values_are_chains_over_the_keys(rng, dtype):
    q, k, v, _ = arrays(rng, 150, 170, (1, 1), (), dtype)
    weights = weights_of(oracles.product(q, k.mT, dtype=np.float32), np.tri(150, 170, 20, bool))
    sums, total = (
        oracles.product(weights, x) for x in (np.float32(v), np.ones((170, 1), np.float32))
    )
    assert_same_bits(sb.attention(q, k, v, causal=True, scale=0.3), as_dtype(sums / total, dtype))


@pytest.mark.parametrize("dtype", some(["float32", "bfloat16", "float16", "float64"], ["bfloat16"]))
def test_every_host(rng, dtype):
    *given, grad = arrays(rng, 5, 7, dtype=dtype)
    given.append(as_dtype(np.where(rng.random((4, 1, 7)) < 0.3, -np.inf, rng.random(7)), dtype))
    expected = with_gradients(attend, given, grad, causal=True)
    for backend in (backend for backend in (*HOSTS, STRICT) if backend.has(dtype)):
        assert_same_bits(
            with_gradients(attend, given, grad, backend, causal=True), expected, backend
        )


@settings(max_examples=settings().max_examples // 2)
@given(st.data(), st.integers(0, 9), st.integers(0, 9), st.booleans(), st.integers(0, 99))
def test_any_shapes_and_masks_against_float64(data, queries, keys, causal, seed):
    rng, heads = np.random.default_rng(seed), data.draw(st.sampled_from([(1, 1), (2, 2), (6, 2)]))
    *given, grad = arrays(rng, queries, keys, heads)
    shared = data.draw(st.sampled_from([(), (), (0,), (1, 2)]))
    given = [x[0] if i in shared else x for i, x in enumerate(given)]
    shape = [data.draw(st.sampled_from([n, 1])) for n in (2, heads[0], queries, keys)]
    mask = np.asarray(rng.normal(size=shape[data.draw(st.integers(0, 4)) :]), np.float32)
    given += data.draw(st.sampled_from([[], [mask], [np.asarray(mask > -0.5)]]))
    actual = with_gradients(attend, given, grad, causal=causal)
    assert_same_bits(with_gradients(attend, given, grad, REFERENCE, causal=causal), actual)
    assert_near_float64(actual, given, grad, causal=causal)


@pytest.mark.parametrize(("queries", "keys"), [(19, 19), (9, 21), (21, 9)])
@pytest.mark.parametrize("chain", some([65_536, 10], [10]))
def test_blocks_change_no_bit(rng, request, monkeypatch, queries, keys, chain):
    *given, grad = arrays(rng, queries, keys)
    given.append(np.float32(rng.normal(size=(queries, keys))))
    monkeypatch.setattr(chains, "CHAIN", chain)
    monkeypatch.setattr(dispatch, "_prepared", type(dispatch._prepared)())
    whole = with_gradients(attend, given, grad, causal=True, scale=0.4)
    assert_near_float64(whole, given, grad, causal=True, scale=0.4)
    request.getfixturevalue("small_blocks")
    for backend in (NATIVE, REFERENCE):
        assert_same_bits(
            with_gradients(attend, given, grad, backend, causal=True, scale=0.4), whole
        )


@pytest.mark.parametrize("heads", [(4, 4), (4, 1)])
def test_any_number_of_threads_and_any_strides(rng, monkeypatch, heads):
    *given, grad = arrays(rng, 300, 330, heads, (), widths=(32, 32))
    with threads(1, monkeypatch):
        expected = with_gradients(attend, given, grad, causal=True)
    assert_near_float64(expected, given, grad, causal=True)
    for count, order in (2, (1, 0, 2)), (3, (2, 1, 0)):
        *moved, other = (x.transpose(order).copy().transpose(order) for x in (*given, grad))
        with threads(count, monkeypatch):
            y, pullback = sb.vjp(sb.attention, *moved, causal=True)
            assert_same_bits([y, *pullback(other)], expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_query_is_the_same_alone_padded_and_from_a_cache(rng, dtype):
    q, k, v, _ = arrays(rng, 140, 140, dtype=dtype, widths=(16, 16))
    y = sb.attention(q, k, v, causal=True)
    assert_same_bits(sb.attention(q[1, 2:3], k[1, 1:], v[1, 1:], causal=True), y[1, 2:3])
    for begin, end in (0, 1), (16, 17), (30, 37), (139, 140):
        step = sb.attention(q[..., begin:end, :], k[..., :end, :], v[..., :end, :], causal=True)
        assert_same_bits(step, y[..., begin:end, :])
    padded = [
        np.pad(x, [(0, 0), (0, 0), (13, 40), (0, 0)], constant_values=np.nan) for x in (q, k, v)
    ]
    mask = np.pad(np.ones(140, bool), (13, 40))
    assert_same_bits(sb.attention(*padded, mask=mask, causal=True)[..., 13:-40, :], y)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("queries", [2, 20])
def test_what_a_mask_hides_changes_nothing(rng, compiled, queries):
    q, k, v, grad = arrays(rng, queries, 30, widths=(8, 20))
    mask = rng.random((queries, 30)) < 0.7
    mask[1], mask[:, [0, 7]] = False, False

    def results():
        y, pullback = sb.vjp(sb.attention, q, k, v, mask=mask, compiled=compiled)
        return y, *pullback(grad)

    y, dq, dk, dv = expected = results()
    assert not any(x.any() for x in (y[..., 1, :], dq[..., 1, :], dk[..., 7, :], dv[..., 7, :]))
    k[..., 0, :] = v[..., 7, :] = q[..., 1, :] = grad[..., 1, :] = np.nan
    v[..., 0, :], k[..., 7, :] = np.inf, -np.inf
    assert_same_bits(results(), expected)
    mask[:, 3] = np.arange(queries) == 0
    y, v[..., 3, 2] = results()[0], np.inf
    y[..., 0, 2] = np.inf  # It reaches the one query that sees it, and there one column.
    assert_same_bits(results()[0], y)


def test_a_heads_mask_has_the_same_gradient_alone(rng):
    given = [*arrays(rng, 40, 40, (2, 2), (3,)), np.float32(rng.normal(size=(2, 1, 1)))]
    both, one = (
        with_gradients(attend, [q, k, v, mask], grad)[-1]
        for q, k, v, grad, mask in (given, [x[..., 1:, :, :] for x in given])
    )
    assert_same_bits(one, both[1:])


def test_vmap_over_the_scale_and_the_keys(rng):
    q, k, v, _ = map(torch.tensor, arrays(rng, 5, 7))
    scales = torch.tensor([0.5, 2.0])

    def gradient(k, scale):
        return torch.func.grad(lambda q: sb.sum(sb.attention(q, k, v, scale=scale)))(q)

    expected = [gradient(*each) for each in zip(k, scales, strict=True)]
    assert_same_bits(torch.func.vmap(gradient)(k, scales), torch.stack(expected))


@pytest.mark.parametrize(
    "f", [lambda x: sb.attention(x, x, x), lambda x: sb.linear_cross_entropy(x[0], x[0], [0, 1])]
)
def test_other_derivatives_are_refused(f):
    x = torch.ones(1, 2, 3)
    with pytest.raises(TypeError, match="first derivatives in reverse mode only"):
        torch.func.jvp(f, (x,), (x,))
    with pytest.raises(TypeError, match="first derivatives in reverse mode only"):
        torch.func.jacrev(torch.func.jacrev(f))(x)
    (grad,) = torch.autograd.grad(f(x.requires_grad_()).sum(), x, create_graph=True)
    with pytest.raises(TypeError, match="first derivatives in reverse mode only"):
        grad.sum().backward()


MISTAKES = [
    ((4, 8), (2, 4, 8), (2, 4, 8), None, ValueError, r"q has shape \(4, 8\)"),
    ((2, 4, 8), (2, 4, 7), (2, 4, 8), None, ValueError, "one width"),
    ((2, 4, 8), (2, 4, 8), (2, 5, 8), None, ValueError, "same heads and length"),
    ((3, 4, 8), (2, 4, 8), (2, 4, 8), None, ValueError, "3 heads, which the 2"),
    ((2, 2, 4, 8), (3, 2, 4, 8), (3, 2, 4, 8), None, ValueError, "does not broadcast"),
    ((2, 4, 8), (2, 5, 8), (2, 5, 8), np.ones((2, 5), bool), ValueError, r"\[batch, 1, 1, keys\]"),
    ((2, 4, 8), (2, 5, 8), (2, 5, 8), np.ones(5, int), TypeError, "mask != 0"),
]


@pytest.mark.parametrize(
    ("q", "k", "v", "mask", "error", "message"), MISTAKES, ids=[x[-1] for x in MISTAKES]
)
def test_mistakes(q, k, v, mask, error, message):
    with pytest.raises(error, match=message):
        sb.attention(*(np.ones(shape, np.float32) for shape in (q, k, v)), mask=mask)


@pytest.mark.parametrize(
    ("inputs", "masks", "dtype"),
    [("float64", "float64", None), ("bfloat16", "bfloat16", None), ("float32", *["float64"] * 2)],
)
def test_a_mask_from_the_host_keeps_its_digits(rng, inputs, masks, dtype):
    x, mask = as_dtype(rng.normal(size=(1, 3, 4)), inputs), as_dtype(rng.normal(size=(3, 3)), masks)
    expected = sb.attention(x, x, x, mask=mask, dtype=dtype)
    for form in mask, mask.view(np.memmap), mask.tolist():
        for q in x, HOSTS[-1].put(x):
            assert_same_bits(sb.attention(q, q, q, mask=form, dtype=dtype), expected)


def test_a_float64_mask_needs_no_x64(rng):
    x, mask = rng.normal(size=(1, 3, 4)).astype(np.float32), rng.normal(size=(3, 3))
    found = sb.attention(jax.numpy.asarray(x), x, x, mask=mask)
    assert_same_bits(found, sb.attention(x, x, x, mask=mask))
