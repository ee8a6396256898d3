"""matmul, linear and embedding have the bits of a plain loop, in any size and layout."""

import functools
import itertools
import re

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

import samebits as sb
from samebits.arrays import dtypes
from samebits.graph import chains
from samebits.targets import dispatch, machine
from samebits.targets.llvm import chains as tiles
from samebits.targets.llvm import ir, products

import oracles
from support import (
    HOSTS,
    NATIVE,
    REFERENCE,
    STRICT,
    any_bits,
    as_dtype,
    assert_same_bits,
    edges,
    flushing,
    some,
    threads,
    wild,
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # Forward mode uses it.


def normal(rng, shape, dtype="float32"):
    return as_dtype(rng.normal(size=shape), dtype)


def steps(rng, dtype, count=6000):
    """a, b and c that cancel, tie, underflow and overflow."""
    info, layout = np.finfo(dtype), dtypes.FORMATS[dtype]
    with np.errstate(all="ignore"):
        few = [np.ldexp(rng.integers(-4096, 4096, count) * 1.0, -12) + 2 for _ in "ab"]
        sparse = [
            1
            + np.ldexp(1.0, -rng.integers(1, layout.fraction_bits + 1, count))
            * rng.choice([-1, 1], count)
            for _ in "ab"
        ]
        a, b = np.concatenate([few, sparse, rng.normal(size=(2, count))], axis=1)
        near = rng.choice(
            [0, layout.min_exponent, layout.min_exponent - layout.fraction_bits, layout.bias],
            a.size,
        )
        exponent = near + rng.integers(-4, 4, a.size)
        a, b = (
            np.ldexp(a, exponent // 2).astype(dtype),
            np.ldexp(b, -(-exponent // 2)).astype(dtype),
        )
        shift = rng.choice([0, 1, -1, 2, -2], a.size) * layout.fraction_bits + rng.integers(
            -2, 3, a.size
        )
        c = np.ldexp(rng.choice([-1, 1, 1 + info.eps, -1 - info.eps], a.size), exponent + shift)
        c = np.where(rng.random(a.size) < 0.3, -(a * b), c).astype(dtype)
    odd = np.array(list(itertools.product(edges(dtype), repeat=3))).T
    return np.concatenate([[a, b, c], odd, any_bits(rng, 3 * count, dtype).reshape(3, -1)], axis=1)


@pytest.mark.parametrize("dtype", dtypes.WIDE)
@pytest.mark.parametrize("backend", HOSTS[:3], ids=str)
def test_each_step_rounds_once_and_keeps_subnormals(rng, dtype, backend):
    a, b, c = steps(rng, dtype)
    step, tiny = oracles.fma_of_c(a, b, c), np.finfo(dtype).tiny
    assert_same_bits(oracles.fma(a, b, c), step)
    assert ((abs(step) > 0) & (abs(step) < tiny)).sum() > 3000
    # A last term lifts each subnormal sum to where all its bits show.
    lift = np.where(abs(step) < tiny, np.copysign(tiny, step), 0).astype(dtype)
    one = np.ones_like(a)
    left, right = np.stack([c, a, lift], 1)[:, None], np.stack([one, b, one], 1)[..., None]
    expected = oracles.product(left, right)
    with flushing():
        actual = sb.matmul(*backend.put([left, right]), compiled=backend.compiled)
    assert_same_bits(actual, expected)


ROWS, COLUMNS = [1, 2, 3, 4, 5, 8, 9, 47, 48, 49, 97], [1, 3, 4, 8, 15, 16, 17, 33, 48, 49, 64, 65]
LAYOUTS = [
    np.ascontiguousarray,
    np.asfortranarray,
    lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    lambda x: np.repeat(np.repeat(x, 3, axis=0), 3, axis=1)[::-1, ::-1].copy()[::-3, ::-3],
]


def awkward(rng, shape, dtype):
    """Ordinary numbers, but for some lines of subnormal, infinite and NaN terms."""
    x = normal(rng, shape, dtype)
    x[2::7] = wild(rng, x[2::7].shape, dtype, 0.3 / shape[1])
    x[4::11] = as_dtype(
        rng.normal(size=x[4::11].shape) * np.finfo(oracles.wide(x).dtype).tiny ** 0.5 / 4, dtype
    )
    return x


@functools.cache
def worked_out(dtype, terms):
    rng = np.random.default_rng(terms)
    a, b, bias = (
        awkward(rng, (97, 600), dtype),
        awkward(rng, (65, 600), dtype),
        wild(rng, 65, dtype),
    )
    return a[:, :terms], b[:, :terms], bias, oracles.product(a[:, :terms], b[:, :terms].T, bias)


def assert_edges(dtype, lengths, layouts, sizes):
    for i, (m, n) in enumerate(sizes):
        a, b, bias, expected = worked_out(dtype, lengths[i % len(lengths)])
        left, right = layouts[i // len(lengths) % len(layouts)]
        actual = sb.linear(left(a[:m]), right(b[:n]), bias[:n])
        assert_same_bits(actual, expected[:m, :n], f"{m} by {n}, case {i}:")


@pytest.mark.parametrize("dtype", some(dtypes.FLOATS, ["float32", "bfloat16"]))
def test_sizes_around_every_edge_in_every_layout(dtype, full):
    sizes = list(itertools.product(ROWS, COLUMNS)) * (7 if full else 1)
    lengths = [0, 1, 15, 16, 17, 33, 385] if dtype == "float64" else [0, 1, 15, 16, 17, 384, 385]
    assert_edges(dtype, lengths, list(itertools.product(LAYOUTS, repeat=2)), sizes)


@pytest.mark.parametrize("dtype", some(dtypes.FLOATS, ["float32"]))
@pytest.mark.usefixtures("each_machine")
def test_every_machine(dtype):
    layouts = list(itertools.product(LAYOUTS[:2], repeat=2))
    assert_edges(dtype, [33], layouts, [(m, n) for m in (1, 53) for n in (3, 30, 41, 65)])


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
@pytest.mark.parametrize("backend", [*HOSTS, STRICT], ids=str)
def test_linear_and_its_gradients(rng, dtype, backend):
    if not backend.has(dtype):
        return
    x, w, grad = (
        awkward(rng, (12, 9), dtype),
        awkward(rng, (19, 9), dtype),
        normal(rng, (12, 19), dtype),
    )
    arrays = [x.reshape(3, 4, 9), w, bias := normal(rng, 19, dtype)]
    y, dx = oracles.product(x, w.T, bias), oracles.product(grad, w)
    expected = y.reshape(3, 4, 19), dx.reshape(3, 4, 9), oracles.product(grad.T, x), sb.sum(grad, 0)
    assert_same_bits(with_gradients(sb.linear, arrays, grad.reshape(3, 4, 19), backend), expected)


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_any_number_of_threads_and_many_blocks(rng, monkeypatch, count):
    for shapes in (
        [(1100, 400), (400, 800)],
        [(1, 600), (600, 4200)],
        [(3, 4200), (4200, 40)],
        [(900, 3, 5), (900, 5, 6)],
    ):
        a, b = (normal(rng, shape) for shape in shapes)
        with threads(count, monkeypatch):
            y, other = sb.matmul(a, b), sb.matmul(*map(torch.from_numpy, (a, b)))
        rows = np.unique(rng.integers(a.shape[-2], size=9))
        assert_same_bits(y[..., rows, :], oracles.product(a[..., rows, :], b))
        assert_same_bits(other, y)
        np.testing.assert_allclose(y, a @ b, atol=1e-3)


@pytest.mark.parametrize("terms", [65_535, 65_536, 65_537, 140_000])
def test_a_chain_ends_after_65536_terms(rng, terms):
    a, b, bias = normal(rng, (9, terms)), normal(rng, (2, terms)), normal(rng, 2)
    sums = [
        oracles.dot(a[8, i : i + 65_536], b[1, i : i + 65_536]) for i in range(0, terms, 65_536)
    ]
    assert_same_bits(sb.linear(a, b, bias)[8, 1], np.cumsum([*sums, bias[1]])[-1])


def test_a_long_sum_does_not_stall():
    ones = np.broadcast_to(np.float32(1), 2**24 + 2**17)
    assert sb.matmul(ones, ones) == ones.size


@pytest.fixture
def short_chains(monkeypatch):
    monkeypatch.setattr(chains, "CHAIN", 8)
    monkeypatch.setattr(dispatch, "_prepared", type(dispatch._prepared)())
    return 8


@pytest.mark.parametrize("backend", [REFERENCE, NATIVE], ids=str)
def test_chains_are_added_first_to_last_and_then_the_bias(rng, short_chains, backend):
    x, w, grad = normal(rng, (21, 29)), normal(rng, (17, 29)), normal(rng, (21, 17))
    bias = normal(rng, 17)
    cut = functools.partial(oracles.product, length=short_chains)
    apart = np.repeat(x.reshape(3, 7, 29), 2, axis=0)[::2]  # A chain then ends within an axis.
    y, dx, dw, _ = with_gradients(sb.linear, [x, w, bias], grad, backend)
    assert_same_bits([y, dx, dw], [cut(x, w.T, bias), cut(grad, w), cut(grad.T, x)])
    pullback = sb.vjp(sb.linear, apart, w, compiled=backend.compiled)[1]
    assert_same_bits(pullback(grad.reshape(3, 7, 17))[1], dw)


@pytest.mark.parametrize(
    ("own", "wanted"),
    [
        ("bfloat16", "float32"),
        ("float32", "float16"),
        ("float32", "float64"),
        ("float64", "float32"),
    ],
)
def test_dtype_is_that_of_the_result_and_the_gradients_keep_theirs(rng, own, wanted):
    a, b, grad = (
        awkward(rng, (13, 9), own),
        awkward(rng, (5, 9), own).T,
        normal(rng, (13, 5), wanted),
    )
    compute = functools.partial(as_dtype, dtype=dtypes.compute_dtype(own, wanted))

    def expected(a, b, dtype):
        exact = oracles.product(compute(a), compute(b))
        return sb.sum(exact[None], 0, dtype=dtype)  # Rounds as every function does.

    for backend in (REFERENCE, NATIVE):
        actual = with_gradients(sb.matmul, [a, b], grad, backend, dtype=wanted)
        wanted_bits = expected(a, b, wanted), expected(grad, b.T, own), expected(a.T, grad, own)
        assert_same_bits(actual, wanted_bits)


LENGTHS = st.sampled_from([0, 1, 2, 5, 18])


@given(st.data(), LENGTHS, st.integers(0, 99))
def test_numpys_rules_for_batches_and_vectors(data, k, seed):
    rng, shapes = np.random.default_rng(seed), []
    batch = data.draw(st.lists(st.integers(0, 3), max_size=3))
    for matrix in (data.draw(LENGTHS), k), (k, data.draw(LENGTHS)):
        own = [data.draw(st.sampled_from([n, 1])) for n in batch][data.draw(st.integers(0, 3)) :]
        shapes.append(data.draw(st.sampled_from([(*own, *matrix), (*own, *matrix), (k,)])))
    a, b = (rng.integers(-9, 9, shape).astype(np.float32) for shape in shapes)
    grad = np.asarray(rng.integers(-9, 9, (a @ b).shape), np.float32)
    y, pullback = torch.func.vjp(torch.matmul, torch.tensor(a), torch.tensor(b))
    expected = [x + 0.0 for x in (y, *pullback(torch.tensor(grad)))]
    for backend in (REFERENCE, NATIVE):
        assert_same_bits(with_gradients(sb.matmul, [a, b], grad, backend), expected, shapes)


def test_a_shared_factors_gradient_is_one_chain_over_the_batch(rng):
    a, b, grad = normal(rng, (3, 2, 5, 7)), normal(rng, (2, 7, 4)), normal(rng, (3, 2, 5, 4))
    left, right = (x.swapaxes(0, 1).reshape(2, 15, -1) for x in (a, grad))
    assert_same_bits(sb.vjp(sb.matmul, a, b)[1](grad)[1], oracles.product(left.mT, right))


def test_zeros_on_either_side_change_nothing(rng):
    a, b = normal(rng, (9, 300)), normal(rng, (300, 20))
    padded = np.pad(a, [(0, 0), (13, 500)]), np.pad(b, [(13, 500), (0, 0)], "edge")
    assert_same_bits(sb.matmul(*padded), sb.matmul(a, b))


def test_the_callers_floating_point_mode_is_restored():
    x, is_flushing = np.ones((9, 9), np.float32), lambda: np.float32([2.0**-126]) / 2 == 0
    with flushing():
        sb.vjp(sb.embedding, sb.matmul(x, x), [1])[1](x[:1])
        assert is_flushing()


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
@pytest.mark.parametrize("backend", [*HOSTS, STRICT], ids=str)
def test_embedding_copies_rows_and_adds_their_gradients_in_order(rng, dtype, backend):
    if not backend.has(dtype):
        return
    table, indices = awkward(rng, (9, 19), dtype), rng.integers(0, 7, (4, 10))
    grad = awkward(rng, (40, 19), dtype)
    zeros = np.zeros(19, oracles.wide(grad).dtype)
    sums = [
        oracles.chain(((x, zeros + 1) for x in grad[indices.ravel() == i]), zeros) for i in range(9)
    ]
    expected = table[indices], oracles.finished(np.stack(sums), table.dtype)
    actual = with_gradients(sb.embedding, [table, indices], grad.reshape(4, 10, 19), backend)
    assert_same_bits(actual, expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_row_of_an_embedding_has_chains_of_its_own(rng, compiled, monkeypatch):
    length = 65_536 if compiled else 8
    monkeypatch.setattr(chains, "CHAIN", length)
    indices = (rng.random(3 * length + 21) < 0.2).astype(np.uint8)
    grad = normal(rng, (indices.size, 3))
    actual = sb.vjp(sb.embedding, np.ones((3, 3), np.float32), indices, compiled=compiled)[1](grad)[
        0
    ]
    for row in (0, 1):
        parts = np.split(own := grad[indices == row], range(length, len(own), length))
        assert_same_bits(actual[row], np.cumsum([np.cumsum(x, 0)[-1] for x in parts], 0)[-1])


@pytest.mark.parametrize("kind", dtypes.INTEGERS)
def test_embedding_takes_any_integers_shapes_and_strides(rng, kind):
    table = normal(rng, (5, 130), "bfloat16").T
    assert sb.embedding(table, []).shape == (0, 5)
    for indices in (
        np.array(127, kind),
        np.zeros((2, 0), kind),
        np.array([[3, 127, 0]] * 2, kind).T,
    ):
        assert_same_bits(sb.embedding(table, indices, dtype="float32"), np.float32(table[indices]))


def conv(x, w, b):
    return sb.conv(x, w, b, stride=2, padding=1)


CASES = {
    "matmul": (sb.matmul, [(2, 1, 3), (3, 2)]),
    "linear": (sb.linear, [(2, 3), (2, 3), (2,)]),
    "conv": (conv, [(1, 2, 4), (2, 2, 2), (2,)]),
    "embedding": (lambda table: sb.embedding(table, [2, 0, 2]), [(3, 2)]),
}


def doubles(shapes):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(x, dtype=torch.float64, generator=generator, requires_grad=True) for x in shapes
    ]


@pytest.mark.parametrize("name", CASES)
def test_forward_mode_and_higher_orders(name):
    f, shapes = CASES[name]
    checks = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(f, doubles(shapes), check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(f, doubles(shapes), check_fwd_over_rev=True, **checks)


def test_vmap_gives_each_samples_gradients(rng):
    x, w, table = (torch.tensor(normal(rng, shape)) for shape in [(3, 4, 5), (6, 5), (2, 7, 5)])
    indices = torch.tensor(rng.integers(7, size=(3, 4)))

    def gradients(x, indices, table):
        def loss(w, table):
            return sb.sum(sb.linear(sb.embedding(table, indices) * x, w, w[:, 0]) ** 2)

        return torch.func.grad(loss, (0, 1))(w, table)

    inner = torch.func.vmap(gradients, (None, None, 0))
    actual = torch.func.vmap(inner, (0, 0, None))(x, indices, table)
    for i, j in itertools.product(range(3), range(2)):
        assert_same_bits([each[i, j] for each in actual], gradients(x[i], indices[i], table[j]))


SHARED = {
    "linear": (sb.linear, [(2, 3), (4, 3), (4,)]),
    "conv": (conv, [(1, 2, 4), (2, 2, 2), (2,)]),
    "embedding": (sb.embedding, [(3, 2), (4,)]),
    "attention": (sb.attention, [(2, 3, 2), (1, 3, 2), (1, 3, 2)]),
    "loss": (sb.linear_cross_entropy, [(4, 2), (3, 2), (4,)]),
}


@pytest.mark.parametrize("name", SHARED)
def test_vmap_over_any_one_array_or_the_gradient(rng, name):
    f, shapes = SHARED[name]
    batches = [torch.tensor(normal(rng, (3, *shape))) for shape in shapes]
    floats = len(shapes) - (name in ("embedding", "loss"))
    batches[floats:] = [torch.tensor(rng.integers(3, size=x.shape)) for x in batches[floats:]]
    batches.append(torch.tensor(normal(rng, (3, *f(*(x[0] for x in batches)).shape))))

    def gradients(*given):
        return torch.func.vjp(lambda *x: f(*x, *given[floats:-1]), *given[:floats])[1](given[-1])

    for i in range(len(batches)):
        axes = tuple(0 if k == i else None for k in range(len(batches)))
        given = [x if k == i else x[0] for k, x in enumerate(batches)]
        actual = torch.func.vmap(gradients, axes)(*given)
        given[i] = given[i][2]
        assert_same_bits([x[2] for x in actual], gradients(*given), f"array {i}:")


def test_torch_compile_takes_all_of_them_in_one_graph_for_any_length(rng):
    def model(table, w, kernel, tokens):
        x = sb.conv(sb.embedding(table, tokens).mT, kernel, padding=[(2, 0)], groups=2).mT
        q = sb.linear(x, w, w[0]).unflatten(-1, (2, 2)).transpose(1, 2)
        x = sb.attention(q, q[:, :1], q[:, 1:], mask=(tokens > 0)[:, None, None], causal=True)
        return sb.linear_cross_entropy(sb.matmul(x.transpose(1, 2).flatten(2), w), table, tokens)

    def run(f, tokens):
        return (loss := f(*params, tokens)), torch.autograd.grad(loss, params[2])

    params = [torch.tensor(normal(rng, x)).requires_grad_() for x in [(9, 4), (4, 4), (4, 2, 3)]]
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for shape in (5, 7), (6, 11):
        tokens = torch.tensor(rng.integers(9, size=shape))
        torch._dynamo.mark_dynamic(tokens, (0, 1))
        assert_same_bits(run(compiled, tokens), run(model, tokens))
    assert counter.frame_count == 1


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


MISTAKES = [
    (lambda: sb.matmul(ones(2, 3), ones(4, 2)), ValueError, "a row of a has 3"),
    (lambda: sb.matmul(ones(2, 1), ones(4, 2)), ValueError, "a row of a has 1"),
    (lambda: sb.matmul(ones(2, 2, 3), ones(3, 3, 2)), ValueError, "the batch axes of the arrays"),
    (lambda: sb.matmul(ones(), ones(3)), ValueError, "a has no axes"),
    (
        lambda: sb.matmul(ones(3), ones(3, dtype=np.float16)),
        TypeError,
        "b has dtype float16, but a",
    ),
    (lambda: sb.matmul(ones(3, dtype=int), ones(3, dtype=int)), TypeError, "a has dtype int64"),
    (lambda: sb.matmul(ones(3), ones(3, dtype=bool)), TypeError, "b has dtype bool"),
    (lambda: sb.matmul(ones(3), ones(3), dtype="int32"), ValueError, "dtype must be one of"),
    (lambda: sb.matmul(ones(3), torch.ones(3)), TypeError, "one library"),
    (lambda: sb.linear(ones(2, 3), ones(3, 4)), ValueError, r"shape \[outputs, 3\]"),
    (lambda: sb.linear(ones(2, 3), ones(2, 4, 3)), ValueError, r"\[outputs, inputs\]"),
    (lambda: sb.linear(ones(2, 3), ones(4, 3), ones(1)), ValueError, "weight has 4 outputs"),
    (lambda: sb.linear(ones(2, 3), ones(4, 3), ones(2, 4)), ValueError, "one number for each"),
    (lambda: sb.embedding(ones(3, 2), [0, 3]), ValueError, "holds 3, but table has 3 rows"),
    (lambda: sb.embedding(ones(3, 2), [-1]), ValueError, "holds -1"),
    (lambda: sb.embedding(ones(3, 2), ones(2)), TypeError, "indices has dtype float32"),
    (lambda: sb.embedding(ones(2, dtype=int), ones(3, 2)), TypeError, "table of floats first"),
    (lambda: jax.jit(sb.conv)(ones(1, 3), ones(1, 1, 1), stride=2), TypeError, "static_argnames"),
    (lambda: sb.embedding(ones(3), [0]), ValueError, r"\[rows, width\]"),
    (lambda: sb.function(lambda x: sb.matmul(x, x))(ones(3)), TypeError, "Call it on arrays"),
]


@pytest.mark.parametrize(("call", "error", "message"), MISTAKES, ids=[x[2] for x in MISTAKES])
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "instruction"),
    [
        ("aarch64-unknown-linux-gnu", "generic", "", "fmla\tv"),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f", "vfmadd231ps"),
        ("x86_64-pc-windows-msvc", "haswell", "+avx,+avx2,+fma", "vfmadd231ps"),
    ],
)
def test_code_for_other_systems_has_vector_multiply_adds(triple, cpu, features, instruction):
    other = machine.Machine(triple, cpu, features)
    rows = other.registers // 4
    tile = other.assembly(ir.module(*tiles.Tile(rows, 3, "float32", 1, "").routines(other)))
    loop = max(re.split(r"\n\.LBB", tile), key=lambda block: block.count(instruction))
    assert loop.count(instruction) == 2 * rows * 3
    assert not re.search(r"\[sp|rsp\)", loop), "the sums do not stay in registers"
    driver = other.assembly(ir.module(*products.Driver("float32").routines(other)))
    assert ("FPCR" if other.is_arm else "ldmxcsr") in driver
