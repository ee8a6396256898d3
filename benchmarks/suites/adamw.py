"""samebits.torch.AdamW against torch's fused AdamW."""

from functools import partial

import torch
from harness import Race

import samebits.torch

LARGE = [(1024, 1024)] * 32
PARAMETERS = 32 * 2**20
EIGHT_BYTES = {"weights": "stochastic", "moments": "bfloat16"}


def parameters(shapes, dtype):
    generator = torch.Generator().manual_seed(0)
    params = [
        torch.nn.Parameter((0.02 * torch.randn(s, generator=generator)).to(dtype)) for s in shapes
    ]
    for p in params:
        p.grad = (0.01 * torch.randn(p.shape, generator=generator)).to(dtype)
    return params


def against_fused(work, shapes, dtype, target, bytes_each=None, **options):
    ours = samebits.torch.AdamW(parameters(shapes, dtype), **options)
    peer = torch.optim.AdamW(parameters(shapes, dtype), fused=True)
    traffic = bytes_each and bytes_each * PARAMETERS
    return Race(work, "torch fused", ours.step, peer.step, target, traffic)


def races():
    race = partial(partial, against_fused)
    yield race("AdamW float32, 32M", LARGE, torch.float32, 1.0, 28)
    yield race("AdamW bf16, 8 bytes, 32M", LARGE, torch.bfloat16, 1.3, 14, **EIGHT_BYTES)
    yield race("AdamW bf16, 14 bytes, 32M", LARGE, torch.bfloat16, None, 26)
    yield race("AdamW float32, 1,000 tensors of 256", [(256,)] * 1000, torch.float32, 3.0)
