"""Unscaling, clipping and stepping in one call, against torch's three."""

from functools import partial

import torch
from harness import DEVICE, Race

import samebits as sb
import samebits.torch
from suites.adamw import LARGE, PARAMETERS, fused, parameters


def three_calls(dtype):
    """Half weights get a float32 master copy, with copies to it and from it."""
    params = parameters(LARGE, dtype)
    masters = params if dtype is torch.float32 else parameters(LARGE, torch.float32)
    # With a scale of 1 the same gradients can serve every step. It takes the same work.
    opt, scaler = fused(masters), torch.amp.GradScaler(DEVICE, 1.0)
    scaler.scale(torch.ones((), device=DEVICE))

    @torch.no_grad()
    def step():
        if masters is not params:
            torch._foreach_copy_([p.grad for p in masters], [p.grad for p in params])
        scaler.unscale_(opt)
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        scaler.step(opt)
        scaler.update()
        if masters is not params:
            torch._foreach_copy_(params, masters)

    return step


def race(name, dtype, target, bytes_each):
    options = {"loss_scale": sb.LossScale(1.0), "max_grad_norm": 1.0}
    ours = samebits.torch.AdamW(parameters(LARGE, dtype), **options)
    peers = {"torch's three calls": three_calls(dtype)}
    return Race(
        f"Unscale, clip and step {name}, 32M", ours.step, peers, target, bytes_each * PARAMETERS
    )


def races():
    yield partial(race, "float32", torch.float32, 1.7, 32)
    yield partial(race, "fp16 with a master copy", torch.float16, 1.8, 32)
