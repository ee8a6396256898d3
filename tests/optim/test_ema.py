"""The moving average, in its functional and its torch form."""

import copy
import gc
import io

import jax
import numpy as np
import optax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import samebits as sb
import samebits.optax
import samebits.torch
from samebits.optim.weights import WEIGHT_STORAGES

from support import (
    NATIVE,
    REFERENCE,
    Backend,
    as_dtype,
    assert_same_bits,
    final,
    problem,
    sharding,
    train,
)

TORCH, JAX = Backend("torch", True), Backend("jax", True)


def averaged(params, gradients, backend, **options):
    """The average of a run of SGD, whose storage has a remainder of another kind."""
    opt = sb.sgd(1e-3, weights="kahan", compiled=backend.compiled)
    ema = sb.ema(0.9, compiled=backend.compiled, **options)
    state = ema.init(backend.put(params))
    for i, (weights, own) in enumerate(train(opt, params, gradients, backend)):
        state = ema.update(state, weights, own, donate=i % 2 == 1, decay=0.25 if i == 2 else None)
    return state


@pytest.mark.parametrize("weights", WEIGHT_STORAGES)
def test_same_bits(rng, weights, full):
    leaves = {d: ((4, 27), d) for d in ("bfloat16", "float16", "float32", "complex64")}
    run = problem(rng, leaves, 4)
    expected = averaged(*run, REFERENCE, weights=weights)
    assert expected.storage.step == 4
    for backend in [TORCH, JAX, *[Backend("torch", False), Backend("xla", True)] * full]:
        assert_same_bits(averaged(*run, backend, weights=weights), expected, trained=False)


@pytest.mark.parametrize("dtype", [None, "bf16"])
@pytest.mark.parametrize("weights", ["master", "kahan", "master24", "stochastic"])
def test_it_moves_in_bfloat16(weights, dtype):
    start, target = (
        as_dtype(np.full(2000, x), "float32" if dtype else "bfloat16") for x in (1, 0.75)
    )
    ema = sb.ema(0.999, weights=weights, dtype=dtype)
    state = ema.init(start)
    for _ in range(600):
        state = ema.update(state, target, donate=True)
    assert ema.value(state).dtype.name == "bfloat16"
    assert ema.master_params(state).mean() == pytest.approx(0.75 + 0.25 * 0.999**600, abs=2e-3)


@pytest.mark.parametrize("weights", WEIGHT_STORAGES)
def test_it_follows_the_masters_of_any_storage(rng, weights):
    opt, ema = sb.adam(1e-4, weights=weights), sb.ema(0.5, dtype="float32")
    start, *gradients = as_dtype(rng.normal(size=(4, 50)), "bfloat16")
    params, own = final(opt, start, gradients)
    masters = opt.master_params(params, own)
    assert_same_bits(ema.value(ema.init(params, own)), masters)
    assert_same_bits(ema.update(ema.init(start), params, own), ema.update(ema.init(start), masters))


@given(
    st.floats(0, 1), st.lists(st.floats(-1e6, 1e6, allow_subnormal=False), min_size=2, max_size=2)
)
def test_an_average_lies_between_its_ends_and_meets_them(decay, ends):
    (old, new), ema = map(np.array, ends), sb.ema(decay)
    state = ema.init(old)
    assert min(ends) - 1e-300 <= ema.value(ema.update(state, new)) <= max(ends) + 1e-300
    assert [ema.value(ema.update(state, new, decay=x)) for x in (1, 0)] == ends


def test_under_jit_with_an_optax_chain_a_warm_up_and_sharding(rng):
    tx, ema = optax.chain(optax.identity(), samebits.optax.sgd(1e-3)), sb.ema(weights="stochastic")
    start, *gradients = as_dtype(rng.normal(size=(4, 8, 3)), "bfloat16")

    @jax.jit
    def step(params, own, state, grad):
        updates, own = tx.update(grad, own, params)
        params = optax.apply_updates(params, updates)
        return params, own, ema.update(state, params, own, decay=state.storage.step / 4)

    params = jax.device_put(start, sharding("x"))
    run, expected = (params, tx.init(params), jax.jit(ema.init)(params)), ema.init(start)
    for i, (weights, own) in enumerate(train(sb.sgd(1e-3), start, gradients, NATIVE)):
        run, expected = step(*run, gradients[i]), ema.update(expected, weights, own, decay=i / 4)
    assert_same_bits(run[2], expected)
    assert ema.value(run[2]).sharding.is_equivalent_to(sharding("x"), 2)


