"""The plateau in its three forms, against optax and torch, and where those go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import samebits as sb
import samebits.optax as sbo
import samebits.torch as sbt

from support import BACKENDS, as_dtype, assert_same_bits

NAN, INF = float("nan"), float("inf")
METRICS = st.lists(st.integers(1, 40).map(lambda n: 1.1**n), min_size=1, max_size=40)


def scales(values, **arguments):
    machine = sb.plateau(**{"factor": 0.5, "patience": 1} | arguments)
    state = machine.init()
    return [float((state := machine.update(state, value)).scale) for value in values]


def torch_rates(kind, values, **arguments):
    opt = torch.optim.SGD([{"params": [torch.zeros(1)], "lr": lr} for lr in (1.0, 0.1)])
    scheduler, rates = kind(opt, **arguments), []
    for value in values:
        scheduler.step(value)
        rates.append(scheduler.get_last_lr())
    return rates, scheduler.state_dict()


def test_the_counting_of_optax_and_of_torch():
    assert scales([1.0] * 6, patience=2) == [1, 1, 0.5, 0.5, 0.25, 0.25]
    rates, _ = torch_rates(sbt.ReduceLROnPlateau, [1.0] * 6, factor=0.5, patience=2)
    assert [first for first, _ in rates] == [1, 1, 1, 0.5, 0.5, 0.5]


@given(
    METRICS,
    st.integers(1, 3),
    st.integers(0, 3),
    st.integers(1, 3),
    st.sampled_from([0, 0.13]),
    st.sampled_from([0, 0.2]),
)
def test_positive_metrics_follow_optax(values, patience, cooldown, size, rtol, min_scale):
    arguments = 0.5, patience, rtol, 0.0123, cooldown, size, min_scale
    ours, theirs = sbo.reduce_on_plateau(*arguments), optax.contrib.reduce_on_plateau(*arguments)
    params = jnp.ones(2)
    state, expected = ours.init(params), theirs.init(params)
    update = jax.jit(theirs.update)
    for value in values:
        updates, state = ours.update(params, state, value=value)
        wanted, expected = update(params, expected, value=value)
        assert_same_bits(updates, wanted)
        assert type(state) is type(expected)
        np.testing.assert_allclose(np.array(state), np.array(expected), rtol=1e-6)


@given(
    METRICS,
    st.integers(0, 3),
    st.integers(0, 3),
    st.sampled_from(["min", "max"]),
    st.sampled_from(["rel", "abs"]),
    st.sampled_from([0, 0.1, 2.0]),
)
def test_positive_metrics_follow_torch(values, patience, cooldown, mode, threshold_mode, threshold):
    arguments = {"patience": patience, "cooldown": cooldown, "mode": mode, "min_lr": [0.01, 0]}
    arguments |= {"threshold_mode": threshold_mode, "threshold": threshold / 3, "eps": 1e-4}
    ours, theirs = sbt.ReduceLROnPlateau, torch.optim.lr_scheduler.ReduceLROnPlateau
    assert issubclass(ours, theirs)
    assert torch_rates(ours, values, **arguments) == torch_rates(theirs, values, **arguments)


def test_an_improvement_never_reduces():
    assert scales([3, 2, 2, 1], patience=0) == [1, 1, 0.5, 0.5]
    assert scales([3, -1], rtol=1) == [1, 1]


def test_negative_metrics():
    assert scales([-1, -1, -1.05, -1.2], rtol=0.1) == [1, 0.5, 0.25, 0.25]
    assert scales([-1, -0.95, -0.8], rtol=0.1, mode="max") == [1, 0.5, 0.5]
    rates, _ = torch_rates(sbt.ReduceLROnPlateau, [-1, -0.95], threshold=0.1, patience=0)
    assert rates[-1][1] == pytest.approx(0.01)


@pytest.mark.parametrize("bad", [NAN, INF, -INF])
@pytest.mark.parametrize("mode", ["min", "max"])
def test_what_is_not_finite_never_becomes_the_best(bad, mode):
    better = 1 if mode == "max" else -1
    assert scales([bad, 0, bad, better], mode=mode) == [0.5, 0.5, 0.25, 0.25]
    windows = [0, 0, bad, 0, better, better]
    assert scales(windows, mode=mode, accumulation_size=2) == [1, 1, 1, 0.5, 0.5, 0.5]
    assert torch_rates(sbt.ReduceLROnPlateau, [2.0, bad], mode=mode)[1]["best"] == 2


def test_a_float16_scale_never_reaches_zero_and_a_level_bfloat16_metric_does_not_improve():
    assert scales([1] * 12, factor=0.1, scale_dtype="float16")[-1] == 2.0**-24
    tx, params = sbo.reduce_on_plateau(0.5, 1), jnp.ones(1, jnp.bfloat16)
    state = tx.init(params)
    for _ in range(3):
        _, state = tx.update(params, state, value=1.005)
    assert state.scale == 0.25


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_same_bits_on_every_backend(rng, backend):
    arguments = {
        "factor": 0.3,
        "patience": 1,
        "cooldown": 1,
        "accumulation_size": 3,
        "min_scale": 0.02,
    }
    machine, reference = sb.plateau(**arguments, compiled=backend.compiled), sb.plateau(**arguments)
    state, expected = machine.init(), reference.init()
    for value in as_dtype(rng.normal(size=45), "float32"):
        state, expected = (
            machine.update(state, backend.put(value)),
            reference.update(expected, value),
        )
        assert_same_bits(state, expected)
    assert type(state.scale) is type(backend.put(value))
    assert expected.scale == np.float32(0.02)


def test_torch_compile():
    machine = sb.plateau(0.5, 1)
    update, state = (
        torch.compile(machine.update, fullgraph=True, backend="aot_eager"),
        machine.init(torch.ones(1)),
    )
    assert [float((state := update(state, torch.tensor(1.0))).scale) for _ in range(3)] == [
        1,
        0.5,
        0.25,
    ]


FLOORS = [
    0.1,
    np.float64(0.1),
    np.array(0.1),
    jnp.float32(0.1),
    torch.tensor(0.1, dtype=torch.float64),
]


@pytest.mark.parametrize("floor", FLOORS, ids=lambda x: type(x).__name__)
@pytest.mark.parametrize(
    ("leaves", "narrow", "wide"),
    [
        (["float16"], "float16", "float16"),
        (["bfloat16", "float32"], "bfloat16", "float32"),
        (["float16", "bfloat16"], "float32", "float32"),
    ],
)
def test_dtypes_never_change_down_to_the_floor(floor, leaves, narrow, wide):
    params = [jnp.ones(2, dtype) for dtype in leaves]
    tx = sbo.reduce_on_plateau(0.5, 1, cooldown=1, accumulation_size=2, min_scale=floor)
    first = tx.init(params)
    assert [x.dtype for x in first] == [narrow, wide, "int32", "int32", "int32", wide]

    def advance(state, value):
        updates, state = tx.update(params, state, value=value)
        assert [x.dtype for x in updates] == leaves
        return state, state.scale

    def guarded(state, value):
        return jax.lax.cond(value > 0, advance, lambda s, _: (s, s.scale), state, value)

    expected = as_dtype([1] * 3 + [0.5] * 4 + [0.25] * 4 + [0.125] * 4 + [0.1] * 9, narrow)
    assert_same_bits(jax.lax.scan(guarded, first, jnp.ones(24))[1], expected)
    for step in (advance, jax.jit(advance)):
        state = first
        for wanted in expected:
            state, scale = step(state, 1.0)
            assert_same_bits(scale, wanted)


def test_traced_arguments():
    tx = optax.inject_hyperparams(sbo.reduce_on_plateau)(factor=0.5, patience=1, min_scale=0.3)
    params = jnp.ones(1, jnp.bfloat16)
    state = tx.init(params)
    for _ in range(3):
        updates, state = jax.jit(tx.update)(params, state, value=1.0)
    assert_same_bits(updates, as_dtype([0.3], "bfloat16"))


def test_bfloat16_weights_keep_moving_at_a_reduced_rate():
    tx = sbo.adam(1e-2, plateau=sb.plateau(0.1, 1, min_scale=0.01))
    params = grads = jnp.ones(4, jnp.bfloat16)

    def step(carry, _):
        updates, state = tx.update(grads, carry[1], carry[0], value=1.0)
        return (optax.apply_updates(carry[0], updates), state), None

    (params, state), _ = jax.lax.scan(step, (params, tx.init(params)), length=1002)
    assert state.plateau.scale == np.float32(0.01)
    assert_same_bits(params, as_dtype([1 - 1e-2 - 1e-3 - 1000 * 1e-4] * 4, "bfloat16"))
    with pytest.raises(TypeError, match="value=loss"):
        tx.update(grads, state, params)


@pytest.mark.parametrize(
    "arguments",
    [
        {"factor": 1},
        {"factor": 0},
        {"rtol": 2},
        {"atol": -1},
        {"patience": -1},
        {"mode": "low"},
        {"accumulation_size": 0},
        {"min_scale": NAN},
        {"scale_dtype": "int32"},
    ],
    ids=str,
)
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))} must be"):
        sb.plateau(**arguments)


def test_bad_values_and_states():
    machine = sb.plateau()
    with pytest.raises(TypeError, match="value must be one real number"):
        machine.update(machine.init(), np.ones(3))
    with pytest.raises(ValueError, match="which init does not make"):
        machine.update(machine.init()._replace(count=np.array(0.0)), 1.0)
