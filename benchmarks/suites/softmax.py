"""Softmax and cross-entropy against torch's."""

import itertools
from functools import partial

import torch
from harness import DEVICE, Race
from torch.nn import functional

import samebits as sb

SHAPES = [(128, 32768), (8192, 512), (65536, 64)]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "float32": torch.float32}


def randn(shape, dtype):
    return (2 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).to(DEVICE, dtype)


def against_torch(name, dtype, shape, backward, axis=-1):
    x, grad = randn(shape, DTYPES[dtype]).requires_grad_(backward), randn(shape, DTYPES[dtype])
    rivals = [partial(getattr(library, name), x, axis) for library in (sb, torch)]
    if backward:
        rivals = [partial(torch.autograd.grad, f(), x, grad, retain_graph=True) for f in rivals]
    work = (
        f"{name}{' backward' * backward} {dtype}, {shape[0]}x{shape[1]}{', axis 0' * (axis == 0)}"
    )
    target = 1.0 if axis == 0 or backward else 1.1 if dtype == "float32" else 2.0
    return Race(work, rivals[0], {"torch": rivals[1]}, target, (2 + backward) * x.nbytes, turns=9)


def upcast(logits, labels):
    return functional.cross_entropy(logits.float(), labels)


def cross_entropy(peer_name, peer, target):
    logits, labels = (
        randn((512, 50257), torch.bfloat16).requires_grad_(),
        torch.arange(512, device=DEVICE) * 97,
    )
    ours, theirs = (
        lambda f=f: torch.autograd.grad(f(logits, labels), logits) for f in (sb.cross_entropy, peer)
    )
    work = "Cross-entropy and gradient bf16, 512x50257"
    return Race(work, ours, {peer_name: theirs}, target, 3 * logits.nbytes, turns=9)


def tiny(library):
    x = torch.ones(4, 8)
    ours = partial(sb.softmax, x.numpy() if library == "NumPy" else x)
    peers = {"torch": partial(torch.softmax, x, -1)}
    return Race(f"softmax of a tiny {library} array", ours, peers, can_be_captured=False)


def races():
    for name, backward, dtype, shape in itertools.product(
        ("softmax", "log_softmax"), (False, True), DTYPES, SHAPES
    ):
        yield partial(against_torch, name, dtype, shape, backward)
    for backward, dtype, shape in itertools.product((False, True), ("bf16", "float32"), SHAPES):
        yield partial(against_torch, "softmax", dtype, shape, backward, axis=0)
    yield partial(cross_entropy, "torch, upcast", upcast, 6.0)
    yield partial(cross_entropy, "torch.compile", torch.compile(upcast), 1.0)
    yield partial(tiny, "NumPy")
    yield partial(tiny, "torch")