def test_with_several_transformations_and_frozen_leaves(rng):
    params = JAX.put({k: {"w": as_dtype(rng.normal(size=4), "bfloat16")} for k in "abc"})
    parts = {"a": samebits.optax.sgd(1e-3), "b": samebits.optax.sgd(1e-3, weights="kahan")}
    tx = optax.multi_transform(parts | {"c": optax.set_to_zero()}, {k: k for k in "abc"})
    updates, state = tx.update(params, tx.init(params), params)
    found = sb.ema(dtype="float32").init(optax.apply_updates(params, updates), state).average
    for name, factor in zip("abc", (0.999, 0.999, 1), strict=True):
        expected = np.asarray(params[name]["w"], np.float32) * factor
        np.testing.assert_allclose(found[name]["w"], expected, rtol=2e-5)


def test_a_checkpoint_holds_it_exactly(rng, tmp_path):
    params, gradients = problem(rng, {"w": ((40,), "bfloat16")}, 3)
    state = averaged(params, gradients, NATIVE)
    sb.save(tmp_path / "ema.safetensors", {"ema": state})
    loaded = sb.load(tmp_path / "ema.safetensors", like={"ema": sb.ema().init(TORCH.put(params))})
    assert_same_bits(loaded["ema"], state)


def test_bad_input():
    ema, ones = sb.ema(), {"w": np.ones(3, np.float32)}
    state = ema.init(ones)
    for error, message, call in [
        (ValueError, "decay must be", lambda: sb.ema(1.5)),
        (ValueError, "decay must be", lambda: ema.update(state, ones, decay=-1)),
        (ValueError, "weights", lambda: sb.ema(weights="float32")),
        (ValueError, "dtype", lambda: sb.ema(dtype="int8")),
        (TypeError, "pass it first", lambda: ema.update(ones, state)),
        (ValueError, "lacks 'w'", lambda: ema.update(state, {"v": ones["w"]})),
        (ValueError, r"'w' is float64\[4\], but its", lambda: ema.update(state, {"w": np.ones(4)})),
        (TypeError, "holds no state", lambda: ema.update(state, ones, optax.sgd(1).init(ones))),
        (TypeError, "'w' has dtype int64", lambda: ema.init({"w": np.ones(3, int)})),
    ]:
        with pytest.raises(error, match=message):
            call()


def network(dtype=torch.bfloat16, seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5)).to(dtype)


def fit(model, opt, *after, steps=range(4)):
    for step in steps:
        x = torch.randn(6, 3, generator=torch.Generator().manual_seed(step))
        model(x.to(model[0].weight.dtype)).sin().sum().backward()
        opt.step()
        opt.zero_grad()
        for call in after:
            call()


def with_average(dtype=torch.bfloat16, /, seed=0, **options):
    model = network(dtype, seed)
    opt = samebits.torch.AdamW(model.named_parameters())
    return model, opt, samebits.torch.EMA(model, 0.9, optimizer=opt, seed=seed, **options)


@pytest.mark.parametrize("use_buffers", [False, True])
def test_against_torch_in_float64(use_buffers):
    model, opt, ema = with_average(torch.float64, use_buffers=use_buffers)
    theirs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=use_buffers)
    ema.state_dict()  # This must not start it.
    fit(model, opt, ema.update, lambda: theirs.update_parameters(model))
    with ema.swapped():
        for name, x in theirs.module.state_dict().items():
            if x.is_floating_point():
                torch.testing.assert_close(model.state_dict()[name], x, rtol=1e-13, atol=1e-15)


def test_the_two_forms_agree_whatever_wraps_the_model():
    model, functional = network(), sb.ema(0.9, weights="master24", seed=3)
    opts = [samebits.torch.AdamW(model.named_parameters())]
    ema = samebits.torch.EMA(torch.compile(model), 0.9, optimizer=opts, weights="master24", seed=3)
    states = []

    def update():
        now = samebits.torch.to_functional(opts[0])
        states.append(functional.update(states[-1] if states else functional.init(*now), *now))

    fit(model, opts[0], ema.update, update)
    assert_same_bits(ema.master_params(), functional.master_params(states[-1]))
    assert ema.updates == 4


def test_swapping_leaves_no_trace_and_forbids_what_it_would_undo():
    (model, opt, ema), (plain, other, _) = with_average(), with_average()

    def evaluate():
        with pytest.raises(KeyError), ema.swapped():  # noqa: PT012
            assert_same_bits(dict(model.named_parameters()), ema.state_dict()["average"])
            for call in (opt.step, ema.update, ema.swapped().__enter__):
                with pytest.raises(RuntimeError, match=r"Leave `swapped\(\)` first"):
                    call()
            other.step()
            raise KeyError

    fit(model, opt, ema.update, evaluate)
    fit(plain, other)
    assert_same_bits(model.state_dict(), plain.state_dict())


