"""Around the rule: loss scaling, clipping, accumulation and skipped steps."""

import functools
import math
from fractions import Fraction

import jax
import numpy as np
import optax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import samebits as sb
import samebits.optax
import samebits.torch

from support import (
    HOSTS,
    NATIVE,
    REFERENCE,
    SEVEN_BYTES,
    STOCHASTIC,
    Backend,
    as_dtype,
    assert_backends_agree,
    assert_same_bits,
    final,
    problem,
    sharding,
    some,
    threads,
    train,
    wild,
)

DYNAMIC = sb.LossScale(initial=4.0, growth_interval=3)
SCHEDULE = sb.schedules.cosine(1e-2, 20, 1e-3, warmup_steps=2)
CONTROLS = {
    "clip": {"max_grad_norm": 1.0},
    "fixed": {"loss_scale": 3.0, "skip_nonfinite": False},
    "dynamic": {"loss_scale": DYNAMIC},
    "accumulate": {"accumulate": 3, "skip_nonfinite": True},
    "all": {"max_grad_norm": 1e3, "loss_scale": DYNAMIC, "accumulate": 2, **SEVEN_BYTES},
}
JAX, TORCH = Backend("jax", True), Backend("torch", True)


def rough(rng, steps, options, leaves=None):
    """A problem in which some leaves have no gradient, and some steps overflow if they may."""
    leaves = leaves or {d: ((4, 9), d) for d in ("float32", "float16", "bfloat16")}
    params, gradients = problem(rng, leaves, steps, specials=0)
    first, second, *_ = leaves
    for i, grads in enumerate(gradients):
        if i % 3:  # Otherwise every step would be clipped.
            grads |= {
                k: as_dtype(rng.normal(size=x.shape) / 99, x.dtype.name) for k, x in grads.items()
            }
        if i % 5 == 1:
            grads[second] = None
        if i % 7 == 2 and ("loss_scale" in options or "skip_nonfinite" in options):
            grads[first].flat[i % grads[first].size] = math.inf
    return params, gradients


@pytest.mark.parametrize("name", some(CONTROLS, ["fixed", "all"]))
def test_same_bits(rng, name, full):
    make = functools.partial(sb.adamw, SCHEDULE, **CONTROLS[name])
    backends = [*HOSTS, JAX, *[Backend("xla", True)] * full]
    assert_backends_agree(make, *rough(rng, 100 if full else 30, CONTROLS[name]), backends)


def test_every_machine(rng, each_machine):
    make = functools.partial(sb.adamw, **CONTROLS["all"])
    assert_backends_agree(make, *rough(rng, 10, CONTROLS["all"]), [REFERENCE, NATIVE])


def test_the_adapters_and_torch_compile_agree(rng):
    leaves = {d: ((4, 9), d) for d in ("bfloat16", "float16")}
    params, gradients = problem(rng, leaves, 12, specials=0)
    gradients[4]["float16"][0, 0] = math.inf
    params = {name: as_dtype(rng.normal(size=x.shape), name) for name, x in params.items()}
    expected = final(sb.adamw(SCHEDULE, **CONTROLS["all"]), params, gradients)
    assert 0 < expected[1].skipped < 6

    for wrap in (
        lambda step: step,
        functools.partial(torch.compile, fullgraph=True, backend="aot_eager"),
    ):
        weights = TORCH.put(params)
        opt = samebits.torch.AdamW(weights.items(), SCHEDULE, **CONTROLS["all"])
        step = wrap(lambda opt=opt: type(opt).step(opt))
        for grads in TORCH.put(gradients):
            for name, grad in grads.items():
                weights[name].grad = grad
            step()
        assert_same_bits(samebits.torch.to_functional(opt), expected)

    tx = samebits.optax.adamw(SCHEDULE, weight_decay=0.01, **CONTROLS["all"])
    weights, state, update = params, tx.init(params), jax.jit(tx.update)
    for grads in gradients:
        updates, state = update(grads, state, weights)
        weights = optax.apply_updates(weights, updates)
    assert_same_bits((weights, samebits.optax.to_functional(state)), expected)


def test_a_tree_too_large_for_one_native_call_from_jax(rng):
    leaves = {f"w{i}": ((i % 3 + 1,), "bfloat16") for i in range(45)}
    params, gradients = rough(rng, 6, CONTROLS["all"], leaves)
    make = functools.partial(sb.adamw, SCHEDULE, **CONTROLS["all"])
    assert_backends_agree(make, params, gradients, [NATIVE, JAX])


