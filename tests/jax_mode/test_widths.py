"""What x64 changes under `reproducible`, and what it does not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from samebits.jax import reproducible

from support import assert_same_bits, sharding, some

X = np.random.default_rng(0).standard_normal((16, 40), np.float32)
KEY, COUNT = jax.random.key(0), np.int32(3)
KEYS = jax.random.split(KEY, 3)
COSINE = optax.scale_by_schedule(optax.cosine_decay_schedule(1e-3, 10))


def dropout(x, p=0.9, key=KEY):
    return jnp.where(jax.random.bernoulli(key, p, x.shape), x, 0)


AS_WITHOUT = {
    "dropout": dropout,
    "dropout beside float64": lambda x: (dropout(x), jnp.ones(3) / 3, x.argmax())[0],
    "dropout of items": lambda x: jax.vmap(dropout, (1, None, 0))(
        x, 0.3, jax.random.split(KEY, 40)
    ),
    "dropout in a loop": lambda x: jax.lax.map(jax.checkpoint(dropout), x),
    "dropout's gradient": jax.grad(lambda x: dropout(x).sum()),
    "dropout's gradient in a scan": jax.grad(
        lambda x: jax.lax.scan(lambda x, k: (dropout(x, 0.9, k), None), x, KEYS)[0].sum()
    ),
    "dropout by a changing rate": jax.grad(
        lambda x: jax.lax.scan(lambda x, p: (dropout(x, 1 / p**0.1), None), x, np.int32([2, 3]))[
            0
        ].sum()
    ),
    "dropout on each device": jax.shard_map(
        lambda x: dropout(x, 0.9, jax.random.fold_in(KEY, jax.lax.axis_index("x"))),
        mesh=sharding("x").mesh,
        in_specs=jax.P("x"),
        out_specs=jax.P("x"),
    ),
    "bias correction": lambda x: optax.tree.bias_correction(x, 0.999, jnp.asarray(COUNT)),
    "schedule": lambda x: jax.lax.map(
        lambda i: x * optax.warmup_cosine_decay_schedule(1e-3, 1e-2, 2, 9)(i),
        jnp.arange(9, dtype="int32"),
    ),
    "schedule of an optimizer": lambda x: jax.lax.map(
        lambda i: COSINE.update(x, optax.ScaleByScheduleState(i))[0], jnp.arange(9, dtype="int32")
    ),
    "roots": lambda x: x * jnp.where(x[0, 0] > 0, jnp.sqrt(7) / 3 - 0.8, 0.1),
}


@pytest.mark.parametrize(
    "name",
    some(AS_WITHOUT, ["dropout", "dropout's gradient in a scan", "bias correction", "schedule"]),
)
def test_what_has_the_bits_of_x64_off(name):
    function = AS_WITHOUT[name]
    with jax.enable_x64():
        found, stock = jax.jit(reproducible(function))(X), function(X)
    assert_same_bits(found, reproducible(function)(X))
    assert (np.asarray(stock) != np.asarray(function(X))).any()


def test_a_probability_may_be_traced():
    expected = reproducible(dropout)(X, 0.7)
    with jax.enable_x64():
        assert_same_bits(jax.jit(reproducible(dropout))(X, 0.7), expected)


def test_a_draw_that_equals_the_probability_in_float32_is_not_below_it():
    draws = np.asarray(jax.random.uniform(KEY, X.shape))
    with jax.enable_x64():
        assert reproducible(dropout)(X, float(draws[0, 0]) + 1e-12)[0, 0] == 0


def test_a_rare_outcome_has_more_than_23_bits():
    """Of this key's first draws, one is 0 in float32."""
    shape = (2**23,)
    key = next(k for k in jax.random.split(KEY, 9) if not jax.random.uniform(k, shape).all())
    with jax.enable_x64():
        assert not reproducible(lambda: jax.random.bernoulli(key, 1e-14, shape).any())()


@pytest.mark.parametrize("mode", ["low", "high"])
def test_draws_have_their_probabilities(mode):
    p = np.float64([1e-4, 0.3, 0.9999])
    with jax.enable_x64():
        found = reproducible(lambda: jax.random.bernoulli(KEY, p, (10**6, 3), mode=mode))()
    assert (abs(np.mean(np.asarray(found), 0) - p) < 4e-3 * np.sqrt(p * (1 - p))).all()


def single(x):
    return jnp.asarray(x).astype("float32")


LARGE, THIRDS = np.int64([2**41, 2**31 - 1, 1_700_000_000_123]), np.full(3, 1 / 3)
AS_IN_JAX = {
    "integers": lambda i, x, n: (i + i, i > 0, single(jnp.arange(10**5) ** 2), n + 2**20),
    "a sum of bytes": lambda i, x, n: single(jnp.full(2**17, 2**16 - 1, "uint16").sum()),
    "a seed": lambda i, x, n: jax.random.bits(jax.random.key(2**32 + 1), (3,), "uint32"),
    "floats": lambda i, x, n: (jnp.ones(3) / 3, jnp.sqrt(2.0), single(x - single(THIRDS))),
    "a result too": lambda i, x, n: (lambda y: (y, single(y) > 0))(jnp.sqrt(2.0) - 1.414213),
    "named": lambda i, x, n: single(jnp.asarray(COUNT).astype(float) / 9 - 0.333333),
    "a named number": lambda i, x, n: single(1 - np.float64(0.9999) ** jnp.asarray(COUNT)),
    "an argument": lambda i, x, n: (single(n * 0.1 - 214748364.5), single(i * 1e-3 - 1.7e9)),
    "beyond float32": lambda i, x, n: (
        single(jnp.log(1e-60)),
        single(jnp.log(1e60)),
        single(jnp.sqrt(jnp.asarray(COUNT) * 1.38e-23 * 9.109e-31)),
        single(jnp.asarray(COUNT) + 1_700_000_000 - 1.7e9),
        single(1 - (1 - 1e-9) ** jnp.asarray(COUNT)),
    ),
    "a guard": lambda i, x, n: single(jnp.sqrt(0.9 - jnp.asarray(COUNT) * 0.3)),
    "chosen": lambda i, x, n: single(jnp.where(x[0] > 0, np.float64(0.9999), 0.5) - 0.9998),
}


@pytest.mark.parametrize("name", AS_IN_JAX)
def test_what_keeps_its_64_bits(name):
    with jax.enable_x64():
        function, given = AS_IN_JAX[name], (jnp.asarray(LARGE), jnp.asarray(THIRDS), 2**31 - 1)
        found, stock = (jax.jit(f)(*given) for f in (reproducible(function), function))
    for a, b in zip(*map(jax.tree.leaves, (found, stock)), strict=True):
        assert (a.dtype, a.weak_type) == (b.dtype, b.weak_type)
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=1e-5 * (a.dtype.kind == "f"))


def test_a_function_is_traced_once():
    calls = []
    with jax.enable_x64():
        reproducible(lambda x: calls.append(dropout(x).dtype))(X)
    assert calls == ["float32"]


def test_with_x64_off_arrays_of_numpy_are_narrowed_as_jax_does():
    labels, table = np.arange(16) % 5, np.float64(X) / 3

    def function(x, given, wide):
        losses = optax.softmax_cross_entropy_with_integer_labels(x, given)
        return losses, x[given], x[labels], x * table, wide + 1, given

    expected = reproducible(function)(X, np.int32(labels), np.float32(table))
    for lift in (jax.jit, lambda function: function):
        assert_same_bits(lift(reproducible(function))(X, labels, table), expected)
