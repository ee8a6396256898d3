"""Gradients that come and go, as with experts or LayerDrop, cost no new plan and change no bit."""

import functools
import itertools

import jax
import numpy as np
import pytest
import torch

import samebits as sb
import samebits.optax
import samebits.torch
from samebits.optim import attendance, step
from samebits.targets import dispatch
from samebits.targets.triton.interpreter import interpreted

from support import HOSTS, NATIVE, SEVEN_BYTES, Backend, as_dtype, assert_same_bits, final, some

TORCH, JAX = Backend("torch", True), Backend("jax", True)
OPTIONS = {
    "plain": {},
    "all": {"max_grad_norm": 3.0, "skip_nonfinite": True, "accumulate": 2, **SEVEN_BYTES},
    "clipped": {"max_grad_norm": 1e-3, "weights": "stochastic"},
}


@pytest.fixture(autouse=True)
def plans(monkeypatch):
    """The steps that have been planned in this test."""
    attendance.attendance.cache_clear()
    built, build = [], step.StepTask.build
    monkeypatch.setattr(step.StepTask, "build", lambda *a: built.append(a[0]) or build(*a))
    return built


def restless(rng, steps, count=7):
    """The first leaf is frozen, and the second gets wider gradients than its weight."""
    params = {f"w{i}": as_dtype(rng.normal(size=(2, i)), "bfloat16") for i in range(1, count + 1)}
    gradients = [
        {
            name: as_dtype(rng.normal(size=x.shape), "float32" if name == "w2" else "bfloat16")
            if name != "w1" and (i == 0 or rng.random() < 0.6)
            else None
            for name, x in params.items()
        }
        for i in range(steps)
    ]
    return params, gradients


def with_own_plans(monkeypatch, *arguments):
    with monkeypatch.context() as patch:
        patch.setattr(attendance, "_OWN_PLANS", 10**6)
        result = final(*arguments)
    attendance.attendance.cache_clear()
    dispatch._prepared.clear()
    return result


@pytest.mark.parametrize(
    "case",
    some(
        itertools.product(OPTIONS, [*HOSTS, JAX]),
        [*itertools.product(OPTIONS, [NATIVE]), *itertools.product(["all"], [*HOSTS, JAX])],
    ),
    ids=lambda case: "-".join(map(str, case)),
)
def test_the_bits_are_those_of_a_plan_for_each_pattern(rng, monkeypatch, plans, case):
    name, backend = case
    params, gradients = restless(rng, 24)
    make = functools.partial(sb.adamw, 0.01, **OPTIONS[name])
    if name == "all":
        gradients[20]["w3"] = np.full_like(params["w3"], np.inf)
    expected = with_own_plans(monkeypatch, make(), params, gradients)
    plans.clear()
    assert_same_bits(final(make(compiled=backend.compiled), params, gradients, backend), expected)
    assert any(plan.flags.has_blanks for plan in plans)


@pytest.mark.parametrize("backend", some(["triton", "xla"], ["triton"]))
def test_the_other_targets(rng, monkeypatch, backend):
    params, gradients = restless(rng, 4, count=3)
    gradients[2]["w2"], gradients[3]["w3"] = None, None
    opt = sb.sgd(0.01, 0.9, max_grad_norm=1.0)
    expected = with_own_plans(monkeypatch, opt, params, gradients)
    monkeypatch.setattr(attendance, "_OWN_PLANS", 1)
    with interpreted():
        where = TORCH if backend == "triton" else Backend("xla", True)
        assert_same_bits(final(opt, params, gradients, where), expected)


def test_against_torch_optim(rng, plans):
    start = torch.tensor(rng.normal(size=(20, 3, 5)))
    ours, theirs = ([x.clone().T for x in start] for _ in range(2))
    rivals = samebits.torch.AdamW(ours, 0.1), torch.optim.AdamW(theirs, 0.1)
    for i in range(60):
        if i == 30:
            plans.clear()
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = (
                torch.tensor(rng.normal(size=(3, 5))).T if rng.random() < 0.7 else None
            )
        versions = [x._version for x in ours]
        for rival in rivals:
            rival.step()
        moved = [x._version > version for x, version in zip(ours, versions, strict=True)]
        assert moved == [x.grad is not None for x in ours]
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-12)
    assert not plans


def test_a_leaf_without_a_gradient_stays_the_same_array_and_causes_no_error(rng):
    params, gradients = restless(rng, 12)
    opt = sb.adamw()
    state = final(opt, params, gradients)[1]
    for donate in (False, True):
        params["w3"].flags.writeable = not donate
        grads = gradients[0] | {"w3": None, "w7": None}
        new, state = opt.step(params, grads, state, donate=donate)
        assert new["w3"] is params["w3"]


def test_a_steady_pattern_copies_no_frozen_leaf(rng, monkeypatch):
    params, gradients = restless(rng, 12)
    opt, tasks, bind = sb.adamw(), [], dispatch.bind
    monkeypatch.setattr(dispatch, "bind", lambda *a: tasks.append(a[0]) or bind(*a))
    state = opt.init(params)
    for grads in [*gradients, *[dict.fromkeys(params) | {"w3": params["w3"]}] * 2]:
        params, state = opt.step(params, grads, state)
    assert [len(task.held) for task in tasks[-2:]] == [6, 1]


def test_a_leaf_without_a_gradient_survives_donation_on_any_device(rng):
    params, gradients = restless(rng, 12, count=4)
    for device in jax.devices()[:2]:
        opt, weights = sb.sgd(), jax.device_put(params, device)
        state = opt.init(weights)
        for grads in jax.device_put(gradients, device):
            kept = [weights[name] for name in grads if grads[name] is None]
            weights, state = opt.step(weights, grads, state, donate=True)
            assert not any(x.is_deleted() for x in kept)


def test_rare_experts_do_not_each_cost_a_plan_for_all(rng, plans):
    weights = [torch.ones(2) for _ in range(60)]
    opt = samebits.torch.SGD(weights)
    for i in [*range(60), *rng.integers(60, size=100)]:
        opt.zero_grad()
        weights[i].grad = torch.ones(2)
        opt.step()
    assert sum(len(plan.held) for plan in plans) < 4 * 60


def test_optax_updates_stay_none(rng, monkeypatch):
    params, gradients = restless(rng, 8)
    expected = with_own_plans(monkeypatch, sb.adam(0.01), params, gradients, NATIVE)
    monkeypatch.setattr(attendance, "_OWN_PLANS", 1)
    tx, params = samebits.optax.adam(0.01), JAX.put(params)
    state = tx.init(params)
    for grads in gradients:
        updates, state = tx.update(grads, state, params)
        assert jax.tree.structure(updates) == jax.tree.structure(grads)
        params = samebits.optax.apply_updates(params, updates)
    assert_same_bits((params, samebits.optax.to_functional(state)), expected)
