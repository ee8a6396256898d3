"""JAX's checking flags, abstract parameters, and `vmap` over what makes an optimizer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import samebits as sb
import samebits.optax

from support import BF16, assert_same_bits, final, some

PARAMS = {"w": np.linspace(-1, 1, 64).reshape(2, 32).astype(BF16), "b": np.ones(3, np.float32)}
SCHEDULE = sb.schedules.cosine(1e-2, 6, stop_lr=1e-3)
EVERYTHING = {
    "lr": SCHEDULE,
    "moments": "int8",
    "weights": "stochastic",
    "max_grad_norm": 1.0,
    "loss_scale": sb.LossScale(4.0),
}
FLAGS = {
    "debug_nans": True,
    "debug_infs": True,
    "numpy_rank_promotion": "raise",
    "numpy_dtype_promotion": "strict",
    "enable_checks": True,
    "check_tracer_leaks": True,
    "disable_jit": True,
}


def in_jax(tree):
    return jax.tree.map(jnp.asarray, tree)


@pytest.fixture
def flags():
    """Sets flags of JAX until the test ends."""
    before = {name: jax.config.values[f"jax_{name}"] for name in FLAGS}

    def update(values):
        for name, value in values.items():
            jax.config.update(f"jax_{name}", value)

    yield lambda *names: update({name: FLAGS[name] for name in names})
    update(before)


def run_everything(options, compiled):
    """Takes a step, and gives a schedule and both plateaus a turn."""
    params, loss = in_jax(PARAMS), jnp.float32(2)
    opt = sb.adamw(**options, compiled=compiled)
    weights, state = opt.step(params, params, opt.init(params))
    expected, whole = final(sb.adamw(**options), PARAMS, [PARAMS])
    assert_same_bits((weights, state.buffers), (expected, whole.buffers))
    assert SCHEDULE(state.step, compiled=compiled) == SCHEDULE(whole.step)
    plateau = sb.plateau(mode="max", compiled=compiled)
    assert plateau.update(plateau.init(loss), -loss).best_value == -2
    tx = samebits.optax.reduce_on_plateau()
    assert tx.update(params, tx.init(params), value=loss)[1].best_value == 2


@pytest.mark.parametrize("compiled", some([True, False], [True]))
def test_all_checks_at_once(flags, compiled):
    flags(*FLAGS.keys() - {"disable_jit"})
    run_everything({"moments": "int8"}, compiled)


@pytest.mark.full
@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("names", [*FLAGS, "disable_jit debug_nans debug_infs"])
def test_each_check(flags, names, compiled):
    flags(*names.split())
    run_everything(EVERYTHING, compiled)


def test_checks_pass_over_the_insides_of_an_uncompiled_step(flags):
    flags("debug_nans", "debug_infs", "numpy_rank_promotion")
    opt, w = sb.sgd(lr=0.5, momentum=0.5, compiled=False), jnp.ones(3)
    assert (opt.step(w, w, opt.init(w))[0] == 0.5).all()
    jax.eval_shape(lambda lr: sb.sgd(lr).step(w, w, sb.sgd().init(w)), 0.5)


def test_debug_nans_changes_only_the_marker_and_still_finds_a_nan(flags):
    tx, w = samebits.optax.sgd(0.0), jnp.ones(3)
    assert np.isnan(tx.init(w).optimizer.grad_norm)
    flags("debug_nans")
    state = jax.jit(tx.update)(w, jax.jit(tx.init)(w))[1]
    assert state.optimizer.grad_norm == -1
    with pytest.raises(FloatingPointError):
        tx.update(w * jnp.inf, state)


def test_a_jitted_run_needs_no_transfer():
    tx = samebits.optax.sgd(SCHEDULE, 0.9, max_grad_norm=1.0, plateau=sb.plateau())
    params, loss = in_jax(PARAMS), jnp.float32(2)
    with jax.transfer_guard("disallow"):
        state = jax.jit(tx.update)(params, jax.jit(tx.init)(params), params, value=loss)[1]
    assert state.optimizer.step == 1
