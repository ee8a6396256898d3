"""Flax, Equinox and Orbax."""

import functools

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState

import samebits as sb
import samebits.optax

from support import (
    BF16,
    MASTER,
    STOCHASTIC,
    STORAGES,
    assert_same_bits,
    final,
    label,
    sharding,
    some,
)

SCHEDULE = sb.schedules.cosine(1e-2, 6, stop_lr=1e-3)
INPUTS = np.random.default_rng(0).normal(size=(6, 8, 4)).astype(BF16)
LABELS = INPUTS.astype(np.float32).argmax(-1).astype(np.int32)
OPTIONS = {"weight_decay": 0.1, "max_grad_norm": 0.05}


def dtypes_of(tree):
    return {x.dtype for x in jax.tree.leaves(tree)}


def flat(tree, tmp_path):
    """A tree as NumPy arrays by the names that we give them."""
    sb.save(tmp_path / "flat", tree)
    return sb.load(tmp_path / "flat")


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.hidden = nnx.Linear(4, 8, param_dtype=jnp.bfloat16, rngs=rngs)
        self.norm = nnx.BatchNorm(8, dtype=jnp.bfloat16, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.head = nnx.Linear(8, 4, param_dtype=jnp.bfloat16, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(self.norm(self.hidden(x))))


@nnx.jit
def nnx_step(model, optimizer, x, y):
    loss, grads = nnx.value_and_grad(lambda m: sb.cross_entropy(m(x), y))(model)
    optimizer.update(model, grads, value=loss)
    return grads


def nnx_run(seed, tx):
    model = Net(seed)
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


@pytest.mark.parametrize("storage", some([MASTER, STOCHASTIC], [STOCHASTIC]), ids=label)
def test_nnx_takes_the_steps_of_numpy(storage, tmp_path):
    options = {**OPTIONS, **storage, "overrides": {"*.bias": {"weight_decay": 0.0, "lr": 0.1}}}
    model, optimizer = nnx_run(0, samebits.optax.adamw(SCHEDULE, **options))
    params = flat(nnx.state(model, nnx.Param), tmp_path)
    assert list(params)[:2] == ["head.bias", "head.kernel"]
    batches = zip(INPUTS, LABELS, strict=True)
    grads = [flat(nnx_step(model, optimizer, x, y), tmp_path) for x, y in batches]
    expected, _ = final(sb.adamw(SCHEDULE, **options), params, grads)
    assert_same_bits(flat(nnx.state(model, nnx.Param), tmp_path), expected)


@pytest.mark.full
def test_nnx_resumes_with_dropout_batch_statistics_and_our_plateau(tmp_path):
    plateau = sb.plateau(factor=0.5, patience=2, rtol=0.9)
    tx = samebits.optax.adamw(SCHEDULE, **OPTIONS, **STOCHASTIC, accumulate=2, plateau=plateau)
    whole, resumed = nnx_run(0, tx), nnx_run(1, tx)
    for i in range(6):
        if i == 3:
            sb.save(tmp_path / "run", nnx.state(whole))
            nnx.update(resumed, sb.load(tmp_path / "run", like=nnx.state(resumed)))
        for run in [whole, resumed][: 1 + (i >= 3)]:
            nnx_step(*run, INPUTS[i], LABELS[i])
    assert sb.digest(nnx.state(resumed)) == sb.digest(nnx.state(whole))
    state = nnx.as_pure(resumed[1].opt_state)
    assert (state.optimizer.step, state.plateau.scale) == (3, 0.25)


@pytest.mark.parametrize("store", ["samebits", "msgpack"])
def test_linen_resumes_a_train_state(store, tmp_path):
    model = flax.linen.Dense(4, param_dtype=jnp.bfloat16)
    tx = samebits.optax.adamw(SCHEDULE, **OPTIONS)

    def fresh(seed):
        params = model.init(jax.random.key(seed), INPUTS[0])
        return TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    @jax.jit
    def step(state, batch):
        loss = lambda params: sb.cross_entropy(model.apply(params, batch[0]), batch[1])  # noqa: E731
        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    batches = list(zip(INPUTS, LABELS, strict=True))
    half = functools.reduce(step, batches[:3], fresh(0))
    if store == "samebits":
        sb.save(tmp_path / "run", half)
        loaded = sb.load(tmp_path / "run", like=fresh(1))
    else:
        loaded = serialization.from_bytes(fresh(1), serialization.to_bytes(half))
    resumed, whole = (functools.reduce(step, batches[3:], state) for state in (loaded, half))
    assert_same_bits(resumed, whole)
    assert (resumed.step, dtypes_of(resumed.params)) == (6, {BF16})


@pytest.mark.parametrize("storage", some([MASTER, STOCHASTIC], [MASTER]), ids=label)
def test_equinox_keeps_its_dtypes_resumes_and_takes_the_steps_of_numpy(storage, tmp_path):
    tx = samebits.optax.adamw(SCHEDULE, **OPTIONS, **storage)

    def fresh(seed):
        model = eqx.nn.MLP(4, 4, 8, 1, dtype=jnp.bfloat16, key=jax.random.key(seed))
        return model, tx.init(eqx.filter(model, eqx.is_inexact_array))

    @eqx.filter_jit
    def step(model, state, x, y):
        grads = eqx.filter_grad(lambda m: sb.cross_entropy(jax.vmap(m)(x), y))(model)
        updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_inexact_array))
        return (samebits.optax.apply_updates(model, updates), state), grads

    run, gradients = fresh(0), []
    params = flat(eqx.filter(run[0], eqx.is_array), tmp_path)
    for i in range(6):
        if i == 2:
            sb.save(tmp_path / "run", eqx.filter(run, eqx.is_array))
            like, rest = eqx.partition(fresh(1), eqx.is_array)
            run = eqx.combine(sb.load(tmp_path / "run", like=like), rest)
        if i == 4:
            eqx.tree_serialise_leaves(tmp_path / "run.eqx", run)
            run = eqx.tree_deserialise_leaves(tmp_path / "run.eqx", fresh(2))
        run, grads = step(*run, INPUTS[i], LABELS[i])
        gradients.append(flat(grads, tmp_path))
    weights = eqx.filter(run[0], eqx.is_array)
    assert dtypes_of(weights) == {BF16}
    expected = final(sb.adamw(SCHEDULE, **OPTIONS, **storage), params, gradients)
    assert sb.digest((weights, run[1].optimizer)) == sb.digest(expected)


