"""Pooling, and its derivatives. Windows are gathered, and then reduced as rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

from samebits.arrays.library import Array
from samebits.jax.ordering import keys
from samebits.jax.reductions import as_rows, folded, widened
from samebits.jax.tables import Handler, always, composed


class _Axis(NamedTuple):
    position: int
    size: int
    stride: int
    padding: tuple[int, int]
    spacing: int
    """The base dilation: the distance between neighbouring elements of the array."""
    dilation: int

    def taps(self, x: Array, fill: Any) -> Array:
        """`x` with the windows in place of this axis, and their elements along a new last one."""
        margins = [(0, 0, 0)] * x.ndim
        margins[self.position] = *self.padding, self.spacing - 1
        x = lax.pad(x, jnp.asarray(fill, x.dtype), margins)
        starts = np.arange(0, x.shape[self.position] - self.dilation * (self.size - 1), self.stride)
        places = starts[:, None] + self.dilation * np.arange(self.size)
        taps = jnp.take(x, places.astype(np.int32), self.position, mode="clip")
        return jnp.moveaxis(taps, self.position + 1, -1)


def _axes(params: dict[str, Any]) -> list[_Axis]:
    """The axes that are pooled: all but those with a window of 1 and no stride or padding."""
    ones = (1,) * len(params["window_dimensions"])
    columns = [params[name] for name in ("window_dimensions", "window_strides", "padding")]
    columns += [params.get(name, ones) for name in ("base_dilation", "window_dilation")]
    axes = [_Axis(i, *row) for i, row in enumerate(zip(*columns, strict=True))]
    return [x for x in axes if (x.size, x.stride, *x.padding, x.spacing) != (1, 1, 0, 0, 1)]


def _windows(x: Array, fill: Any, params: dict[str, Any]) -> Array:
    """An array of the pooled shape, plus a last axis with each window in row-major order."""
    rank = x.ndim
    for axis in _axes(params):
        x = axis.taps(x, fill)
    return as_rows(x, range(rank, x.ndim))


def _pool(reduce: Handler, fill: float, x: Array, **params: Any) -> Array:
    """Reduce one axis after another, as torch's scope does."""
    x = widened(x)
    for axis in _axes(params):
        x = reduce(axis.taps(x, fill), [x.ndim])
    return x


composed("reduce_window_sum")(functools.partial(_pool, lax.reduce_sum, 0))
composed("reduce_window_max")(functools.partial(_pool, lax.reduce_max, -math.inf))
composed("reduce_window_min")(functools.partial(_pool, lax.reduce_min, math.inf))


@composed("reduce_window", when=always)
def _any_pool(*operands: Array, jaxpr: Any, consts: Any, **params: Any) -> Sequence[Array]:
    arrays, starts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    rows = [_windows(x, fill, params) for x, fill in zip(arrays, starts, strict=True)]
    return folded(ClosedJaxpr(jaxpr, consts), starts, rows)


def _chosen(x: Array, values: Array, fill: Any, params: dict[str, Any]) -> Array:
    """For each window, the element of `values` where `x` has its first extreme."""
    sign = 1 if params["select_prim"] is lax.ge_p else -1
    ranks = sign * keys(x, sign)
    first = jnp.argmax(_windows(ranks, jnp.iinfo(ranks.dtype).min, params), -1, keepdims=True)
    return jnp.take_along_axis(_windows(values, fill, params), first, -1)[..., 0]


@composed("select_and_gather_add")
def _tangent(tangent: Array, x: Array, **params: Any) -> Array:
    return _chosen(x, tangent, 0, params)


@composed("select_and_scatter_add")
def _gradient(grad: Array, x: Array, **params: Any) -> Array:
    """An element adds up the gradients of the windows that chose it, in their order."""
    axes = [axis.position for axis in _axes(params)]
    plane = [n if i in axes else 1 for i, n in enumerate(x.shape)]
    places = jnp.arange(math.prod(plane), dtype=jnp.int32).reshape(plane)
    places = _chosen(x, jnp.broadcast_to(places, x.shape), math.prod(plane), params)

    def add(places: Array, grad: Array) -> Array:
        return jnp.zeros(math.prod(plane), x.dtype).at[places].add(grad, mode="drop")

    for _ in range(x.ndim - len(axes)):
        add = jax.vmap(add)
    sums = add(as_rows(places, axes), as_rows(grad, axes))
    sums = sums.reshape(*sums.shape[:-1], *(x.shape[i] for i in axes))
    return jnp.moveaxis(sums, range(-len(axes), 0), axes)
