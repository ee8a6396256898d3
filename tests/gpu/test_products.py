"""Products, and all that is built on them, give the bits of the eager target."""

import functools
import itertools

import numpy as np
import pytest
import torch

import samebits as sb
from samebits.arrays import dtypes
from samebits.functions import attention_blocks, linear_loss
from samebits.graph import chains
from samebits.targets import dispatch
from samebits.targets.triton import panels, plan, tiling
from samebits.targets.triton.assembly import launches_of

from support import REFERENCE, as_dtype, assert_same_bits, host, some, wild, with_gradients

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.fixture
def patch(monkeypatch):
    """Sets a constant, for calls that are prepared anew and then forgotten."""
    monkeypatch.setattr(dispatch, "_prepared", type(dispatch._prepared)())
    return monkeypatch.setattr


def normal(rng, dtype, *shapes):
    return [as_dtype(rng.normal(size=shape), dtype) for shape in shapes]


def check(gpu, f, *arrays, **options):
    """The result, for arrays that are on the device already."""
    expected = f(*map(host, arrays), **options, compiled=False)
    assert_same_bits(f(*arrays, **options), expected)
    return expected


def check_gradients(gpu, rng, f, *arrays, **options):
    leaves = [x.requires_grad_(x.is_floating_point()) for x in gpu.put(list(arrays))]
    y = f(*leaves, **options)
    (grad,) = normal(rng, dtypes.name_of(y.dtype), y.shape)
    y.backward(gpu.put(grad))
    actual = y, *(x.grad for x in leaves if x.requires_grad)
    assert_same_bits(actual, with_gradients(f, arrays, grad, REFERENCE, **options))


SIZES = [(1, 65, 33), (4, 64, 32), (5, 17, 31), (33, 33, 17), (40, 70, 3), (3, 15, 260)]
SIZES += [(2, 0, 3), (0, 3, 2), (1, 1, 1)]
EDGES = [(m, k, 2 * m - 1) for m in (2, 15, 16, 17, 31, 32, 64) for k in (1, 16, 31, 32, 63, 129)]


@pytest.mark.parametrize("size", some(SIZES + EDGES, SIZES), ids=str)
def test_sizes_around_the_edges_of_tiles(gpu, rng, size):
    m, k, n = size
    check(gpu, sb.linear, *gpu.put(normal(rng, "float32", (m, k), (n, k), (n,))))


@pytest.mark.parametrize("size", [(40, 24, 48), (65, 17, 70), (129, 20, 132)], ids=str)
@pytest.mark.parametrize("dtype", some(["float32", "bfloat16"], ["bfloat16"]))
def test_large_tiles_and_panels_in_every_layout(gpu, rng, patch, size, dtype):
    patch(tiling, "_PROGRAMS", 1)
    patch(panels, "_WORTH_A_COPY", 0)
    m, k, n = size
    a, b = normal(rng, dtype, (m, k), (k, n))
    expected = sb.matmul(a, b, dtype="float32", compiled=False)
    both = ([x, x.T.contiguous().T] for x in gpu.put((a, b)))
    for left, right in itertools.product(*both):
        assert_same_bits(sb.matmul(left, right, dtype="float32"), expected)


def test_a_panel_of_batches_and_of_a_later_chain(gpu, rng, patch):
    patch(panels, "_WORTH_A_COPY", 0)
    patch(chains, "CHAIN", 12)
    a, b = gpu.put(normal(rng, "float16", (2, 18, 29), (2, 20, 29)))
    check(gpu, sb.matmul, a, b.mT)


def test_many_small_matrices(gpu, rng, patch):
    patch(tiling, "_MANY_MATRICES", 64)
    check(gpu, sb.matmul, *gpu.put(normal(rng, "float32", (7, 10, 3, 17), (7, 10, 17, 2))))


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
def test_special_terms(gpu, rng, dtype):
    a, b, bias = (wild(rng, shape, dtype, 0.004) for shape in [(20, 19), (24, 19), 24])
    assert np.isnan(check(gpu, sb.linear, *gpu.put((a, b, bias)))).any()


@pytest.mark.parametrize("terms", [5, 20])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_only_a_finished_sum_is_flushed(gpu, rng, dtype, terms):
    a, b = normal(rng, dtype, (9, terms), (terms, 9))
    y = check(gpu, sb.matmul, *gpu.put((a * np.finfo(dtype).tiny, b / 2)))
    assert 0.1 < (y == 0).mean() < 0.9


@pytest.mark.parametrize("terms", [2, 16])
def test_a_step_is_rounded_once(gpu, terms):
    """The sum lies so little below a tie that float64 takes it for one."""
    a, b = np.zeros((2, terms), np.float32)
    a[:2], b[:2] = (1 + 2**-23, 1 + 2**-23), (1, 2**-24 - 2**-47)
    assert sb.matmul(*gpu.put((a, b))).item() == 1 + 2**-23


