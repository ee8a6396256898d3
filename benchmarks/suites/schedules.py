"""What a schedule adds to a step: the difference between the two times."""

import numpy as np
import torch
from harness import Race

import samebits as sb
import samebits.torch
from suites.adamw import parameters

SCHEDULE = sb.schedules.cosine(1e-3, 10**8, 1e-5, warmup_steps=100)


def numpy_step(lr):
    opt, w, grad = sb.adamw(lr), np.ones(256, np.float32), np.ones(256, np.float32)
    state = opt.init(w)
    return lambda: opt.step(w, grad, state, donate=True)


def torch_optimizer(lr):
    return samebits.torch.AdamW(parameters([(256,)], torch.float32), lr)


def with_scheduler():
    opt = torch_optimizer(1e-3)
    scheduler = samebits.torch.ScheduleLR(opt, SCHEDULE)
    return lambda: (opt.step(), scheduler.step())


def races():
    def race(work, ours, fixed):
        return lambda: Race(work, ours, {"ours, fixed rate": fixed})

    yield race("NumPy step, lr=schedule", numpy_step(SCHEDULE), numpy_step(1e-3))
    yield race(
        "torch step, lr=schedule", torch_optimizer(SCHEDULE).step, torch_optimizer(1e-3).step
    )
    yield race("torch step, ScheduleLR", with_scheduler(), torch_optimizer(1e-3).step)
