"""JAX's checking flags, abstract parameters, and `vmap` over what makes an optimizer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import samebits as sb
import samebits.optax

from support import BF16, assert_same_bits, final, sharding, some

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


@pytest.mark.parametrize("init", [sb.adamw(**EVERYTHING).init, samebits.optax.adamw(0.1).init])
def test_init_takes_shapes_as_optax_does(init):
    params = in_jax(PARAMS) | {"w": jax.device_put(PARAMS["w"], sharding(None, "x"))}
    shapes = jax.eval_shape(lambda: params)
    shapes["w"] = shapes["w"].update(sharding=params["w"].sharding)
    actual, expected = init(shapes), init(params)
    assert_same_bits(actual, expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.sharding == b.sharding


def two_steps(opt, params):
    state = opt.init(params)
    return jax.lax.fori_loop(0, 2, lambda _, run: opt.step(run[0], params, run[1]), (params, state))


def assert_each_is_a_run_of_its_own(make, values):
    w = PARAMS["w"][0, :4]
    runs = jax.jit(jax.vmap(lambda x: two_steps(make(x), jnp.asarray(w))))(values)
    for i, value in enumerate(values.tolist()):
        expected = final(make(value), w, [w, w])
        assert_same_bits(jax.tree.map(lambda x, i=i: x[i], runs), expected)


def test_vmap_over_the_seed_and_the_rate_of_a_schedule():
    def make(seed):
        schedule = sb.schedules.cosine((seed % 8 + 1) / 64, 5, stop_lr=1e-3)
        return sb.sgd(schedule, weights="stochastic", seed=seed)

    assert_each_is_a_run_of_its_own(make, np.array([0, 2**32 - 1], np.uint32))


@pytest.mark.full
def test_vmap_over_seeds_of_64_bits_and_over_a_schedule_in_overrides():
    def make(seed):
        overrides = {"*": {"lr": sb.schedules.constant((seed % 8 + 1) / 64, 1)}}
        return sb.sgd(weights="stochastic", seed=seed, overrides=overrides)

    with jax.enable_x64():
        assert_each_is_a_run_of_its_own(make, np.array([1, 2**63 - 1], np.int64))


SCHEDULES = {
    "lr": lambda x: sb.schedules.constant(x, 3),
    "start_lr": lambda x: sb.schedules.exponential(x, 9, 1e-3, decay_steps=2, warmup_steps=2),
    "stop_lr": lambda x: sb.schedules.wsd(1.0, 9, stop_lr=x, decay_phase_ratio=0.5),
    "stop_lr_ratio": lambda x: sb.schedules.linear(0.1, 9, stop_lr_ratio=x),
    "warmup_ratio": lambda x: sb.schedules.cosine(0.1, 9, 0.0, warmup_ratio=x),
    "warmup_start_factor": lambda x: sb.schedules.constant(0.1, 5, warmup_start_factor=x),
    "decay_rate": lambda x: sb.schedules.exponential(0.1, 9, 0.0, decay_steps=2, decay_rate=x),
    "decay_phase_ratio": lambda x: sb.schedules.wsd(0.1, 9, 1e-3, decay_phase_ratio=x),
    "config": lambda x: sb.schedules.from_config({"type": "constant", "lr": x}),
    "join": lambda x: sb.schedules.join([SCHEDULES["lr"](x), SCHEDULE, SCHEDULES["lr"](x)], [2, 7]),
}


@pytest.mark.parametrize("name", some(SCHEDULES, ["start_lr"]))
def test_vmap_over_an_argument_of_a_schedule(name):
    make, values, steps = SCHEDULES[name], np.float32([0.3, 0.7]), np.arange(11, dtype=np.int32)
    rates = jax.vmap(lambda x: make(x)(steps))(values)
    assert_same_bits(rates, np.stack([make(x)(steps) for x in values]))


@pytest.mark.full
def test_vmap_over_the_rate_of_a_schedule_in_optax():
    def update(rate):
        tx, w = samebits.optax.sgd(sb.schedules.linear(rate, 4, 0.0)), jnp.ones(3)
        return optax.apply_updates(w, tx.update(w, tx.update(w, tx.init(w))[1])[0])

    rates = np.float32([0.3, 0.7])
    assert_same_bits(jax.vmap(update)(rates), np.stack([update(x) for x in rates]))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: sb.schedules.cosine(x, 5), ValueError, "exactly one of stop_lr"),
        (lambda x: sb.schedules.cosine(0.1, x, 0.0), TypeError, "num_steps must be an integer"),
        (lambda x: sb.schedules.constant(x.astype(BF16)), ValueError, "already been rounded"),
        (lambda x: sb.schedules.constant(x).to_config(), TypeError, "traced"),
        (lambda x: jax.grad(lambda y: sb.schedules.constant(y)(0))(x), TypeError, "lr_scale"),
        (lambda x: sb.sgd(seed=x), TypeError, "seed must be an integer"),
    ],
)
def test_what_cannot_be_traced_is_refused_at_once(make, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(make, jnp.float32(1))