def sharded_problem():
    rng = np.random.default_rng(0)
    trees = [
        {"w": rng.normal(size=(8, 36)).astype(BF16), "b": rng.normal(size=8).astype(np.float32)}
        for _ in range(7)
    ]
    return trees[0], trees[1:]


def placed(tree, devices):
    """Matrices split by rows over four devices or by columns over two; the rest replicated."""
    spec = ("x",) if devices == 4 else (None, "x")
    return jax.tree.map(lambda x: sharding(*spec * (x.ndim == 2), devices=devices), tree)


@pytest.mark.parametrize(
    "storage",
    [
        pytest.param(s, id=label(s), marks=[] if s == MASTER else [pytest.mark.full])
        for s in STORAGES
    ],
)
@pytest.mark.full
def test_orbax_saves_on_four_devices_and_resumes_on_two(storage, tmp_path):
    options = {**OPTIONS, **storage, "loss_scale": sb.LossScale(4.0, growth_interval=2)}
    tx = samebits.optax.adamw(SCHEDULE, **options)
    params, gradients = sharded_problem()

    @jax.jit
    def step(run, grads):
        updates, state = tx.update(grads, run["state"], run["params"])
        return {"params": optax.apply_updates(run["params"], updates), "state": state}

    def start(params):
        return {"params": params, "state": tx.init(params)}

    run = functools.reduce(step, gradients[:3], start(params))
    run = jax.device_put(run, placed(run, 4))
    shapes = jax.eval_shape(start, params)
    target = jax.tree.map(lambda x, to: x.update(sharding=to), shapes, placed(shapes, 2))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", run)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "orbax", target)
    sb.save(tmp_path / "ours", run)
    ours = sb.load(tmp_path / "ours", like=target)
    assert_same_bits(ours, restored)
    assert [x.sharding for x in jax.tree.leaves(ours)] == jax.tree.leaves(placed(shapes, 2))

    run = restored
    for grads in gradients[3:]:
        run = step(run, jax.device_put(grads, placed(grads, 2)))
        assert [x.sharding for x in jax.tree.leaves(run)] == jax.tree.leaves(placed(shapes, 2))
    expected = final(sb.adamw(SCHEDULE, **options), params, gradients)
    assert sb.digest((run["params"], run["state"].optimizer)) == sb.digest(expected)
