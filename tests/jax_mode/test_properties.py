"""Random programs and awkward numbers under `reproducible`, against NumPy's exact results."""

import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jax import lax

import samebits as sb
from samebits.jax import fusion, reproducible

from support import as_dtype, assert_same_bits, edges, flushing, sharding, x64_for

STEPS = [
    *(lambda xp, a, b, f=f: f(a, b) for f in (operator.add, operator.sub, operator.mul)),
    lambda xp, a, b: a / (abs(b) + a.dtype.type(1)),
    lambda xp, a, b: xp.where(a > b, xp.sqrt(abs(a)), -b),
    lambda xp, a, b: xp.broadcast_to(a, np.broadcast_shapes(a.shape, b.shape)),
    lambda xp, a, b: a.swapaxes(0, 2),
    lambda xp, a, b: a.swapaxes(1, 2),
    lambda xp, a, b: a.reshape(a.shape[::-1]),
    lambda xp, a, b: a[:, :1],
    lambda xp, a, b: xp.flip(a, 0),
    lambda xp, a, b: a.max(2, keepdims=True),
    lambda xp, a, b: a.min((0, 1), keepdims=True),
    lambda xp, a, b: (sb.sum if xp is np else xp.sum)(a, 2, keepdims=True),
    lambda xp, a, b: (sb.sum if xp is np else xp.sum)(a, 0, keepdims=True),
]
"""Every array has three axes, each of length 1 or 3. So any two broadcast."""
recent = st.integers(1, 4)


@given(
    st.lists(st.tuples(st.integers(0, len(STEPS) - 1), recent, recent), min_size=8, max_size=24),
    st.sets(st.integers(1, 12), min_size=1, max_size=4),
    st.sampled_from(["float32", "bfloat16"]),
)
@example([(0, 1, 1)] * 2 + [(2, 1, 4)] + [(2, 1, 1)] * 5, {1}, "float32")  # It underflows.
@example([(0, 1, 1)] * 2 + [(2, 1, 1)] * 6, {1}, "float32")  # It overflows.
def test_fusion_changes_no_bit(steps, wanted, dtype):
    def program(xp, *arrays):
        arrays = list(arrays)
        for i, a, b in steps:
            arrays.append(STEPS[i](xp, arrays[-a], arrays[-b]))
        return [arrays[-i] for i in sorted(wanted)]

    rng, shapes = np.random.default_rng(0), [(1, 1, 1), (3, 1, 3), (1, 3, 1), (3, 3, 3)]
    arrays = [as_dtype(rng.normal(size=shape), dtype) for shape in shapes]
    found = jax.jit(reproducible(lambda *arrays: program(jnp, *arrays)))(*arrays)
    with flushing(), np.errstate(over="ignore", invalid="ignore"):
        expected = program(np, *arrays)
    # The sign of a zero that is a maximum is ours to choose.
    assert_same_bits(*([np.asarray(x) + 0 for x in xs] for xs in (found, expected)))


def kernels(function, *args):
    return jax.jit(reproducible(function)).lower(*args).compile().as_text().count("custom-call(")


def test_a_run_is_one_kernel_unless_it_is_very_long(rng):
    def run(x, length):
        for _ in range(length):
            x = x * np.float32(0.9) + np.float32(0.1)
        return x

    x = rng.standard_normal((5, 7), np.float32)
    assert kernels(lambda x: jax.nn.gelu(x + x[0]).sum(-1), x) == 1
    assert kernels(lambda x: run(x, fusion._LONGEST), x) == 2
    assert_same_bits(reproducible(run)(x, fusion._LONGEST), run(x, fusion._LONGEST))


@given(
    st.lists(st.sampled_from(["all", "part", "one", "many"]), min_size=3, max_size=3),
    st.lists(st.integers(-4, 3), min_size=1, max_size=9),
)
def test_scatters_go_in_the_order_of_their_indices(kinds, places):
    ways = {"all": slice(None), "part": slice(1, 3), "one": 2}
    index = tuple(ways.get(kind, np.roll(places, i)) for i, kind in enumerate(kinds))
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4, 5, 4), np.float32)
    updates = rng.standard_normal(x[index].shape, np.float32)
    sums, written, largest = np.zeros_like(x), x.copy(), x.copy()
    np.add.at(sums, index, updates)
    np.maximum.at(largest, index, updates)
    written[index] = updates

    def scatter(x, updates):
        return [x.at[index].add(updates), x.at[index].set(updates), x.at[index].max(updates)]

    assert_same_bits(jax.jit(reproducible(scatter))(x, updates), [x + sums, written, largest])


def flushed(x):
    return np.where(abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x)


def in_each_way(function, *arrays):
    """With operands, with constants that XLA could fold, and on a mesh."""
    with x64_for(arrays):
        yield jax.jit(reproducible(function))(*arrays)
        yield jax.jit(reproducible(lambda: function(*map(jnp.asarray, arrays))))()
        yield jax.jit(reproducible(function))(*jax.device_put(arrays, sharding("x")))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@np.errstate(all="ignore")
def test_arithmetic_at_the_edges(dtype):
    def function(x, y, xp=jnp):
        rewritten = x * 0, x + 0, x - x, x / x, x * 3 + y, 1 / xp.sqrt(x), x / 3
        return [x + y, x / y, xp.fmod(x, y), xp.floor(x), x < y, x == y, *rewritten]

    class Flushing(np.ndarray):
        def __array_wrap__(self, x, *_):
            return x if x.dtype == bool else flushed(x).view(Flushing)

    x, y = np.meshgrid(edges(dtype), edges(dtype))
    expected = function(*(flushed(z).view(Flushing) for z in (x, y)), np)
    for found in in_each_way(function, x, y):
        assert_same_bits(found, list(map(np.asarray, expected)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_orders_at_the_edges(dtype):
    def function(x):
        places = jnp.argsort(x), x.argmax(1), x.argmin(1), lax.top_k(x, 1)[1][:, 0]
        return [z.astype(jnp.int32) for z in places]

    x = np.array(list(itertools.product(edges(dtype), repeat=2)))
    plain = flushed(x)
    expected = [np.argsort(plain, stable=True), plain.argmax(1), plain.argmin(1), plain.argmax(1)]
    for found in in_each_way(function, x):
        assert_same_bits(found, list(map(np.int32, expected)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_float_that_an_integer_cannot_hold_saturates(dtype):
    x = as_dtype([np.nan, np.inf, -np.inf, 300, -300, -1.5, 2.5, -0.0], dtype)
    kinds = np.int8, np.uint8, np.int32, np.uint32
    whole = np.nan_to_num(np.trunc(np.float64(x)))
    expected = [kind(whole.clip(np.iinfo(kind).min, np.iinfo(kind).max)) for kind in kinds]
    for found in in_each_way(lambda x: [x.astype(kind) for kind in kinds], x):
        assert_same_bits(found, expected)


def test_an_integer_is_rounded_once_on_its_way_to_a_wide_float():
    """By way of float64, the first two would become ties."""
    x = np.int64([2**60 + 2**36 + 1, -(2**60) - 2**36 - 1, 2**24 + 1, 2**63 - 1])
    expected = np.float32([2**60 + 2**37, -(2**60) - 2**37, 2**24, 2**63])
    with jax.enable_x64():
        for found in in_each_way(lambda x: x.astype("int64").astype("float32"), x):
            assert_same_bits(found, expected)
