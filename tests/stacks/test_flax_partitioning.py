"""A state for parameters that Flax has annotated with the axes of a mesh."""

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import samebits as sb
import samebits.optax

from support import BF16, STORAGES, assert_same_bits, final, label, sharding, some

INT8 = {"weights": "stochastic", "moments": "int8"}
LAYERS = {"rows": (("x", None), 32), "columns": ((None, "x"), 32), "odd": (("x", None), 12)}


class Net(nnx.Module):
    def __init__(self):
        for name, (spec, width) in LAYERS.items():
            init = nnx.with_partitioning(lambda _, *args: jnp.ones(*args), spec)
            layer = nnx.Linear(
                4, width, kernel_init=init, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)
            )
            setattr(self, name, layer)


def on_host(tree):
    return jax.tree.map(np.asarray, nnx.to_pure_dict(nnx.state(tree)))


@pytest.mark.parametrize("explicit", some([False, True], [True]))
def test_nnx_shards_each_array_of_the_state_as_its_shape_allows(explicit):
    with jax.set_mesh(sharding(explicit=explicit).mesh):
        model = Net()
        optimizer = nnx.Optimizer(model, samebits.optax.adamw(0.1, **INT8), wrt=nnx.Param)
        state = nnx.as_pure(optimizer.opt_state).optimizer

    def shards(tree):
        arrays = [tree[name]["kernel"] for name in LAYERS]
        return [x.sharding.shard_shape(x.shape) for x in arrays]

    assert shards(state.counts) == shards(state.identities) == [(), (), ()]
    assert shards(state.buffers["exp_avg_int8"]) == [(1, 32), (4, 8), (1, 12)]
    assert shards(state.buffers["exp_avg_int8_scale"]) == [(1, 1), (4, 1), (2,)]


@pytest.mark.full
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("storage", STORAGES, ids=label)
def test_nnx_on_a_mesh_takes_the_steps_of_numpy(storage, explicit):
    options = {"weight_decay": 0.1, "accumulate": 2, **storage}
    with jax.set_mesh(sharding(explicit=explicit).mesh):
        model = Net()
        params, grads = on_host(model), nnx.clone(nnx.state(model))
        optimizer = nnx.Optimizer(model, samebits.optax.adamw(0.1, **options), wrt=nnx.Param)
        update = nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads))
        for _ in range(2):
            update(model, optimizer, grads)
    assert_same_bits(on_host(model), final(sb.adamw(0.1, **options), params, [params] * 2)[0])


@pytest.mark.parametrize(
    "box",
    [
        lambda x, spec: flax.linen.Partitioned(x, spec),
        lambda x, spec: nnx.Param(x, out_sharding=spec, eager_sharding=False),
        lambda x, spec: nnx.Param(x, out_sharding=sharding(*spec), eager_sharding=False),
    ],
)
def test_annotations_fit_their_arrays_and_outlast_a_step(box):
    params = {name: box(jnp.ones((4, n), BF16), spec) for name, (spec, n) in LAYERS.items()}
    tx = samebits.optax.adamw(0.1, **INT8, overrides={"odd*": {"weights": "master"}})
    state = tx.init(params)
    for node in jax.tree.leaves(state, is_leaf=lambda x: type(x) is type(params["odd"])):
        spec = getattr(node, "names", None) or getattr(node, "out_sharding", ())
        assert all(len(getattr(spec, "spec", spec)) <= x.ndim for x in jax.tree.leaves(node))
    # A state of the first release has the parameters' annotations everywhere.
    counts = jax.tree.unflatten(jax.tree.structure(params), jax.tree.leaves(state.optimizer.counts))
    for given in (state, state._replace(optimizer=state.optimizer._replace(counts=counts))):
        updates, new = jax.eval_shape(tx.update, params, given, params)
        assert jax.tree.structure(new) == jax.tree.structure(given)
        jax.eval_shape(optax.apply_updates, params, updates)