VIEWS = {
    "offset": lambda x: x[:, 1:21, 1:21],
    "aligned": lambda x: x[:, 8:24, 8:24],
    "stepped": lambda x: x[:, ::2, ::2],
    "permuted": lambda x: x.permute(1, 2, 0)[:2, :3],
    "repeated": lambda x: x[:1, :1, :17].expand(2, 17, 17),
}


@pytest.mark.parametrize("view", VIEWS)
def test_strides(gpu, rng, view):
    check(gpu, sb.matmul, *map(VIEWS[view], gpu.put(normal(rng, "bfloat16", *[(3, 32, 32)] * 2))))


def test_one_layout_at_two_alignments(gpu, rng):
    (flat,), indices = gpu.put(normal(rng, "float32", 70)), gpu.put(np.int64([3, 0]))
    for offset in (0, 1):
        x = flat[offset : offset + 64].view(1, 4, 16)
        check(gpu, sb.linear, x, x[0], x[0, 0, :4])
        check(gpu, sb.embedding, x[0], indices)
        check(gpu, lambda x, m, **k: sb.attention(x, x, x, mask=m, **k), x.mT, x[0, 0])


@pytest.mark.full
def test_offsets_past_32_bits(gpu, rng):
    x = torch.empty(2**31 + 64, dtype=torch.float16, device=gpu.device)
    x = x.as_strided((17, 16), (2**27, 1)).copy_(gpu.put(*normal(rng, "float16", (17, 16))))
    for a, b in (x, x.T), (x.T, x):
        expected = sb.matmul(a.contiguous().cpu(), b.contiguous().cpu(), compiled=False)
        assert_same_bits(sb.matmul(a, b), expected)


@pytest.mark.parametrize("dtype", some(dtypes.FLOATS, ["bfloat16", "float64"]))
def test_linear_and_its_gradients_across_chains(gpu, rng, patch, dtype):
    patch(chains, "CHAIN", 18)
    check_gradients(gpu, rng, sb.linear, *normal(rng, dtype, (2, 10, 40), (8, 40), 8))


@pytest.mark.parametrize(
    "shapes", [[(2, 1, 5, 7), (3, 7, 4)], [(7,), (2, 7, 3)], [(3, 0), (0, 2)]], ids=str
)
def test_matmul_and_its_gradients(gpu, rng, shapes):
    check_gradients(gpu, rng, sb.matmul, *normal(rng, "float16", *shapes))


CONVOLUTIONS = {
    "padded": ((2, 3, 6, 8), (4, 3, 3, 3), {"padding": 1}),
    "strided": ((2, 4, 9), (6, 2, 3), {"stride": 2, "dilation": 3, "padding": 2, "groups": 2}),
    "pointwise": ((2, 20, 2, 4), (24, 20, 1, 1), {}),
    "depthwise": ((3, 5, 4, 3), (3, 1, 3, 3, 3), {"padding": "same", "groups": 3}),
    "skipping": ((1, 3, 8, 1), (4, 3, 1, 1), {"stride": 2}),
}


@pytest.mark.parametrize("dtype", some(dtypes.FLOATS, ["float32"]))
@pytest.mark.parametrize("kind", some(CONVOLUTIONS, ["padded", "strided", "pointwise"]))
def test_conv_and_its_gradients(gpu, rng, kind, dtype):
    x, weight, options = CONVOLUTIONS[kind]
    check_gradients(gpu, rng, sb.conv, *normal(rng, dtype, x, weight, weight[0]), **options)


@pytest.mark.parametrize(
    ("table", "count", "dtype"),
    [
        ((9, 136), 17, "bfloat16"),
        ((130, 3), 260, "float32"),
        ((3, 4), 16, "float64"),
        ((3, 5), 1, "float16"),
        ((3, 5), 0, "float32"),
    ],
    ids=str,
)
def test_embedding_and_its_gradient(gpu, rng, patch, table, count, dtype):
    patch(chains, "CHAIN", 3)
    indices = rng.integers(0, table[0], count)
    check_gradients(gpu, rng, sb.embedding, wild(rng, table, dtype, 0.1), indices)


def test_an_index_out_of_range_gives_nan_and_no_gradient(gpu, monkeypatch):
    monkeypatch.setattr(type(sb.functions.embedding._EMBEDDING), "check_positions", lambda *_: None)
    table = torch.ones(2, 3, device=gpu.device, requires_grad=True)
    y = sb.embedding(table, gpu.put(np.int64([1, -1, 2, 1])))
    y.backward(torch.ones_like(y))
    assert y.isnan().sum(1).tolist() == [0, 3, 3, 0]
    assert table.grad.tolist() == [[0] * 3, [2] * 3]


