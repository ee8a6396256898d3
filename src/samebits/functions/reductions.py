"""Sums and means over any axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from samebits.arrays import dtypes
from samebits.arrays.finding import library_of
from samebits.arrays.library import Array
from samebits.autodiff import checks, tape
from samebits.autodiff.function import function
from samebits.graph.rows import Rows, in_turn, row_sum
from samebits.graph.value import Value


@function
def _sum(x: Value, *, count: Any = None) -> Value:
    return row_sum(x) if count is None else row_sum(x) / count


def _reduce(
    x: Array,
    along: tuple[Any, Any],
    keeps: tuple[Any, Any],
    dtype: Any,
    compiled: bool,
    divides: bool,
) -> Array:
    axis = checks.either("axis", along[0], None, "dim", along[1])
    keepdims = checks.either("keepdims", keeps[0], False, "keepdim", keeps[1])
    if isinstance(x, Value):
        raise TypeError("Within a formula, reduce the last axis with samebits.ops.sum or ops.mean.")
    if not hasattr(x, "shape"):
        library_of(x, "x")
    if keepdims not in (True, False):
        raise TypeError(f"keepdims must be True or False, got {keepdims!r}.")
    shape = tuple(x.shape)
    given = (
        range(len(shape)) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
    )
    axes = sorted([checks.axis_of("x", shape, checks.integer_axis(each)) for each in given])
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis names one axis twice, in {axis}. Name each once.")
    own = dtypes.name_of(x.dtype)
    dtype = own if dtype is None else dtypes.name_of(dtype)
    *first, last = in_turn(Rows(shape, tuple(axes)))  # Torch 2.10 cannot trace Rows' properties.
    for step in first:
        x = _sum.along(step.axes, [x], {}, dtypes.compute_dtype(own, dtype), compiled)
    x = _sum.along(
        last.axes,
        [x],
        {"count": math.prod([shape[i] for i in axes])} if divides else {},
        dtype,
        compiled,
    )
    return (
        tape.reshape(x, tuple([1 if i in axes else n for i, n in enumerate(shape)]))
        if keepdims
        else x
    )


def sum(
    x: Array,
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    dim: int | Sequence[int] | None = None,
    keepdim: bool | None = None,
    dtype: Any = None,
    compiled: bool = True,
) -> Array:
    """The sum over some axes, by default over all.

    It is taken in float32, or in float64 if `x` or `dtype` is, in one fixed tree, and rounded once.
    The trailing axes are summed first, as one row, and then all others as one row.
    `dim` and `keepdim` are torch's names for `axis` and `keepdims`.

    Example:
        >>> import numpy as np, samebits as sb
        >>> sb.sum(np.ones((2, 4097), np.float16), 1, dtype="float32")
        array([4097., 4097.], dtype=float32)
    """
    return _reduce(x, (axis, dim), (keepdims, keepdim), dtype, compiled, False)


def mean(
    x: Array,
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    dim: int | Sequence[int] | None = None,
    keepdim: bool | None = None,
    dtype: Any = None,
    compiled: bool = True,
) -> Array:
    """`sum`, divided by the number of its terms before it is rounded. An empty mean is NaN."""
    return _reduce(x, (axis, dim), (keepdims, keepdim), dtype, compiled, True)
