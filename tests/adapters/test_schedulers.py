"""Schedules in the adapters."""

import copy
import io
import itertools

import numpy as np
import optax
import pytest
import torch

import samebits as sb
import samebits.optax
import samebits.torch as sbt

from support import Backend, assert_same_bits, final

SCHEDULE = sb.schedules.cosine(0.1, 12, 0.001, warmup_steps=3)
WEIGHT = np.linspace(-1, 1, 30, dtype=np.float32)
GRADIENTS = np.random.default_rng(0).normal(size=(15, 30)).astype(np.float32)


def parameter():
    return torch.nn.Parameter(torch.tensor(WEIGHT))


def advance(opt, scheduler, steps):
    params = [p for group in opt.param_groups for p in group["params"]]
    for step in steps:
        for p in params:
            p.grad = torch.tensor(GRADIENTS[step])
        opt.step()
        if scheduler:
            scheduler.step()
    return params


def saved(thing):
    torch.save(thing.state_dict(), buffer := io.BytesIO())
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def test_every_form_gives_the_same_weights():
    expected, _ = final(sb.adam(SCHEDULE), WEIGHT, GRADIENTS)
    for lr in (1e-3, 0.0, torch.tensor(1.0)):
        opt = sbt.Adam([parameter()], lr)
        scheduler = sbt.ScheduleLR(opt, SCHEDULE)
        assert_same_bits(advance(opt, scheduler, range(15)), [expected])
    assert isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler)
    assert_same_bits(advance(sbt.Adam([parameter()], SCHEDULE), None, range(15)), [expected])
    by_name = sbt.Adam([("w", parameter())], overrides={"w": {"lr": SCHEDULE}})
    by_name.load_state_dict(saved(by_name))
    assert_same_bits(advance(by_name, None, range(15)), [expected])

    compiled = sbt.Adam([parameter()], SCHEDULE)
    compiled.step = torch.compile(compiled.step, fullgraph=True, backend="aot_eager")
    assert_same_bits(advance(compiled, None, range(15)), [expected])

    tx, w = samebits.optax.adam(SCHEDULE), Backend("jax", True).put(WEIGHT)
    state = tx.init(w)
    for grad in GRADIENTS:
        updates, state = tx.update(grad, state, w)
        w = optax.apply_updates(w, updates)
    assert_same_bits(w, expected)


def two_groups(kind, params):
    return kind([{"params": [params[0]]}, {"params": [params[1]], "lr": 2.5e-4}])


def test_groups_keep_their_ratio_in_any_optimizer():
    opt = two_groups(torch.optim.AdamW, [parameter(), parameter()])
    scheduler = sbt.ScheduleLR(opt, SCHEDULE)
    advance(opt, scheduler, range(5))
    rate = float(SCHEDULE([5])[0])
    assert (
        scheduler.get_last_lr() == [group["lr"] for group in opt.param_groups] == [rate, rate / 4]
    )


ORDERS = [
    o
    for o in itertools.permutations(["build", "optimizer", "scheduler"])
    if o.index("build") < o.index("scheduler")
]


@pytest.mark.parametrize("order", ORDERS, ids=" ".join)
def test_resuming_in_any_order(order):
    opt = two_groups(sbt.AdamW, [parameter(), parameter()])
    scheduler = sbt.ScheduleLR(opt, SCHEDULE)
    resumed = two_groups(sbt.AdamW, copy.deepcopy(advance(opt, scheduler, range(6))))
    for action in order:
        if action == "build":
            second = sbt.ScheduleLR(resumed, SCHEDULE)
        elif action == "optimizer":
            resumed.load_state_dict(saved(opt))
        else:
            second.load_state_dict(saved(scheduler))
    assert_same_bits(advance(resumed, second, range(6, 15)), advance(opt, scheduler, range(6, 15)))


def test_a_schedule_as_lr_resumes_and_follows_a_plateau():
    opt = sbt.Adam([{"params": [parameter()]}, {"params": [parameter()], "lr": 0.5}], SCHEDULE)
    params = advance(opt, None, range(6))
    resumed = two_groups(sbt.Adam, copy.deepcopy(params))
    resumed.load_state_dict(saved(opt))
    assert_same_bits(advance(resumed, None, [6]), advance(opt, None, [6]))
    plateau = sbt.ReduceLROnPlateau(opt, factor=0.5, patience=0)
    for _ in range(2):
        plateau.step(1.0)
    assert opt.get_lr() == [SCHEDULE([7])[0] / 2, 0.25]
    with pytest.raises(ValueError, match="already has a schedule"):
        sbt.ScheduleLR(opt, SCHEDULE)


@pytest.mark.parametrize("own", [0.25, sb.schedules.constant(0.25)], ids=["number", "schedule"])
def test_schedulers_reach_a_rate_in_overrides(own):
    weight = torch.zeros(1)
    weight.grad = torch.ones(1)
    opt = sbt.SGD([("w", weight)], 0.1, overrides={"w": {"lr": own}})
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
    for _ in range(3):
        opt.step()
        scheduler.step()
    assert weight == -0.25 * 1.75


@pytest.mark.parametrize(("ours_first", "saved_at"), [(True, 8), (True, 2), (False, 2), (False, 8)])
def test_resuming_inside_a_sequence_of_schedulers(ours_first, saved_at):
    def make():
        opt = sbt.SGD([torch.zeros(1)], 0.01)
        parts = [sbt.ScheduleLR(opt, SCHEDULE), torch.optim.lr_scheduler.ConstantLR(opt, 0.1, 50)]
        return opt, torch.optim.lr_scheduler.SequentialLR(
            opt, parts[:: 1 if ours_first else -1], [5]
        )

    def rates(opt, scheduler, count):
        return [(opt.get_lr(), opt.step(), scheduler.step())[0] for _ in range(count)]

    first, second = make(), make()
    rates(*first, saved_at)
    for old, new in zip(first, second, strict=True):
        new.load_state_dict(old.state_dict())
    assert rates(*second, 9) == rates(*first, 9)
