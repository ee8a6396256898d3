"""The other rules in float32, against each form that torch has of them."""

from functools import partial

import torch
from harness import Race

import samebits.torch
from suites.adamw import LARGE, PARAMETERS, compiled, parameters


class Lion:
    """torch has none, so this is the paper's, for torch.compile to fuse."""

    def __init__(self, params, foreach=None):
        self.pairs = [(p, torch.zeros_like(p)) for p in params]

    @torch.no_grad()
    def step(self):
        for p, m in self.pairs:
            p.sub_(m.lerp(p.grad, 0.1).sign_(), alpha=1e-4)
            m.lerp_(p.grad, 0.01)


def race(name, bytes_each, **options):
    def make(kind, **form):
        return kind(parameters(LARGE, torch.float32), **options, **form)

    peer = getattr(torch.optim, name, Lion)
    peers = {"torch foreach": make(peer, foreach=True).step, "torch.compile": compiled(make(peer))}
    if name in ("SGD", "Adagrad"):
        peers["torch fused"] = make(peer, fused=True).step
    work = f"{name}{' with momentum' * bool(options)} float32, 32M"
    ours = make(getattr(samebits.torch, name)).step
    return Race(work, ours, peers, 1.0, bytes_each * PARAMETERS)


def races():
    yield partial(race, "SGD", 12)
    yield partial(race, "SGD", 20, momentum=0.9)
    for name in ("RMSprop", "Adagrad", "Lion"):
        yield partial(race, name, 20)
