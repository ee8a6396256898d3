"""Attention, convolution, embedding and the fused loss against torch's, forward and backward."""

from functools import partial

import torch
from harness import DEVICE, Race
from torch.nn import functional

import samebits as sb
from suites.softmax import randn

RESNET_18 = [
    (3, 64, 224, 7, 2),
    (64, 64, 56, 3, 1),
    (64, 128, 56, 3, 2),
    (64, 128, 56, 1, 2),
    (128, 128, 28, 3, 1),
    (128, 256, 28, 3, 2),
    (128, 256, 28, 1, 2),
    (256, 256, 14, 3, 1),
    (256, 512, 14, 3, 2),
    (256, 512, 14, 1, 2),
    (512, 512, 7, 3, 1),
]
"""Of each kind of layer: channels in and out, the input's side, the window's, and the stride."""


def race(work, ours, theirs, shapes, target, view=lambda x: x, turns=7):
    arrays = [view(randn(shape, torch.float32) / 2).requires_grad_() for shape in shapes]
    with torch.no_grad():
        grad = torch.randn_like(ours(*arrays))
    ours, theirs = (
        lambda f=f: torch.autograd.grad(f(*arrays), arrays, grad) for f in (ours, theirs)
    )
    return Race(work, ours, {"torch": theirs}, target, turns=turns)


def attention(length, causal):
    shape = (max(1, 1024 // length), length, 12, 64)
    ours = partial(sb.attention, causal=causal)
    theirs = partial(functional.scaled_dot_product_attention, is_causal=causal)
    work = f"Attention{', causal' * causal}, {shape[0]} of length {length}"
    turns = 3 if length > 1024 else 7
    return race(work, ours, theirs, [shape] * 3, 1.0, lambda x: x.transpose(1, 2), turns)


def conv(inputs, outputs, side, window, stride, groups=1):
    options = {"stride": stride, "padding": window // 2, "groups": groups}
    rivals = (partial(f, **options) for f in (sb.conv, functional.conv2d))
    shapes = (8, inputs, side, side), (outputs, inputs // groups, window, window)
    name = "Conv" if groups == 1 else "Depthwise conv"
    work = f"{name} {window}x{window}, stride {stride}, {inputs} to {outputs} on 8x{side}x{side}"
    return race(work, *rivals, shapes, 0.7 if groups == 1 else None)


def embedding():
    tokens = torch.arange(4096, device=DEVICE) ** 2 % 50257
    rivals = lambda x: sb.embedding(x, tokens), lambda x: functional.embedding(tokens, x)
    return race("Embedding, 4096 of 50257x768", *rivals, [(50257, 768)], None)


def loss():
    labels = torch.arange(1024, device=DEVICE) * 37
    rivals = (
        lambda x, weight: sb.linear_cross_entropy(x, weight, labels),
        lambda x, weight: functional.cross_entropy(functional.linear(x, weight), labels),
    )
    shapes = (1024, 768), (50257, 768)
    return race("Linear cross-entropy, 1024x768x50257", *rivals, shapes, None, lambda x: x / 5, 3)


def races():
    for length in (128, 512, 1024, 4096):
        yield from (partial(attention, length, causal) for causal in (True, False))
    yield from (partial(conv, *sizes) for sizes in RESNET_18)
    yield partial(conv, 128, 128, 28, 3, 1, 128)
    yield embedding
    yield loss
