"""Gradients by each library's own autodiff."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import samebits as sb
from samebits.arrays.finding import library_of
from samebits.arrays.library import Array
from samebits.cli.model import Params


def gradients(loss: Callable[[Params], Array], params: Params, scale: Array) -> Params:
    """The gradients of `scale * loss(params)`. NumPy has no autodiff, so it uses `sb.vjp`."""

    def of_arrays(*arrays: Array) -> Array:
        return loss(dict(zip(params, arrays, strict=True)))

    found: Sequence[Array]
    match library_of(scale, "scale").name:
        case "torch":
            import torch

            leaves = [x.detach().requires_grad_() for x in params.values()]
            found = torch.autograd.grad(of_arrays(*leaves), leaves, scale)
        case "JAX":
            import jax

            found = jax.vjp(of_arrays, *params.values())[1](scale)
        case _:
            found = sb.vjp(of_arrays, *params.values())[1](scale)
    return dict(zip(params, found, strict=True))