def attention(q, k, v, mask=None, **options):
    return sb.attention(q, k, v, mask=mask, **options)


@pytest.mark.parametrize("dtype", some(dtypes.FLOATS, ["bfloat16"]))
def test_causal_attention_in_blocks_and_its_gradients(gpu, rng, patch, dtype):
    patch(attention_blocks, "_AT_ONCE", attention_blocks._Sizes(6, 6, 9))
    arrays = normal(rng, dtype, (2, 10, 8), (1, 12, 8), (1, 12, 3))
    check_gradients(gpu, rng, attention, *arrays, causal=True)


def test_a_mask_whose_blocks_are_not_aligned(gpu, rng, patch):
    patch(attention_blocks, "_AT_ONCE", attention_blocks._Sizes(8, 8, 2))
    arrays = normal(rng, "float32", (1, 2, 2), (1, 4, 2), (1, 4, 2), (2, 4))
    check_gradients(gpu, rng, attention, *arrays, scale=0.3)


@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize("dtype", some(["float32", "float64"], ["float32"]))
def test_a_hidden_key_may_hold_anything(gpu, rng, queries, dtype):
    q, k, v = normal(rng, dtype, (1, queries, 4), (1, 17, 4), (1, 17, 4))
    k[0, 3], v[0, 3], v[0, 9, 0] = np.nan, np.nan, np.inf
    y = check(gpu, attention, *gpu.put((q, k, v, np.arange(17) != 3)))
    assert np.isfinite(y[..., 1:]).all()


@pytest.mark.parametrize("dtype", some(dtypes.FLOATS, ["float16"]))
def test_linear_cross_entropy_in_blocks_and_its_gradients(gpu, rng, patch, dtype):
    patch(linear_loss, "_LOGITS", 1)
    patch(linear_loss, "_FEWEST", 8)
    x, weight = normal(rng, dtype, (10, 6), (13, 6))
    labels = np.int64([-100, *rng.integers(0, 13, 9)])
    check_gradients(gpu, rng, sb.linear_cross_entropy, x, weight, labels, label_smoothing=0.1)


def test_scratches_are_not_uploaded(monkeypatch):
    sizes, words, x = [], plan.Plan.words, torch.zeros(2, 64, 8)
    monkeypatch.setattr(
        plan.Plan, "words", lambda p, *a: sizes.append(p.table_size) or words(p, *a)
    )
    launches_of(lambda: sb.vjp(functools.partial(attention, causal=True), x, x, x)[1](x))
    assert sizes == [0, 0]


def test_new_lengths_need_no_new_kernel():
    def kernels(m, k, n):
        return launches_of(lambda: sb.linear(torch.empty(m, k), torch.empty(n, k)))

    assert kernels(4096, 768, 2304) == kernels(5001, 1024, 4104)


@needs_a_gpu
@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [
        ([(2100, 259), (2050, 259), 2050], "float32"),
        ([(1024, 520), (1032, 520), 1032], "bfloat16"),
        ([(3, 1031), (700, 1031), 700], "float16"),
        ([(500, 300), (520, 300), 520], "float64"),
    ],
    ids=str,
)
def test_large_products(rng, shapes, dtype):
    x, weight, bias = (torch.randn(x, device="cuda").to(getattr(torch, dtype)) for x in shapes)
    expected = sb.linear(x, weight, bias, compiled=False)
    for a, b in itertools.product(*([y, y.T.contiguous().T] for y in (x, weight))):
        assert_same_bits(sb.linear(a, b, bias), expected)


@needs_a_gpu
def test_whole_chains_and_many_indices(rng):
    """NumPy's `cumsum` and `add.at` add in order."""
    (rows,) = normal(rng, "float32", (150_000, 40))
    indices = rng.integers(0, 5000, len(rows)) * (rng.random(len(rows)) < 0.4)

    def in_chains(x):
        return sum(
            np.cumsum(x[i : i + chains.CHAIN], 0)[-1] for i in range(0, len(x), chains.CHAIN)
        )

    on_gpu, table = torch.from_numpy(rows).cuda(), np.zeros((5000, 40), np.float32)
    assert_same_bits(sb.matmul(torch.ones_like(on_gpu[:, 0]), on_gpu), in_chains(rows))
    leaf = torch.from_numpy(table).cuda().requires_grad_()
    sb.embedding(leaf, torch.from_numpy(indices).cuda()).backward(on_gpu)
    np.add.at(table, indices, rows)
    table[0] = in_chains(rows[indices == 0])
    assert_same_bits(leaf.grad, table)
