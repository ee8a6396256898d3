"""Schedules: DeePMD-kit's values, within 1 ulp of mpmath, and the same bits everywhere."""

import copy
import dataclasses
import json
import pickle

import jax
import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import samebits as sb
from samebits.arrays import dtypes
from samebits.schedules import constant, cosine, exponential, from_config, join, linear, wsd

from support import BACKENDS, as_dtype, assert_same_bits, final, host, some, ulps

LAST = 2**31 - 1
COMMON = {"start_lr": 1e-3, "stop_lr": 1e-8, "num_steps": 10**6, "warmup_steps": 10**4}
WORKED = [
    (exponential(**COMMON, decay_steps=1000), 3.351602651e-6, 2.392147081e-8),
    (exponential(**COMMON, decay_steps=1000, smooth=True), 3.332170941e-6, 2.392147081e-8),
    (cosine(**COMMON), 5.071446692e-4, 1.410407490e-5),
    (wsd(**COMMON), 1e-3, 3.999880004e-8),
    (wsd(**COMMON, decay_type="cosine"), 1e-3, 8.535548551e-4),
    (wsd(**COMMON, decay_type="linear"), 1e-3, 7.500025e-4),
]
LONG = [
    cosine(3e-4, LAST, 0.0, warmup_steps=123_456_789, warmup_start_factor=0.1),
    cosine(1e-20, 2**24 + 1, 0.3),
    linear(0.7, LAST - 5, 0.0),
    wsd(1e-3, LAST, 1e-30, decay_phase_ratio=0.9),
    exponential(10.0, LAST, 0.0, decay_steps=7, decay_rate=1 - 2e-7),
    exponential(1e-3, LAST, stop_lr_ratio=1e-12, smooth=True, warmup_ratio=0.01),
    exponential(1.0, 10**6, 0.0, decay_steps=3, decay_rate=0.1),
]
JOINED = join([constant(1e-3, 100), cosine(1e-3, 500, 0.0), constant(5.0)], [300, 900])
ALL = [schedule for schedule, *_ in WORKED] + LONG


def exact(schedule, step):
    """DeePMD-kit's formulas, in mpmath, held at num_steps."""
    c = {k: mpmath.mpf(x) if isinstance(x, float) else x for k, x in schedule.to_config().items()}
    a, z, warmup = c["start_lr"], c["stop_lr"], c["warmup_steps"]
    step, length = min(mpmath.mpf(step), c["num_steps"]), c["num_steps"] - warmup
    if step < warmup:
        return a * (c["warmup_start_factor"] + (1 - c["warmup_start_factor"]) * step / warmup)
    t, curve = step - warmup, c.get("decay_type", c["type"])
    if curve == "exponential":
        rate = c["decay_rate"] or (max(z, mpmath.mpf(1e-10)) / a) ** (
            mpmath.mpf(c["decay_steps"]) / length
        )
        k = t / c["decay_steps"]
        return max(a * rate ** (k if c["smooth"] else mpmath.floor(k)), z)
    falling = length
    if c["type"] == "wsd":
        falling = max(1, min(int(float(c["decay_phase_ratio"]) * c["num_steps"]), length))
    u = max(0, (t - (length - falling)) / falling)
    if curve == "inverse_linear":
        return 1 / (u / z + (1 - u) / a)
    return z + (a - z) * ((1 + mpmath.cospi(u)) / 2 if curve == "cosine" else 1 - u)


def telling_steps(rng, schedule, count):
    """Random steps, and steps at every distance from the start, the warm-up's end and the end."""
    marks = np.array([0, schedule.warmup_steps, schedule.num_steps])[:, None]
    offsets = (2 ** rng.uniform(-1, 31, count) * rng.choice([-1, 1], count)).astype(np.int64)
    steps = np.concatenate(
        [rng.integers(0, schedule.num_steps + 1, count), (marks + offsets).ravel()]
    )
    return np.unique(np.clip(steps, 0, LAST)).astype(np.int32)