def test_against_torch(rng):
    start = {name: rng.normal(size=7) for name in "ab"}
    gradients = [{name: rng.normal(size=7) * (1 + i % 8) for name in "ab"} for i in range(24)]
    scaled = [{name: 1024 * x for name, x in grads.items()} for grads in gradients]
    opt = sb.adamw(0.1, max_grad_norm=12.0, loss_scale=1024, accumulate=2)
    weights = TORCH.put(start)
    peer, clipped = torch.optim.AdamW(weights.values(), 0.1), set()
    for i, (params, state) in enumerate(train(opt, start, scaled)):
        if i % 2:
            for name, weight in weights.items():
                weight.grad = torch.tensor(gradients[i - 1][name] + gradients[i][name]) / 2
            norm = torch.nn.utils.clip_grad_norm_(weights.values(), 12.0)
            peer.step()
            clipped.add(bool(norm > 12))
            assert state.grad_norm == pytest.approx(float(norm), rel=1e-6)
        for name, weight in weights.items():
            np.testing.assert_allclose(params[name], weight, atol=1e-6)
        assert (state.step, state.pending) == divmod(i + 1, 2)
    assert clipped == {False, True}


def test_gradients_are_only_read_and_accumulate_in_float32():
    gradients = [as_dtype([x], "bfloat16") for x in (256, 1, 1, 2)]
    for grad in gradients:
        grad.flags.writeable = False
    opt, weight = (
        sb.sgd(1.0, accumulate=4, max_grad_norm=1e3, loss_scale=0.5),
        np.zeros(1, np.float32),
    )
    state = opt.init(weight)
    for grad in gradients:
        opt.step(weight, grad, state, donate=True)
    assert weight == -130


def norm_of(grads, backend=NATIVE):
    opt = sb.sgd(max_grad_norm=math.inf, weights="nearest", compiled=backend.compiled)
    return final(opt, grads, [grads], backend)[1].grad_norm


@given(st.integers(-126, 126), st.integers(0, 60), st.integers(1, 3000), st.integers(0, 99))
def test_the_norm_is_accurate_at_any_scale_and_the_same_in_any_order(top, span, size, seed):
    rng = np.random.default_rng(seed)
    x = np.ldexp(rng.uniform(1, 2, size), np.maximum(top - rng.integers(0, span + 1, size), -126))
    x = (x * rng.choice([-1, 1], size)).astype(np.float32)
    exact = math.sqrt(sum(Fraction(float(value)) ** 2 for value in x))
    norm = norm_of([x])
    if exact > float(np.finfo(np.float32).max) * (1 + 1e-6):
        assert norm == math.inf
    else:
        assert float(norm) == pytest.approx(exact, rel=1e-6, abs=0)
    assert_same_bits(norm_of(np.split(rng.permutation(x), sorted(rng.integers(0, size, 2)))), norm)


@pytest.mark.parametrize("size", [2.0**-13, 2.0**-12, 1.0, np.nextafter(np.float32(8), 0), 8.0])
def test_the_norm_on_both_sides_of_where_one_pass_is_enough(size):
    x = np.full(1 << 14, size, np.float32)
    assert float(norm_of(x)) == pytest.approx(128 * float(size), rel=2e-7)
    assert_same_bits(norm_of(x), norm_of(x, REFERENCE))


def test_the_norm_of_many_small_beside_one_large(monkeypatch):
    x = np.full(1 << 24, 2.0**-14 / 3, np.float32)
    x[12345] = 1
    with threads(3, monkeypatch):
        for scaled in (x, x / 32, x / 1024):
            assert float(norm_of(scaled)) == pytest.approx(
                np.linalg.norm(scaled.astype(float)), rel=2e-7
            )


def test_the_norm_under_sharding(rng):
    grads = {"a": wild(rng, (8, 12), "float32"), "b": wild(rng, (4, 4), "bfloat16")}
    opt = sb.sgd(max_grad_norm=1.0, loss_scale=DYNAMIC)
    expected = opt.step(grads, grads, opt.init(grads))
    for spec in (("x",), (None, "x")):
        x = jax.device_put(grads, sharding(*spec))
        assert_same_bits(jax.jit(opt.step)(x, x, opt.init(x)), expected)


@pytest.mark.parametrize(
    ("dtype", "size"), [("float32", 3e38), ("float64", 1e300), ("float32", 1e-30)]
)
def test_clipping_is_right_even_where_the_norm_is_no_float32(dtype, size):
    limit = min(size, 1.0)
    grad = np.full(4, size, dtype)
    weight, state = final(sb.sgd(1e10, max_grad_norm=limit * 1.5), np.zeros(4, dtype), [grad])
    np.testing.assert_allclose(weight, -0.75e10 * limit, rtol=1e-6)
    assert float(state.grad_norm) == (math.inf if size > 1 else pytest.approx(2 * size, 1e-6, 0))


def test_the_norm_is_nan_unless_asked_for_and_zero_for_zeros():
    zeros = np.zeros(3, np.float32)
    assert np.isnan(final(sb.sgd(), zeros, [zeros])[1].grad_norm)
    weight, state = final(sb.sgd(max_grad_norm=1.0), zeros, [zeros])
    assert (state.grad_norm, weight.tolist()) == (0, [0, 0, 0])


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_an_overflow_leaves_out_its_whole_window(rng, bad, accumulate):
    params = {name: as_dtype(rng.normal(size=40), "float16") for name in "abc"}
    good = [{name: rng.permutation(x) for name, x in params.items()} for _ in range(2 * accumulate)]
    spoiled = [dict(grads) for grads in good[:accumulate]]
    spoiled[0]["b"] = spoiled[0]["c"] = as_dtype([1] * 39 + [bad], "float16")
    opt = sb.adamw(SCHEDULE, loss_scale=8.0, accumulate=accumulate, **STOCHASTIC)
    assert final(opt, params, spoiled)[1].first_nonfinite == 1
    weights, state = final(opt, params, good[:accumulate] + spoiled + good[accumulate:])
    assert state.skipped == 1
    assert_same_bits((weights, state._replace(skipped=np.int32(0))), final(opt, params, good))


