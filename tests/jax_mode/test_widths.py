"""What x64 changes under `reproducible`, and what it does not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from samebits.jax import reproducible

from support import assert_same_bits

X = np.random.default_rng(0).standard_normal((16, 40), np.float32)
KEY, COUNT = jax.random.key(0), np.int32(3)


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
    "bias correction": lambda x: optax.tree.bias_correction(x, 0.999, jnp.asarray(COUNT)),
    "schedule": lambda x: jax.lax.map(
        lambda i: x * optax.warmup_cosine_decay_schedule(1e-3, 1e-2, 2, 9)(i),
        jnp.arange(9, dtype="int32"),
    ),
    "roots": lambda x: x * jnp.where(x[0, 0] > 0, jnp.sqrt(7) / 3 - 0.88, 0.1),
}


@pytest.mark.parametrize("name", AS_WITHOUT)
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
        single(1 - (1 - 1e-9) ** jnp.asarray(COUNT)),
    ),
    "rare": lambda i, x, n: [jax.random.bernoulli(KEY, p, (10**5,)) for p in (1e-4, 0.9999)],
    "mode high": lambda i, x, n: jax.random.bernoulli(KEY, 0.5, (99,), mode="high"),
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
