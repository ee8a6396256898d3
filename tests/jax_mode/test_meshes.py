"""Sharded arrays under `reproducible`: the bits of one device, and work that stays split."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import samebits as sb
from samebits.jax import reproducible

from jax_mode import cases
from support import assert_same_bits, sharding, some

X, Y = np.random.default_rng(0).standard_normal((2, 4, 8, 12), np.float32)
P = jax.P


def mesh(kind):
    return jax.make_mesh((2, 2), ("rows", "columns"), (kind, kind))


def collectives(function, *args):
    text = jax.jit(function).lower(*args).compile().as_text()
    return re.findall(r"= (\w+)\S* (all-\w+|collective-\w+|reduce-scatter)", text)


def layers(w, x):
    x = jax.nn.gelu(jax.nn.standardize(x) @ w + w[0])
    return lax.scan(lambda x, _: (jax.nn.softmax(x) * x.max(-1, keepdims=True), None), x, None, 2)[
        0
    ]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "lift", some([jax.jit, lambda function: function], [jax.jit]), ids=["jit", "eager"]
)
def test_two_axes(kind, lift):
    def gradient(w, x):
        return jax.value_and_grad(lambda w: layers(w, x).sum())(w)

    def outside(w, x):
        result, pull_back = jax.vjp(reproducible(layers), w, x)
        return result, *pull_back(result)

    w = Y[0].T @ Y[1]
    expected = [*reproducible(gradient)(w, X), *outside(w, X)]
    with jax.set_mesh(mesh(kind)):
        given = jax.device_put(w, P(None, "columns")), jax.device_put(X, P("rows"))
        found = [*lift(reproducible(gradient))(*given), *lift(outside)(*given)]
        assert found[2].sharding.is_equivalent_to(lift(layers)(*given).sharding, 3)
    assert_same_bits(found, expected)


def test_explicit_axes_without_a_mesh_in_context():
    x = jax.device_put(X, sharding("x", explicit=True))
    function = reproducible(lambda x: (jnp.exp(x) * 3, x.sum(0)))
    for found in (function(x), jax.jit(function)(x)):
        assert [jax.typeof(y).sharding.spec[0] for y in found] == ["x", None]
        assert_same_bits(found, function(X))


def test_draws_and_diagonals_on_explicit_axes():
    def function(x, y):
        return jnp.where(jax.random.bernoulli(cases.KEY, 0.9, x.shape), x, 0), jnp.diagonal(y[0])

    given = jax.device_put((X, Y), (sharding("x", explicit=True), sharding(explicit=True)))
    for lift in (jax.jit, lambda function: function):
        assert_same_bits(lift(reproducible(function))(*given), reproducible(function)(X, Y))


def test_vmap_of_a_sum_in_shard_map():
    specs = {"mesh": sharding("x").mesh, "in_specs": P("x"), "out_specs": P("x")}
    function = reproducible(jax.shard_map(lambda x: x.sum((0, 2))[None], **specs))
    assert_same_bits(jax.vmap(function, -1)(np.stack([X, Y], -1))[1], function(Y))


def test_a_function_may_lay_out_its_own_arrays():
    def start(key, **where):
        return jnp.tanh(jax.random.normal(key, (8, 12), **where))

    key, automatic = jax.random.key(0), sharding(None, "x")
    expected = reproducible(start)(key)
    with jax.set_mesh(mesh(AxisType.Explicit)):
        found = [jax.jit(reproducible(lambda key: start(key, out_sharding=P("rows"))))(key)]
    for place in (lax.with_sharding_constraint, jax.device_put):
        found.append(jax.jit(reproducible(lambda key: place(start(key), automatic)))(key))  # noqa: B023
    found.append(reproducible(jax.jit(start, out_shardings=automatic))(key))
    assert [x.addressable_shards[0].data.shape for x in found] == [(4, 12), *[(8, 3)] * 3]
    assert_same_bits(found, [expected] * 4)


BY_ROWS = {
    "layers": lambda x, y: jax.grad(lambda x: layers(Y[0].T @ Y[1], x)[..., 0].T[0] @ X[:, 0, 0])(
        x
    ),
    "scan and sort": lambda x, y: jnp.sort(x.cumsum(-1)),
    "along an axis": lambda x, y: jax.vjp(lambda x: jnp.take_along_axis(x, cases.places(y), 2), x)[
        1
    ](y),
    "dropout": lambda x, y: jnp.where(jax.random.bernoulli(cases.KEY, 0.9, x.shape), x / 0.9, 0),
    "conv": lambda x, y: cases.ALL["conv"](x, Y),
    "attention": lambda x, y: jax.vjp(cases.ALL["attention"], x, y)[1](x.reshape(4, 8, 4, 3)),
    **{
        name: lambda x, y, name=name: (lambda z, back: back(z))(*jax.vjp(cases.ALL[name], x, y))
        for name in ("max pool", "average pool")
    },
}


@pytest.mark.parametrize("name", BY_ROWS)
def test_work_that_splits_by_rows_stays_split(name):
    x, y = jax.device_put((X, Y), sharding("x"))
    assert collectives(reproducible(BY_ROWS[name]), x, y) == []


def test_a_sum_over_the_rows_gathers_its_terms_as_integers():
    x = jax.device_put(X, sharding("x"))
    assert collectives(reproducible(lambda x: jnp.exp(x).sum(0)), x) == [("s32", "all-gather")]
    assert collectives(lambda x: jnp.exp(x).sum(0), x) == [("f32", "all-reduce")]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_moves_keep_negative_zeros_and_subnormals(dtype):
    def moves(x, i):
        return (
            x[i],
            jnp.concatenate([x[1:], x]),
            jnp.roll(x, 3, 0),
            lax.dynamic_index_in_dim(x, i[0]),
            x[0],
            jnp.broadcast_to(x[7:], x.shape),
        )

    x, i = np.tile(np.array([-0.0, 1e-39, -1e-40, 1], dtype), (8, 1)), np.int32([5, 0, 7])
    found = jax.jit(reproducible(moves))(jax.device_put(x, sharding("x")), i)
    assert_same_bits(found, (x[i], np.concatenate([x[1:], x]), x, x[:1], x[0], x))


def test_a_row_keeps_its_zeros_on_the_way_to_a_kernel():
    x = jax.device_put(np.full((8, 4), -0.0, np.float32), sharding("x"))
    assert jax.jit(reproducible(lambda x: 1 / x[0]))(x).tolist() == [-np.inf] * 4


@pytest.mark.parametrize("axes", [(), ("x",)])
def test_what_runs_on_the_host_takes_sharded_arrays_without_jit(axes):
    factors = reproducible(lambda x: tuple(jnp.linalg.qr(x)))
    assert_same_bits(factors(jax.device_put(X, sharding(*axes))), factors(X))


def test_a_kernel_of_float64_is_split_while_x64_is_off():
    function = jax.jit(reproducible(lambda x: x[..., :7].cumprod(-1)))
    assert_same_bits(function(jax.device_put(X, sharding("x"))), function(X))


def in_parts(x):
    y = jnp.exp(x).cumsum(-1).at[:, cases.INDICES].add(x) @ Y[0].T
    y = lax.scan(lambda y, _: (jnp.sin(y) + 1, None), y, length=2)[0]
    return y, lax.psum(y, "x"), lax.pmax(y, "x"), lax.psum_scatter(y[0], "x", tiled=True)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_shard_map_sums_over_devices_as_a_row(where, check, explicit):
    layout = sharding("x", explicit=explicit)
    specs = {"in_specs": P("x"), "out_specs": (P("x"), P(), P(), P("x"))}
    mapped = jax.shard_map(mesh=layout.mesh, check_vma=check, **specs)
    function = (
        reproducible(mapped(in_parts)) if where == "inside" else mapped(reproducible(in_parts))
    )
    y, total, largest, shares = map(np.asarray, jax.jit(function)(jax.device_put(X, layout)))
    alone = reproducible(jax.vmap(in_parts, axis_name="x"))(X[:, None])[0][:, 0]
    assert_same_bits([y, total[0], largest[0], shares], [alone, sb.sum(y, 0), y.max(0), total[0]])


def test_a_gradient_through_shard_map():
    def loss(w, x):
        return lax.pmean(jnp.tanh(x @ w).sum(), "x")

    layout, w = sharding("x"), Y[0].T
    mapped = jax.shard_map(loss, mesh=layout.mesh, in_specs=(P(), P("x")), out_specs=P())
    x = jax.device_put(X, layout)
    found = jax.jit(jax.grad(reproducible(mapped)))(w, x)
    assert_same_bits(found, reproducible(jax.grad(mapped))(w, x))
    np.testing.assert_allclose(found, jax.grad(mapped)(w, x), rtol=1e-4, atol=1e-5)