def assert_within_one_ulp(schedule, steps):
    with mpmath.workprec(200):
        truth = np.array([exact(schedule, step) for step in steps.tolist()])
        for dtype in dtypes.WIDE:
            normal = np.array(truth >= np.finfo(dtype).tiny, bool)
            rates = schedule(steps, dtype=dtype)
            assert ulps(rates[normal], truth[normal], dtype).max(initial=0) <= 1
            assert not rates[~normal].any()


@pytest.mark.parametrize(("schedule", "middle", "late"), WORKED, ids=lambda x: str(x)[:6])
def test_the_values_of_deepmd_kit(schedule, middle, late):
    assert [schedule(s) for s in (0, 5000, 10**4, 10**6, 10**30)] == [0, 5e-4, 1e-3, 1e-8, 1e-8]
    assert [schedule(500_500), schedule(925_000)] == pytest.approx([middle, late], rel=1e-9)


@pytest.mark.parametrize("schedule", ALL, ids=repr)
def test_within_one_ulp_at_any_step(rng, schedule):
    steps = telling_steps(rng, schedule, 400)
    assert_within_one_ulp(schedule, steps)
    assert_within_one_ulp(schedule, steps[::10] + 0.375)


@given(
    st.sampled_from([cosine, linear, wsd, lambda *a, **k: exponential(*a, **k, decay_steps=1)]),
    st.floats(1e-8, 10),
    st.floats(1e-8, 1),
    st.integers(2, LAST),
    st.floats(0, 0.5),
)
def test_any_schedule_is_accurate_and_falls(make, start, ratio, length, warmup):
    schedule = make(start, length, stop_lr_ratio=ratio, warmup_ratio=warmup)
    steps = telling_steps(np.random.default_rng(length), schedule, 20)
    assert_within_one_ulp(schedule, steps)
    rates = schedule(steps[steps >= schedule.warmup_steps])
    assert rates.min() >= np.float32(schedule.stop_lr)
    assert (np.diff(rates) <= np.spacing(rates[:-1])).all()


@pytest.mark.parametrize("dtype", some(dtypes.WIDE, ["float32"]))
@pytest.mark.parametrize(
    "schedule", some([LONG[0], LONG[3], LONG[4], JOINED], [LONG[0]]), ids=lambda s: s.kind
)
def test_same_bits_everywhere(rng, schedule, dtype):
    steps = np.concatenate([telling_steps(rng, LONG[0], 300), np.arange(1000, dtype=np.int32)])
    steps = steps[:1400].reshape(2, 7, 100)
    expected = schedule(steps, dtype=dtype, compiled=False)
    with jax.enable_x64(dtype == "float64"):
        for backend in BACKENDS:
            put = backend.put(steps)
            rates = schedule(put, dtype=dtype, compiled=backend.compiled)
            assert type(rates) is type(put)
            assert_same_bits(rates, expected, backend)
        assert_same_bits(jax.jit(lambda s: schedule(s, dtype=dtype))(steps), expected)
    compiled = torch.compile(
        lambda s: schedule(s, dtype=dtype), fullgraph=True, backend="aot_eager"
    )
    assert_same_bits(compiled(torch.from_numpy(steps)), expected)


@pytest.mark.parametrize("dtype", dtypes.INTEGERS + dtypes.FLOATS)
def test_the_steps_dtype_never_lowers_the_precision(dtype):
    schedule, largest = WORKED[1][0], np.iinfo(dtype).max if "int" in dtype else 499_712
    steps = as_dtype(np.array([0, 96, largest], dtype if "int" in dtype else None), dtype)
    expected = schedule(np.minimum(steps.astype(np.float64), LAST).astype(np.int32))
    for backend in BACKENDS[:4]:
        assert_same_bits(schedule(backend.put(steps), compiled=backend.compiled), expected)


