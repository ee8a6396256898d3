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
    peer = "ours, fixed rate"
    yield lambda: Race("NumPy step, lr=schedule", peer, numpy_step(SCHEDULE), numpy_step(1e-3))
    yield lambda: Race(
        "torch step, lr=schedule", peer, torch_optimizer(SCHEDULE).step, torch_optimizer(1e-3).step
    )
    yield lambda: Race("torch step, ScheduleLR", peer, with_scheduler(), torch_optimizer(1e-3).step)
