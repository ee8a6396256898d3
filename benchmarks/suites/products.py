"""Products of matrices against torch's and NumPy's."""

import itertools
from functools import partial

import torch
from harness import DEVICE, Race

import samebits as sb
from samebits.targets.machine import host
from suites.softmax import DTYPES, randn

LAYERS = {
    "GPT-2 qkv": (1024, 768, 2304),
    "GPT-2 down": (1024, 3072, 768),
    "Llama q": (256, 4096, 4096),
    "Llama up": (256, 4096, 11008),
}
"""Tokens, inputs and outputs."""
PASSES = {
    "forward": lambda x, weight, grad: (x, weight.T),
    "input gradient": lambda x, weight, grad: (grad, weight),
    "weight gradient": lambda x, weight, grad: (grad.T, x),
}
HAS_BFLOAT16 = any(map(host().has, ["avx512bf16", "amx-bf16", "bf16"]))


def race(work, a, b, target, **rest):
    peers = {"torch": partial(torch.matmul, a, b)}
    if a.dtype is torch.float32 and DEVICE == "cpu":
        peers["NumPy"] = partial(a.numpy().__matmul__, b.numpy())
    return Race(work, partial(sb.matmul, a, b), peers, target, **rest)


def layer(name, way, dtype):
    tokens, inputs, outputs = LAYERS[name]
    shapes = (tokens, inputs), (outputs, inputs), (tokens, outputs)
    a, b = PASSES[way](*(randn(shape, DTYPES[dtype]) for shape in shapes))
    target = 0.95 if dtype == "float32" else 0.8 if HAS_BFLOAT16 else 3.0
    flops, turns = 2 * tokens * inputs * outputs, 9 if dtype == "float32" else 3
    return race(f"{name}, {way}, {dtype}", a, b, target, flops=flops, turns=turns)


def one_row(inputs, outputs, is_transposed, dtype):
    shape = (outputs, inputs) if is_transposed else (inputs, outputs)
    x, weight = (randn(each, DTYPES[dtype]) for each in ((1, inputs), shape))
    order = "[out, in]" if is_transposed else "[in, out]"
    work = f"One row, weight {order} {shape[0]}x{shape[1]}, {dtype}"
    return race(work, x, weight.T if is_transposed else weight, 0.85, traffic=weight.nbytes)


def other(name, *shapes):
    work = f"{name}, {' by '.join('x'.join(map(str, shape)) for shape in shapes)}"
    return race(work, *(randn(shape, torch.float32) for shape in shapes), None)


def races():
    for dtype, name, way in itertools.product(("float32", "bf16"), LAYERS, PASSES):
        yield partial(layer, name, way, dtype)
    for dtype, sizes, is_transposed in itertools.product(
        ("float32", "bf16"), [(4096, 11008), (768, 50257)], (True, False)
    ):
        yield partial(one_row, *sizes, is_transposed, dtype)
    yield partial(other, "Few rows", (4, 4096), (4096, 4096))
    yield partial(other, "Thin", (50_000, 768), (768, 4))
    for count, size in (20_000, 4), (4000, 16), (500, 64):
        yield partial(other, "Batch", *[(count, size, size)] * 2)
