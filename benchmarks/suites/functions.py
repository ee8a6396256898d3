"""Norms, activations and sums against torch's, forward and backward together."""

import itertools
from functools import partial

import torch
from harness import Race
from torch.nn import functional

import samebits as sb
from suites.softmax import DTYPES, randn

SHAPES = [(8192, 768), (512, 8192)]


@sb.function
def swiglu(gate, up):
    return sb.silu(gate) * up


# Ours, torch's, and whether each array has the input's shape or that of a row.
WORK = {
    "layer_norm": (sb.layer_norm, lambda x, *p: functional.layer_norm(x, x.shape[-1:], *p), "xww"),
    "rms_norm": (sb.rms_norm, lambda x, w: functional.rms_norm(x, x.shape[-1:], w, 1e-5), "xw"),
    "gelu": (sb.gelu, functional.gelu, "x"),
    "gelu, tanh form": (
        partial(sb.gelu, approximate=True),
        partial(functional.gelu, approximate="tanh"),
        "x",
    ),
    "silu": (sb.silu, functional.silu, "x"),
    "sigmoid": (sb.sigmoid, torch.sigmoid, "x"),
    "tanh": (sb.tanh, torch.tanh, "x"),
    "SwiGLU": (swiglu, lambda gate, up: functional.silu(gate) * up, "xx"),
}


def both_ways(name, dtype, shape):
    *rivals, kinds = WORK[name]
    arrays = [
        randn(shape if x == "x" else shape[-1:], DTYPES[dtype]).requires_grad_() for x in kinds
    ]
    grad = randn(shape, DTYPES[dtype])
    ours, theirs = (lambda f=f: torch.autograd.grad(f(*arrays), arrays, grad) for f in rivals)
    target = 1.5 if name == "SwiGLU" else 1.0 if dtype == "float32" else 1.2
    traffic = (3 * kinds.count("x") + 2) * grad.nbytes
    work = f"{name} and gradients {dtype}, {shape[0]}x{shape[1]}"
    return Race(work, ours, {"torch": theirs}, target, traffic, turns=11)


def total(dtype, axis):
    x = randn(SHAPES[0], DTYPES[dtype])
    work = f"sum {dtype}, 8192x768, {'whole' if axis is None else f'axis {axis}'}"
    return Race(
        work, partial(sb.sum, x, axis), {"torch": partial(torch.sum, x, axis)}, None, x.nbytes
    )


def races():
    for name, dtype, shape in itertools.product(WORK, ("float32", "bf16"), SHAPES):
        yield partial(both_ways, name, dtype, shape)
    for dtype, axis in itertools.product(("float32", "bf16"), (None, 0, 1)):
        yield partial(total, dtype, axis)