def test_types_of_results():
    schedule = cosine(1.0, 10, 0.25)
    assert (type(schedule(3)), type(schedule(3.5)), schedule(15)) == (float, float, 0.25)
    assert schedule(3) == schedule(np.array(3), dtype="float64") != schedule(np.int64(3))
    assert_same_bits(schedule([[0, 10]]), np.float32([[1, 0.25]]))
    assert_same_bits(schedule([]), np.float32([]))
    assert_same_bits(jax.vmap(schedule)(jax.numpy.arange(11)), schedule(range(11)))


def test_a_staircase_holds_its_last_stair_and_join_restarts():
    stairs = exponential(1.0, 10, 0.01, decay_steps=4, decay_rate=0.5)
    assert stairs([3, 4, 9, 10, 99]).tolist() == [1, 0.5, 0.25, 0.25, 0.25]
    assert [JOINED(s) for s in (50, 299, 550, 899, 900)] == [5e-4, 1e-3, 5e-4, 0, 5]
    assert cosine(2.0, 0, 1.0)(5) == 2


@pytest.mark.parametrize(("length", "used"), [(1010, 100), (1009, 11), (50, 1)])
def test_decay_steps_is_replaced_with_a_warning(length, used):
    with pytest.warns(
        UserWarning, match=f"decay_steps=5000 is not below .* decay_steps={used} is used"
    ):
        assert exponential(1.0, length, 0.1) == exponential(1.0, length, 0.1, decay_steps=used)


