"""samebits.optax keeps optax's protocol, and leads to the weights of the functional form."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import samebits as sb
import samebits.optax as sbo
from samebits.targets import dispatch
from samebits.targets.xla import ffi

from support import MASTER, STOCHASTIC, Backend, as_dtype, assert_same_bits, final, sharding


def data(rng, dtype, steps=10):
    def tree():
        shapes = {"bias": (5,), "kernel": (3, 5)}
        return {name: as_dtype(rng.normal(size=s), dtype) for name, s in shapes.items()} | {
            "off": None
        }

    return tree(), [tree() for _ in range(steps)]


def run(tx, params, gradients, jit=jax.jit, backend="jax", **extra):
    @jit
    def step(params, grads, state):
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    params, gradients = Backend(backend, True).put((params, gradients))
    state = tx.init(params)
    for grads in gradients:
        before = jax.tree.map(lambda x: (x.shape, x.dtype), state)
        params, state = step(params, grads, state)
        assert jax.tree.map(lambda x: (x.shape, x.dtype), state) == before
    return params


@pytest.mark.parametrize("name", ["adam", "adamw"])
def test_arguments_and_defaults_are_optaxs(name):
    ours, theirs = (
        [
            (p.name, p.default, p.kind)
            for p in inspect.signature(getattr(m, name)).parameters.values()
        ]
        for m in (sbo, optax)
    )
    assert ours[:-1] == theirs


@pytest.mark.parametrize("storage", [MASTER, STOCHASTIC, {"weights": "nearest"}], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_apply_updates_gives_the_weights_of_the_functional_step(rng, dtype, storage):
    params, gradients = data(rng, dtype, 50)
    expected, _ = final(sb.adamw(0.01, weight_decay=1e-4, **storage), params, gradients)
    assert_same_bits(run(sbo.adamw(0.01, **storage), params, gradients), expected)
    assert_same_bits(run(sbo.adamw(0.01, **storage), params, gradients, lambda f: f), expected)


def test_the_callers_addition_does_not_fuse_with_our_delta(rng):
    w, g = as_dtype(rng.normal(size=(2, 4096)), "float32")
    expected, _ = final(sb.adamw(0.3, weight_decay=0.7), w, [g])
    assert_same_bits(run(sbo.adamw(0.3, weight_decay=0.7), w, [g], backend="xla"), expected)


def test_the_corner_where_no_delta_leads_to_the_weight():
    """From 1 to -2^-24 is a distance of 25 digits, and a float32 has 24."""
    w, master = jnp.ones(1, jnp.bfloat16), jnp.float32([1 - 2.0**-24])
    opt, tx = sb.adam(1.0, (0, 0), 0), sbo.adam(1.0, 0, 0, 0)
    state = opt.init(w, master=master)
    assert opt.step(w, w, state)[0].tolist() == [-(2.0**-24)]
    assert optax.apply_updates(w, tx.update(w, sbo.State(state), w)[0]).tolist() == [0]


WRAPPERS = {
    "plain": lambda m: m.adam(0.1, 0.8, 0.9),
    "eps_root": lambda m: m.adam(0.1, eps=0.01, eps_root=0.3),
    "nesterov": lambda m: m.adamw(0.1, nesterov=True),
    "mask": lambda m: m.adamw(
        0.1, weight_decay=0.5, mask={"bias": False, "kernel": True, "off": None}
    ),
    "mask prefix": lambda m: m.adamw(0.1, weight_decay=0.5, mask=False),
    "mask function": lambda m: m.adamw(
        0.1, weight_decay=0.5, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
    ),
    "schedules": lambda m: m.adamw(
        optax.warmup_cosine_decay_schedule(0, 0.1, 3, 9),
        weight_decay=optax.linear_schedule(0.5, 0, 5),
    ),
    "chain": lambda m: optax.chain(optax.clip_by_global_norm(0.5), m.adamw(0.1)),
    "masked": lambda m: optax.masked(m.adamw(0.1), {"bias": False, "kernel": True, "off": None}),
    "multi_transform": lambda m: optax.multi_transform(
        {"a": m.adam(0.1), "b": m.adamw(0.2), "unused": m.adam(1.0)},
        {"bias": "a", "kernel": "b", "off": None},
    ),
    "MultiSteps": lambda m: optax.MultiSteps(m.adamw(0.1), 3),
    "inject_hyperparams": lambda m: optax.inject_hyperparams(m.adamw)(
        optax.linear_schedule(0.1, 0, 8), b1=0.7
    ),
    "apply_if_finite": lambda m: optax.apply_if_finite(m.adam(0.1), 3),
}


@pytest.mark.parametrize("make", WRAPPERS.values(), ids=WRAPPERS)
def test_float64_follows_optax(rng, make):
    params, gradients = data(rng, "float64")
    with jax.enable_x64():
        ours, theirs = (run(make(module), params, gradients) for module in (sbo, optax))
    for name in ("bias", "kernel"):
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-11)


def test_multi_steps_on_half_weights(rng):
    params, gradients = data(rng, "bfloat16", 4)
    twice = [grads for grads in gradients for _ in range(2)]
    expected, _ = final(sb.adam(0.1, **STOCHASTIC), params, gradients)
    tx = optax.MultiSteps(sbo.adam(0.1, **STOCHASTIC), 2)
    wide = jax.tree.map(np.float32, twice)
    assert_same_bits(run(tx, params, wide), expected)


def test_injected_hyperparameters_must_be_wide(rng):
    params, gradients = data(rng, "bfloat16")
    with pytest.raises(ValueError, match=r"already been rounded to bfloat16.*hyperparam_dtype"):
        run(optax.inject_hyperparams(sbo.adam)(0.1), params, gradients)
    tx = optax.inject_hyperparams(sbo.adam, hyperparam_dtype=jnp.float32)(0.1, seed=3, **STOCHASTIC)
    expected, _ = final(sb.adam(0.1, seed=3, **STOCHASTIC), params, gradients)
    assert_same_bits(run(tx, params, gradients), expected)


def test_lr_scale_and_mu_dtype(rng):
    params, gradients = data(rng, "bfloat16")
    expected, _ = final(sb.adam(0.05, moments="bfloat16"), params, gradients)
    tx = sbo.adam(0.1, mu_dtype=jnp.bfloat16)
    assert_same_bits(run(tx, params, gradients, lr_scale=0.5, value=1.0), expected)
    with pytest.raises(ValueError, match="mu_dtype must be float32 or bfloat16"):
        sbo.adam(0.1, mu_dtype=jnp.float16)


def test_params_are_needed_only_where_they_matter():
    wide, half = jnp.ones(3), jnp.ones(3, jnp.bfloat16)
    tx = sbo.adam(0.1)
    assert_same_bits(tx.update(wide, tx.init(wide)), tx.update(wide, tx.init(wide), wide))
    for tx, params in [
        (sbo.adamw(0.1), wide),
        (sbo.adam(0.1), half),
        (sbo.adam(0.1, **STOCHASTIC), half),
    ]:
        with pytest.raises(ValueError, match="needs the parameters"):
            tx.update(wide, tx.init(params))


def test_tree_map_params_finds_the_buffers_and_nothing_else():
    tx, params = sbo.adam(0.1), {"half": jnp.ones(2, jnp.bfloat16), "wide": jnp.ones(2)}
    names = optax.tree_map_params(
        tx,
        lambda x, name: None if x is None else name,
        tx.init(params),
        {"half": "h", "wide": "w"},
        transform_non_params=lambda _: None,
        is_leaf=lambda x: x is None,
    )
    assert jax.tree.leaves(names) == ["h", "w", "h", "w", "h"]


def test_our_apply_updates_keeps_dtypes_and_passes_over_none():
    params = {"w": jnp.ones(2, jnp.bfloat16), "frozen": jnp.ones(1), "activation": jax.nn.relu}
    new = sbo.apply_updates(params, {"w": jnp.float32([1, 0]), "frozen": None, "activation": None})
    assert_same_bits(new.pop("w"), as_dtype([2, 1], "bfloat16"))
    assert all(new[name] is params[name] for name in new)


def test_apply_if_finite_on_half_weights_with_float32_gradients():
    w, tx = jnp.ones(4, jnp.bfloat16), optax.apply_if_finite(sbo.sgd(0.5), 3)
    for grad, expected in ((1.0, 0.5), (jnp.nan, 1)):
        updates, _ = tx.update(jnp.full(4, grad, jnp.float32), tx.init(w), w)
        assert optax.apply_updates(w, updates).tolist() == [expected] * 4


def test_the_functional_names_are_refused():
    with pytest.raises(TypeError, match="no argument 'lr'"):
        sbo.adamw(0.1, lr=0.5)


@pytest.mark.parametrize("options", [{"skip_nonfinite": True}, {"moments": "int8"}])
def test_updates_are_split_as_their_weights_on_an_explicit_mesh(options):
    layout = sharding("x", None, explicit=True)
    tx, w = sbo.sgd(0.1, 0.9, **options), jax.device_put(jnp.ones((4, 32)), layout)
    with jax.set_mesh(layout.mesh):
        assert jax.eval_shape(tx.update, w, tx.init(w), w)[0].sharding.spec == layout.spec


def test_a_state_without_the_plateau_is_refused():
    params = jnp.ones(3)
    with pytest.raises(ValueError, match="made without plateau="):
        sbo.sgd(0.1, plateau=sb.plateau()).update(
            params, sbo.sgd(0.1).init(params), params, value=1.0
        )


def test_updates_are_the_same_in_one_call_for_each_leaf(rng, monkeypatch):
    params, gradients = data(rng, "float32", steps=1)

    def updates():
        tx = sbo.adamw(1e-2, max_grad_norm=0.1)
        dispatch._prepared.clear()
        step = jax.jit(lambda: tx.update(gradients[0], tx.init(params), params)[0])
        return step(), step.lower().as_text().count("custom_call @samebits")

    whole, calls = updates()
    monkeypatch.setattr(ffi, "_MAX_RECYCLED", 1)
    cut, more_calls = updates()
    assert more_calls > calls
    assert_same_bits(cut, whole)
