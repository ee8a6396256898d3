"""Rates that follow other rates come out the same in every form and on every device."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import samebits as sb
import samebits.optax
import samebits.torch as sbt
from samebits.arrays.torch import TORCH
from samebits.targets import dispatch
from samebits.targets.llvm.target import Llvm

from support import assert_same_bits, final

SCHEDULE = sb.schedules.cosine(0.1, 12, 0.001, warmup_steps=3)


def named():
    params = {"b": torch.ones(2), "w": torch.ones(2)}
    for p in params.values():
        p.grad = torch.ones(2)
    return params


@pytest.mark.parametrize("start", [0.1, 1e-3, torch.tensor(1.0)], ids=str)
@pytest.mark.parametrize("own", [0.003, sb.schedules.linear(0.02, 9, 0.0)], ids=["number", "own"])
def test_a_rate_in_overrides_under_a_schedule_and_under_its_scheduler(own, start):
    overrides, ones = {"w": {"lr": own}}, dict.fromkeys("bw", np.ones(2, np.float32))
    expected = final(sb.sgd(SCHEDULE, overrides=overrides), ones, [ones] * 8)[0]

    params = named()
    opt = sbt.SGD(params.items(), SCHEDULE, overrides=overrides)
    for _ in range(8):
        opt.step()
    assert_same_bits(params, expected)

    params, saved = named(), None
    for _ in range(2):  # The second half is resumed.
        opt = sbt.SGD(params.items(), start * 1, overrides=overrides)
        if saved:
            opt.load_state_dict(saved[0])
        scheduler = sbt.ScheduleLR(opt, SCHEDULE)
        if saved:
            scheduler.load_state_dict(saved[1])
        for _ in range(4):
            opt.step()
            scheduler.step()
        saved = opt.state_dict(), scheduler.state_dict()
    assert_same_bits(params, expected)


def test_lowering_a_scheduled_rate_lowers_an_override_as_much():
    params = named()
    opt = sbt.SGD(params.items(), 1.0, overrides={"w": {"lr": 0.5}})
    scheduler = sbt.ScheduleLR(opt, SCHEDULE)
    for _ in range(7):
        opt.step()
        scheduler.step()
    opt.param_groups[0]["lr"] /= 2
    opt.step()
    assert params["w"][0] == 1 - 7 * 0.5 - 0.25


@pytest.mark.parametrize("lr", [0.37, sb.schedules.constant(0.37)], ids=["number", "schedule"])
def test_a_rate_on_a_device_gives_the_bits_of_one_on_the_host(rng, monkeypatch, lr):
    def weights(rate):
        params = {name: x * 0 for name, x in named().items()}
        opt = sbt.SGD(params.items(), lr, overrides={"w": {"lr": 0.011}})
        for p in params.values():
            p.grad = torch.ones(2)
        opt.param_groups[0]["lr"] = rate
        opt.step()
        return params

    rates = torch.tensor(rng.uniform(0, 1, 40), dtype=torch.float32)
    expected = list(map(weights, rates))
    if lr == 0.37:  # Worked out in double precision, and rounded once.
        exact = [np.float32(-0.011 * (float(rate) / 0.37)) for rate in rates]
        assert [x["w"][0] for x in expected] == exact
    monkeypatch.setattr(TORCH, "is_readable", lambda array: False)

    monkeypatch.setattr(dispatch, "_target", functools.cache(lambda library, *_: Llvm(library)))
    assert_same_bits(list(map(weights, rates)), expected)


def test_optax_joins_its_scales_as_a_float32_product():
    tx, w = samebits.optax.sgd(1.0, plateau=sb.plateau(0.3, 1)), jnp.zeros(1)
    state = tx.init(w)
    for _ in range(2):
        update, state = tx.update(w + 1, state, w, value=1.0, lr_scale=0.7)
    assert update == -np.float32(0.7) * np.float32(0.3)