def test_the_scale_grows_backs_off_and_raises_at_its_floor():
    policy = sb.LossScale(1.0, growth_interval=2, minimum=0.125, maximum=2.0)
    params, opt = {"a": np.ones(1), "b": np.ones(1)}, sb.sgd(loss_scale=policy)
    bad = params | {"b": np.full(1, math.nan)}
    run = train(opt, params, [params] * 4 + [bad, params] + [bad] * 4)
    assert [float(next(run)[1].loss_scale) for _ in range(9)] == [
        1,
        2,
        2,
        2,
        1,
        1,
        0.5,
        0.25,
        0.125,
    ]
    with pytest.raises(FloatingPointError, match="'b' is not finite"):
        next(run)

    params, bad = JAX.put(jax.tree.map(np.float32, (params, bad)))
    state, step = opt.init(params), jax.jit(opt.step)
    for _ in range(5):
        params, state = step(params, bad, state)
    assert (state.loss_scale, state.skipped, state.step) == (0.125, 5, 0)
    with pytest.raises(FloatingPointError, match="'b' is not finite"):
        opt.check(state)


def test_a_run_goes_on_after_the_error_at_the_floor():
    weight, opt = np.ones(1), sb.sgd(loss_scale=sb.LossScale(1.0, minimum=1.0), accumulate=2)
    state = opt.init(weight)
    step = functools.partial(opt.step, weight, state=state, donate=True)
    step(np.full(1, math.inf))
    with pytest.raises(FloatingPointError):
        step(np.ones(1))
    step(np.ones(1))
    step(np.ones(1))
    assert (state.step, state.skipped, state.good_steps) == (1, 1, 1)


@pytest.mark.parametrize("scale", [None, 1024.0, sb.LossScale(2.0, maximum=4.0)], ids=str)
def test_a_state_with_another_loss_scale_is_refused_until_it_is_converted(scale):
    weight, opt = np.ones(1), sb.sgd(1.0, loss_scale=scale)
    state = sb.sgd(loss_scale=8.0).init(weight)
    with pytest.raises(ValueError, match="loss scale is 8, which does not fit"):
        opt.step(weight, weight, state)
    weight, state = opt.convert(weight, state)
    assert opt.step(weight, weight * state.loss_scale, state)[0] == 0


def test_scale_trains_a_pure_float16_model():
    def run(**options):
        weight = torch.zeros(4, dtype=torch.float16, requires_grad=True)
        opt = samebits.torch.Adam([weight], 0.05, eps=1e-15, **options)
        for _ in range(60):
            opt.zero_grad()
            opt.scale(((weight - 1) ** 2).float().sum() * 1e-9).backward()
            opt.step()
        return weight.detach(), opt

    assert not run()[0].any()
    weight, opt = run(loss_scale=sb.LossScale(2.0**48, maximum=2.0**48))
    assert (abs(weight - 1) < 0.2).all()
    assert opt.skipped > 0
    assert opt.applied + opt.skipped == 60


def test_grad_scaler_gives_the_weights_of_our_own_scaling():
    results = []
    for own in (False, True):
        weight = torch.ones(3, requires_grad=True)
        scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=3, enabled=not own)
        opt = samebits.torch.AdamW([weight], SCHEDULE, loss_scale=DYNAMIC if own else None)
        for step in range(12):
            opt.zero_grad()
            scaler.scale(opt.scale((weight**2).sum() * (math.inf if step == 5 else 1))).backward()
            scaler.step(opt)
            scaler.update()
        results.append((weight, opt.applied, opt.loss_scale * scaler.get_scale()))
    assert_same_bits(*results)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_grad_norm": 0.0}, "max_grad_norm must be in"),
        ({"max_grad_norm": math.nan}, "max_grad_norm must be in"),
        ({"loss_scale": 0.0}, "loss_scale must be in"),
        ({"loss_scale": math.inf}, "loss_scale must be in"),
        ({"accumulate": 0}, "accumulate must be from 1"),
        ({"loss_scale": DYNAMIC, "skip_nonfinite": False}, "overflows on purpose"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        sb.adamw(**options)


@pytest.mark.parametrize(
    "field", ["initial", "growth_interval", "growth_factor", "backoff_factor", "minimum", "maximum"]
)
def test_bad_loss_scale(field):
    with pytest.raises(ValueError, match=field):
        sb.LossScale(**{field: 0})
