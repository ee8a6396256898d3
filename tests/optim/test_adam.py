"""Adam is right: against torch.optim in float64, and on inputs that broke other libraries."""

import numpy as np
import pytest
import torch

import samebits as sb

from support import BF16, as_dtype, assert_same_bits, final, train


def single(x):
    return float(np.float32(x))


def run_torch(kind, weight, gradients, dtype, **hyper):
    p = torch.nn.Parameter(torch.from_numpy(weight).to(dtype, copy=True))
    opt = kind([p], **hyper)
    for grad in gradients:
        p.grad = torch.from_numpy(grad).to(dtype)
        opt.step()
    return [x.detach().numpy() for x in (p, opt.state[p]["exp_avg"], opt.state[p]["exp_avg_sq"])]


def run_ours(kind, weight, gradients, **hyper):
    weight, state = final(kind(**hyper), weight, gradients)
    return weight, state.buffers["exp_avg"], state.buffers["exp_avg_sq"]


PAIRS = [(sb.adam, torch.optim.Adam), (sb.adamw, torch.optim.AdamW)]
OPTIONS = [{}, {"amsgrad": True}, {"maximize": True}, {"betas": (0.25, 0.5)}, {"weight_decay": 0.0}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_float32_error_is_no_larger_than_torchs(rng, ours, theirs, options):
    weight = as_dtype(rng.normal(0, 0.02, 20_000), "float32")
    gradients = as_dtype(rng.normal(0, 0.01, (200, 20_000)), "float32")
    hyper = {"lr": single(1e-3), "betas": (single(0.9), single(0.999)), "eps": single(1e-8)}
    hyper |= {"weight_decay": single(0.01)} | options
    exact = run_torch(theirs, weight, gradients, torch.float64, **hyper)
    stock = run_torch(theirs, weight, gradients, torch.float32, **hyper)
    # With a small beta2, v shows that torch fuses a multiply-add: two roundings to our three.
    bounds = 1.25, 1.25, 1.3 if "betas" in options else 1.25
    found = run_ours(ours, weight, gradients, **hyper)
    for a, b, truth, bound in zip(found, stock, exact, bounds, strict=True):
        assert np.linalg.norm(a - truth) <= bound * np.linalg.norm(b - truth)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_float64_and_complex_follow_torch(rng, ours, theirs, options, dtype):
    weight, *gradients = rng.normal(size=(41, 50)).view(dtype)
    hyper = {"weight_decay": 0.1} | options
    expected = run_torch(theirs, weight, gradients, getattr(torch, dtype), **hyper)
    for actual, truth in zip(run_ours(ours, weight, gradients, **hyper), expected, strict=True):
        np.testing.assert_allclose(actual, truth, rtol=1e-12, atol=1e-15)


def test_eps_does_not_vanish_in_float16():
    params, _ = final(sb.adam(), np.ones(2, np.float16), [np.float16([0, 1e-4])])
    assert params.tolist() == [1, np.float16(0.999)]


def test_bfloat16_moments_do_not_stall():
    ones = np.ones(4096, BF16)
    _, state = final(sb.adam(moments="bfloat16"), ones, [ones] * 3000)
    mean = state.buffers["exp_avg_sq_bfloat16"].astype(np.float64).mean()
    assert mean == pytest.approx(1 - 0.999**3000, abs=0.002)


@pytest.mark.parametrize(("weights", "end"), [("master", 0.9), ("stochastic", 0.9), ("nearest", 1)])
def test_small_updates_add_up(weights, end):
    ones = np.ones(4096, BF16)
    params, _ = final(sb.adam(lr=1e-4, weights=weights), ones, [ones] * 1000)
    assert params.astype(np.float64).mean() == pytest.approx(end, abs=0.002)


def test_betas_do_not_take_the_weights_dtype():
    params, _ = final(sb.adam(lr=0.1), np.zeros(1, BF16), [np.ones(1, BF16)] * 5)
    assert params.tolist() == [-0.5]


@pytest.mark.parametrize("weights", ["master", "stochastic"])
def test_a_rate_of_zero_changes_no_weight(weights):
    params = as_dtype([1, -2, 0.0, -0.0], "bfloat16")
    assert_same_bits(final(sb.adamw(lr=0, weights=weights), params, [np.zeros(4, BF16)])[0], params)


def test_counts_are_exact_past_2_to_the_24():
    opt, x, count = sb.adam(), np.ones(1, BF16), np.array(2**24, np.int32)
    _, state = opt.step(x, x, opt.init(x)._replace(step=count, counts=count))
    assert (state.step, state.counts) == (2**24 + 1, 2**24 + 1)


def test_a_none_gradient_leaves_its_leaf_and_count_alone(rng):
    params = {"a": rng.normal(size=3), "b": rng.normal(size=3), "absent": None}
    grad = rng.normal(size=3)
    grads = [{"a": grad, "b": b, "absent": None} for b in (None, grad)]
    (first, _), (second, state) = (
        (dict(p, b=p["b"].copy()), s) for p, s in train(sb.adam(), params, grads)
    )
    assert_same_bits(first["b"], params["b"])
    assert_same_bits(second["b"], final(sb.adam(), params["b"], [grad])[0])
    assert (state.step, state.counts) == (2, {"a": 2, "b": 1, "absent": None})


def test_overrides_set_hyperparameters_and_storage_by_name(rng):
    w = as_dtype(rng.normal(size=40), "bfloat16")
    params = {"fc": {"weight": w, "bias": w}, "norm": {"bias": w}}
    overrides = {"*.bias": {"weight_decay": 0.0}, "norm.*": {"lr": 0.5, "weights": "nearest"}}
    new, state = final(
        sb.adamw(lr=0.1, weight_decay=0.5, overrides=overrides), params, [params] * 3
    )
    for actual, hyper in [
        (new["fc"]["weight"], {"lr": 0.1, "weight_decay": 0.5}),
        (new["fc"]["bias"], {"lr": 0.1, "weight_decay": 0.0}),
        (new["norm"]["bias"], {"lr": 0.5, "weight_decay": 0.0, "weights": "nearest"}),
    ]:
        assert_same_bits(actual, final(sb.adamw(**hyper), w, [w] * 3)[0])
    assert state.buffers["remainder"]["norm"]["bias"] is None


def test_lr_scale_multiplies_the_rate(rng):
    w = as_dtype(rng.normal(size=40), "float32")
    opt = sb.adamw(lr=0.1)
    assert_same_bits(opt.step(w, w, opt.init(w), lr_scale=0.25), final(sb.adamw(lr=0.025), w, [w]))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_is_pure_unless_it_is_donated_to(rng, compiled):
    opt, w = sb.adamw(compiled=compiled), as_dtype(rng.normal(size=40), "bfloat16")
    grad, state = w.copy(), opt.init(w)
    before, grad_before = sb.digest((w, state)), sb.digest(grad)
    expected = opt.step(w, grad, state)
    assert sb.digest((w, state)) == before
    new, new_state = opt.step(w, grad, state, donate=True)
    assert new is w
    assert new_state.buffers["exp_avg"] is state.buffers["exp_avg"]
    assert_same_bits((w, state), expected)
    assert sb.digest(grad) == grad_before
