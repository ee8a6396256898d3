"""The equations that are left to XLA. Where it only moves floats, it gets them as integers.

XLA moves an array between devices by adding zeros to its shards, which would turn -0 into +0 and
flush subnormal numbers.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from samebits.arrays.library import Array, Shape
from samebits.jax.jaxprs import Equation, bound, is_inexact
from samebits.jax.tables import MOVES


def let_through(eqn: Equation, operands: Sequence[Array]) -> list[Array]:
    """The results of an equation that is not fused into a kernel."""
    with eqn.ctx.manager:
        if eqn.primitive.name not in MOVES or not is_inexact(dtype := eqn.outvars[0].aval.dtype):
            return bound(eqn, *operands)
        fill = eqn.params.get("fill_value")

        def move(part: Callable[[Any], Any]) -> list[Array]:
            own = part(np.array(0 if fill is None else fill, dtype))
            changed = {} if fill is None else {"fill_value": own.view(integer(own.dtype)).item()}
            given = [bits(part(x)) if x.dtype == dtype else x for x in operands]
            return [from_bits(x, own.dtype) for x in bound(eqn, *given, **changed)]

        real = move(operator.attrgetter("real"))
        if jnp.issubdtype(dtype, jnp.floating):
            return real
        return list(map(jax.lax.complex, real, move(operator.attrgetter("imag"))))


def laid_out(x: Array, shape: Shape, whole: Shape | None = None) -> Array:
    """`x` reshaped to `shape`, and then broadcast to `whole` if that is given."""
    whole = shape if whole is None else whole
    if x.shape == shape == whole:
        return x
    if jnp.iscomplexobj(x):
        return jax.lax.complex(*(laid_out(part, shape, whole) for part in (x.real, x.imag)))
    moved = jax.lax.broadcast_in_dim(jax.lax.reshape(bits(x), shape), whole, range(len(whole)))
    return from_bits(moved, x.dtype)


def bits(x: Array) -> Array:
    """The bits of floats, as signed integers. Any other array stays as it is."""
    return jax.lax.bitcast_convert_type(x, integer(x.dtype)) if is_inexact(x.dtype) else x


def from_bits(x: Array, dtype: Any) -> Array:
    """The inverse of `bits`."""
    return jax.lax.bitcast_convert_type(x, dtype) if is_inexact(dtype) else x


def integer(dtype: Any) -> Any:
    """The signed integers of a dtype's size."""
    return jnp.dtype(f"int{jax.dtypes.itemsize_bits(dtype)}")