def test_a_float32_model_gets_all_digits_of_a_half_average():
    model, opt, ema = with_average(torch.float32, dtype=torch.bfloat16)
    wide = samebits.torch.EMA(model, 0.9)
    fit(model, opt, ema.update, wide.update)
    with ema.swapped():
        assert_same_bits(dict(model.named_parameters()), wide.master_params())


def test_it_resumes_exactly_and_brings_its_options():
    model, opt, ema = with_average(weights="master24", seed=5)
    fit(model, opt, ema.update)
    torch.save([x.state_dict() for x in (model, opt, ema)], file := io.BytesIO())
    resumed = with_average(seed=1)
    for x, saved in zip(resumed, torch.load(io.BytesIO(file.getvalue())), strict=True):
        x.load_state_dict(saved)
    for run in (model, opt, ema), resumed, copy.deepcopy(resumed):
        fit(*run[:2], run[2].update, steps=range(4, 7))
        assert_same_bits(run[2].master_params(), ema.master_params())


def test_a_state_of_another_model_changes_nothing():
    model, opt, ema = with_average()
    fit(model, opt, ema.update)
    before, layer = sb.digest(ema.master_params()), torch.nn.Linear(4, 5).bfloat16()
    for model, message in [
        (torch.nn.Sequential(layer), r"'0.weight' as bfloat16\[5, 4\], but it should be"),
        (layer, "An average of 'weight' was saved, but this one has none"),
    ]:
        with pytest.raises(ValueError, match=message):
            ema.load_state_dict(samebits.torch.EMA(model).state_dict())
    with pytest.raises(ValueError, match=r"Pass what EMA\.state_dict returned"):
        ema.load_state_dict(layer.state_dict())
    assert sb.digest(ema.master_params()) == before


def test_a_frozen_parameter_gets_an_average_once_it_trains():
    model = network()
    model[0].requires_grad_(False)
    ema = samebits.torch.EMA(model)
    ema.update()
    assert list(ema.master_params()) == ["1.weight", "1.bias"]
    model[0].requires_grad_(True)
    ema.update()
    assert_same_bits(ema.master_params()["0.bias"], model[0].bias.detach().float())


def test_its_decay_may_be_set_and_the_model_cast():
    model, opt, ema = with_average()
    fit(model, opt, ema.update)
    ema.decay = 0
    fit(model, opt, ema.update)
    assert_same_bits(list(ema.master_params().values()), opt.master_params())
    model.half()
    ema.update()
    assert_same_bits(ema.master_params()["0.bias"], model[0].bias.detach().float())


def test_a_mask_stays_a_mask():
    mask, ema = np.array([0, -np.inf], np.float32), sb.ema()
    assert_same_bits(ema.value(ema.update(ema.init(mask), mask)), mask)


def test_a_backward_pass_that_would_step_the_average_is_refused():
    model = network()
    opt = samebits.torch.AdamW(model.parameters(), release_gradients=True)
    with samebits.torch.EMA(model).swapped(), pytest.raises(RuntimeError, match="Cannot step"):
        fit(model, opt)
    assert not opt.state


def test_a_copy_of_the_model_is_refused():
    model, opt, ema = with_average()
    for other in network(), network().requires_grad_(False):
        with pytest.raises(ValueError, match="the model that is trained, not a copy"):
            samebits.torch.EMA(other, optimizer=opt).update()
    with pytest.raises(TypeError, match=r"update\(\) with no model"):
        ema.update(model)


def test_a_stock_optimizer_is_refused_with_a_remedy():
    model = network()
    with pytest.raises(TypeError, match=r"got a SGD\. Leave it out"):
        samebits.torch.EMA(model, optimizer=torch.optim.SGD(model.parameters()))
    with pytest.raises(TypeError, match="Pass the model itself"):
        samebits.torch.EMA(model.parameters())


@pytest.mark.parametrize("ending", ["frozen", "collected"])
def test_swapping_weights_that_are_no_longer_released(ending):
    model = torch.nn.Linear(2, 2)
    optimizer = samebits.torch.SGD(model.parameters(), release_gradients=True)
    ema = samebits.torch.EMA(model)
    ema.update()
    if ending == "frozen":
        model.requires_grad_(False)
    else:
        del optimizer
        gc.collect()
    with ema.swapped():
        model(x := torch.ones(2, requires_grad=True)).sum().backward()
    assert_same_bits(x.grad, model.weight.detach().sum(0))


def test_a_released_weight_that_thaws_while_it_is_swapped_is_not_stepped():
    model = network()
    opt = samebits.torch.AdamW(model.parameters(), release_gradients=True)
    ema = samebits.torch.EMA(model)
    ema.update()
    model.requires_grad_(False)
    with ema.swapped():
        assert not any(p.requires_grad for p in model.parameters())
        with pytest.raises(RuntimeError, match="Cannot step"):
            fit(model.requires_grad_(), opt)
    assert not opt.state