@pytest.mark.parametrize("schedule", [*ALL, JOINED], ids=lambda s: s.kind)
def test_schedules_are_frozen_values(schedule):
    for twin in (
        pickle.loads(pickle.dumps(schedule)),
        copy.deepcopy(schedule),
        eval(repr(schedule)),
        from_config(json.loads(json.dumps(schedule.to_config()))),
    ):
        assert (twin, hash(twin)) == (schedule, hash(schedule))
    assert cosine(1.0, 5, 0.0) != linear(1.0, 5, 0.0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        schedule.warmup_steps = schedule.boundaries = 3


def test_from_config_reads_what_loaders_deliver():
    block = {"start_lr": "1e-3", "stop_lr": " 1E-8", "decay_steps": 1e3, "warmup_steps": "1e4"}
    block |= {
        "_comment": "that's all",
        "decay_rate": None,
        "smooth": "False",
        "scale_by_worker": "none",
    }
    expected = WORKED[0][0]
    assert from_config(block | {"stop_steps": 1e6}) == expected
    assert from_config(block | {"type": "exp"}, num_steps=10**6) == expected
    assert from_config(block | {"num_steps": "1_000_000"}, num_steps=1e6) == expected
    assert from_config({"type": "constant", "lr": 1}, num_steps=5) == constant(1.0)


def test_words_in_any_letter_case():
    block = {"start_lr": 1, "stop_lr": 0, "scale_by_worker": "None"}
    assert from_config(block | {"type": "Cosine"}, 10) == cosine(1, 10, 0)
    block |= {"type": "WSD ", "decay_type": "Linear"}
    assert from_config(block, 10) == wsd(1, 10, 0, decay_type="linear")


def test_an_exponential_block_without_stop_lr():
    block = {"start_lr": 0.005, "decay_steps": 5000}
    with pytest.warns(UserWarning, match="5e-8 is used.*Add stop_lr"):
        assert from_config(block, 10**6) == from_config(block | {"stop_lr": 5e-8}, 10**6)
    assert from_config(block | {"stop_lr_ratio": 0.5}, 10**6).stop_lr == 0.0025

    old = from_config(block | {"decay_rate": 0.9}, 10**6)  # It ends far below 5e-8.
    for step in (0, 4999, 5000, 777_777, 10**6):
        assert old(step) == pytest.approx(0.005 * 0.9 ** (step // 5000), rel=1e-12, abs=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strat_lr": 1}, "no key 'strat_lr'. Did you mean 'start_lr'"),
        ({"type": "cosin"}, "Did you mean 'cosine'"),
        ({"start_lr": "0,001"}, "start_lr must be a number such as"),
        ({"num_steps": 10.5}, "whole number of steps"),
        ({"stop_steps": 11}, "given twice: num_steps is 10 and stop_steps is 11"),
        ({"num_steps": None}, "needs the key 'num_steps'"),
        ({"stop_lr": None}, "exactly one of stop_lr and stop_lr_ratio"),
        ({"decay_steps": 5}, "type 'cosine' has no key 'decay_steps'"),
        ({"scale_by_worker": "linear"}, "scale_by_worker is not applied"),
    ],
)
def test_bad_configs(changes, message):
    with pytest.raises(ValueError, match=message):
        from_config({"type": "cosine", "start_lr": 1, "stop_lr": 0, "num_steps": 10} | changes)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cosine("1e-3", 10, 0), TypeError, r"start_lr must be a number.*float\(\)"),
        (lambda: cosine(0, 10, 0), ValueError, r"start_lr must be in \(0, inf\)"),
        (lambda: cosine(1, 1e6, 0), TypeError, r"num_steps must be an integer.*int\(\)"),
        (lambda: cosine(1, -1, 0), ValueError, "num_steps must be from 0"),
        (lambda: cosine(1, 10), ValueError, "exactly one of stop_lr and stop_lr_ratio"),
        (lambda: cosine(1, 10, 0, stop_lr_ratio=0), ValueError, "exactly one"),
        (lambda: cosine(1, 10, 0, warmup_steps=10), ValueError, "must be below num_steps"),
        (lambda: cosine(1, 10, 0, warmup_steps=1, warmup_ratio=0.1), ValueError, "only one"),
        (lambda: cosine(1, 10, 0, warmup=1), TypeError, "Did you mean 'warmup_"),
        (lambda: exponential(1, 10, 0, decay_steps=0), ValueError, "decay_steps must be from 1"),
        (lambda: exponential(1, 10, 2), ValueError, "at most start_lr"),
        (lambda: wsd(1, 10, 0), ValueError, "cannot reach stop_lr=0"),
        (lambda: wsd(1, 10, 1, decay_phase_ratio=0), ValueError, "decay_phase_ratio must be in"),
        (lambda: join([JOINED] * 3, [5, 5]), ValueError, "must increase"),
        (lambda: join([JOINED] * 2, []), ValueError, "one step between each two"),
        (lambda: JOINED(-1), ValueError, "step must be 0 or more, got -1"),
        (lambda: JOINED(float("nan")), ValueError, "step must be 0 or more"),
        (lambda: JOINED(torch.tensor([3, -2])), ValueError, "got -2"),
        (lambda: JOINED(jax.numpy.array(-2)), ValueError, "got -2"),
        (lambda: JOINED("5"), TypeError, "step must be a number, a list or an array"),
        (lambda: JOINED([True]), TypeError, "integers or floats"),
        (lambda: JOINED([1], dtype="float16"), ValueError, "dtype must be one of"),
        (lambda: JOINED(jax.numpy.array(1), dtype="float64"), ValueError, "x64 is off"),
        (lambda: sb.adam(lambda step: 1.0), TypeError, "must come from samebits.schedules"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_traced_negative_step_gives_nan():
    assert np.isnan(jax.jit(JOINED)(-1))


@pytest.mark.parametrize("backend", some([*BACKENDS[:4], *BACKENDS[-2:]], BACKENDS[:-1]), ids=str)
def test_an_optimizer_follows_its_own_count_from_zero(rng, backend):
    schedule = cosine(0.1, 6, 0.01, warmup_steps=2)
    w, *gradients = as_dtype(rng.normal(size=(9, 20)), "bfloat16")
    actual = final(sb.adamw(schedule, compiled=backend.compiled), w, gradients, backend)
    expected = w, sb.adamw().init(w)
    for step, grad in enumerate(gradients):
        expected = sb.adamw(schedule([step])[0]).step(expected[0], grad, expected[1])
    assert_same_bits(actual, expected)
    assert host(actual[1].step) == 8
