"""Reductions and scans."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from samebits import ops
from samebits.arrays import dtypes
from samebits.arrays.library import Array
from samebits.functions import pointwise as f
from samebits.functions.scans import scan
from samebits.graph.rows import Rows
from samebits.jax.jaxprs import Equation, bound, conformed, replaced
from samebits.jax.tables import REDUCTIONS, Handler, always, composed

REDUCTIONS.update(reduce_sum=ops.sum, reduce_max=ops.max, reduce_min=ops.min)


def widened(x: Array) -> Array:
    """Floats in their compute dtype."""
    return lax.convert_element_type(x, dtypes.compute_dtype(x.dtype.name))


def as_rows(x: Array, axes: Sequence[int]) -> Array:
    """`x` with some axes merged, in row-major order, into a last one."""
    rows = Rows(x.shape, tuple(sorted(map(int, axes))))
    x = jnp.moveaxis(x, rows.axes, range(-len(rows.axes), 0))
    return x.reshape(*rows.without_axes, rows.length)


def _running(combine: Handler, x: Array, *, axis: int, reverse: bool) -> Array:
    # Products take float64: `scan` multiplies runs of terms, which can overflow if no prefix does.
    terms = lax.convert_element_type(x, "float64") if combine is lax.mul else widened(x)
    flipped = (axis,) * reverse
    return lax.rev(scan(combine, lax.rev(terms, flipped), axis), flipped)


_COMBINATIONS: dict[str, Handler] = {
    "cumsum": lax.add,
    "cumprod": lax.mul,
    "cummax": lax.max,
    "cummin": lax.min,
    "cumlogsumexp": f.log_add_exp,
}
for _name, _combine in _COMBINATIONS.items():
    composed(_name)(functools.partial(_running, _combine))


@composed("reduce_prod")
def _product(x: Array, *, axes: Sequence[int]) -> Array:
    rows = as_rows(x, axes)
    if not rows.shape[-1]:
        return jnp.ones(rows.shape[:-1], x.dtype)
    return lax.cumprod(rows, rows.ndim - 1)[..., -1]


def folded(jaxpr: ClosedJaxpr, starts: Sequence[Array], rows: Sequence[Array]) -> Sequence[Array]:
    """Reduce each row from first to last, by a jaxpr that combines scalars."""
    step: Handler = jaxpr_as_fun(jaxpr)
    for _ in rows[0].shape[:-1]:
        step = jax.vmap(step)
    totals = [
        conformed(lax.broadcast(x, y.shape[:-1]), jax.typeof(y))
        for x, y in zip(starts, rows, strict=True)
    ]
    terms = [jnp.moveaxis(x, -1, 0) for x in rows]
    return lax.scan(lambda totals, terms: (step(*totals, *terms), None), totals, terms)[0]


@composed("reduce", when=always)
def _reduce(*operands: Array, jaxpr: Any, dimensions: Sequence[int], **_: Any) -> Sequence[Array]:
    count = len(operands) // 2
    return folded(jaxpr, operands[count:], [as_rows(x, dimensions) for x in operands[:count]])


def with_batch_first(jaxpr: ClosedJaxpr) -> Any:
    """A jaxpr in which `vmap` moves its batch axis to the front before each sum over several axes.

    The order of such a sum depends on which of its axes are the array's last, and the batch axis
    must not change that. An identity transpose does it, since JAX's batching rule for `transpose`
    always puts the batch first.
    """

    def moved(eqn: Equation, x: Array) -> list[Array]:
        return bound(eqn, lax.transpose_p.bind(x, permutation=tuple(range(x.ndim))))

    def is_open(eqn: Equation) -> bool:
        return eqn.primitive is lax.reduce_sum_p and len(eqn.params["axes"]) > 1

    return replaced(jaxpr, is_open, moved)
