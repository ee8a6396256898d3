"""Each primitive under `reproducible`: right to rounding, and one result however it is run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from samebits.jax import reproducible

from jax_mode.cases import ALL, DIFFERENTIABLE
from support import assert_same_bits, in_turns, sharding, some

X, Y = np.random.default_rng(0).standard_normal((2, 4, 8, 12), np.float32)
LAYOUTS = {
    "rows": sharding("x"),
    "middle": sharding(None, "x", devices=2),
    "last": sharding(None, None, "x"),
}


def with_gradients(name, wrap=lambda function: function):
    """The results, and the gradients for which each is its own cotangent."""

    def function(x, y):
        if name not in DIFFERENTIABLE:
            return jax.tree.leaves(wrap(ALL[name])(x, y))
        results, pull_back = jax.vjp(wrap(ALL[name]), x, y)
        grads = jax.tree.map(
            lambda z: np.zeros(z.shape, jax.float0) if z.dtype.kind in "bi" else z, results
        )
        return jax.tree.leaves((results, pull_back(grads)))

    return function


@pytest.fixture(scope="module")
def jitted():
    found = {}

    def results(name):
        if name not in found:
            found[name] = jax.jit(reproducible(with_gradients(name)))(X, Y)
        return found[name]

    return results


def assert_close(actual, expected, tolerance):
    for a, b in zip(actual, expected, strict=True):
        assert (a.dtype, a.shape, a.weak_type) == (b.dtype, b.shape, b.weak_type)
        scale = np.median(abs(np.float64(b))) if b.size else 0
        np.testing.assert_allclose(np.float64(a), np.float64(b), tolerance, tolerance * scale)


@pytest.mark.parametrize("name", ALL)
def test_agrees_with_stock_jax(name, jitted):
    stock = jax.jit(with_gradients(name))(X, Y)
    assert_close(jitted(name), stock, 2e-2 if name == "halves" else 2e-4)


@pytest.mark.parametrize("name", some(sorted(ALL.keys() - {"halves"}), ["products", "special"]))
def test_agrees_with_stock_jax_in_float64(name):
    with jax.enable_x64():
        x, y, function = np.float64(X), np.float64(Y), with_gradients(name)
        tolerance = 1e-4 if name == "attention" else 1e-10  # JAX takes that softmax in float32.
        assert_close(jax.jit(reproducible(function))(x, y), jax.jit(function)(x, y), tolerance)


@pytest.mark.parametrize("name", some(ALL, ["arithmetic", "scatters", "scan", "draws"]))
def test_eager(name, jitted):
    assert_same_bits(reproducible(with_gradients(name))(X, Y), jitted(name))


SLOW = ["scans", "complex", "fourier", "factors", "ours", "draws that reject"]
"""Each layout of these compiles many kernels."""


@pytest.mark.parametrize("case", in_turns(ALL, LAYOUTS, slow=SLOW), ids=" by ".join)
def test_sharded(case, jitted):
    name, layout = case
    x, y = jax.device_put((X, Y), LAYOUTS[layout])
    assert_same_bits(jax.jit(reproducible(with_gradients(name)))(x, y), jitted(name))


@pytest.mark.parametrize(
    "name", some(DIFFERENTIABLE, ["sums", "gathers", "scan", "checkpoint", "custom derivatives"])
)
def test_a_gradient_from_outside_is_that_from_inside(name, jitted):
    assert_same_bits(jax.jit(with_gradients(name, reproducible))(X, Y), jitted(name))


@pytest.mark.parametrize("name", some(ALL, ["sums", "products", "conv in groups", "scatters"]))
def test_an_item_of_vmap_has_its_own_bits(name, jitted):
    x, y = (jnp.stack([z[::-1], z], -1) for z in (X, Y))
    both = jax.jit(jax.vmap(reproducible(with_gradients(name)), -1))(x, y)
    assert_same_bits([z[1] for z in both], jitted(name))


@pytest.mark.parametrize("name", some(ALL, ["arithmetic", "rounding", "choices"]))
def test_with_x64_on(name, jitted):
    with jax.enable_x64():
        results = jax.jit(reproducible(with_gradients(name)))(X, Y)
    narrowed = [np.asarray(x).astype(x.dtype.name.replace("int64", "int32")) for x in results]
    assert_same_bits(narrowed, jitted(name))


REWRITTEN = ["moments", "scans"]
"""JAX's rules for the derivatives of `prod` and of the scans compute the value in another way."""


@pytest.mark.parametrize("name", some([x for x in DIFFERENTIABLE if x not in REWRITTEN], ["sums"]))
def test_a_derivative_leaves_the_value_as_it_is(name, jitted):
    plain = jax.tree.leaves(jax.jit(reproducible(ALL[name]))(X, Y))
    assert_same_bits(jitted(name)[: len(plain)], plain)


@pytest.mark.parametrize(
    "name", some(sorted(ALL.keys() - {"factors", "draws"}), ["arithmetic", "rounding", "extremes"])
)
def test_as_a_graph_of_xla(name, jitted):
    """That is what an accelerator runs."""
    exported = jax.export.export(jax.jit(reproducible(with_gradients(name))))(X, Y)
    assert "custom_call" not in exported.mlir_module().replace("custom_call @mhlo.topk", "")
    assert_same_bits(exported.call(X, Y), jitted(name))


IN_HALVES = [name for name in DIFFERENTIABLE if name not in ("complex", "fourier", "factors")]
COMMON = ["arithmetic", "activations", "sums", "products", "conv", "gathers"]


@pytest.mark.parametrize(
    "case", in_turns(IN_HALVES, ["bfloat16", "float16"], slow=ALL.keys() - COMMON), ids=" ".join
)
def test_halves(case):
    name, dtype = case
    x, y, function = X.astype(dtype), Y.astype(dtype), with_gradients(name)
    found = jax.jit(reproducible(function))(x, y)
    assert [z.dtype for z in found] == [z.dtype for z in jax.eval_shape(function, x, y)]
    assert_same_bits(
        jax.jit(reproducible(function))(*jax.device_put((x, y), LAYOUTS["last"])), found
    )
