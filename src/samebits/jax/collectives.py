"""Reductions over a named axis. Every device gathers the terms, and reduces them as a row."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from jax import lax

from samebits.arrays.library import Array
from samebits.jax.tables import Handler, composed


def _over(
    reduce: Handler, x: Array, *, axes: Sequence[Any], axis_index_groups: Any = None
) -> Array:
    """Reduce over named axes. Under `vmap`, some of `axes` are positions of `x`'s axes instead."""
    own, named = (
        [i for i in axes if isinstance(i, int)],
        [i for i in axes if not isinstance(i, int)],
    )
    x = reduce(x, own) if own else x
    if not named:
        return x
    if axis_index_groups:
        return reduce(lax.all_gather(x, tuple(named), axis_index_groups=axis_index_groups), [0])
    return reduce(lax.all_gather(x, tuple(named), to="invarying"), [0])


composed("psum psum_invariant")(functools.partial(_over, lax.reduce_sum))
composed("pmax")(functools.partial(_over, lax.reduce_max))
composed("pmin")(functools.partial(_over, lax.reduce_min))


@composed("reduce_scatter")
def _own_sum(
    x: Array, *, axis_name: Any, scatter_dimension: int, axis_size: int, tiled: bool, **params: Any
) -> Array:
    before, after = x.shape[:scatter_dimension], x.shape[scatter_dimension + 1 :]
    parts = x.reshape(*before, axis_size, -1, *after) if tiled else x
    return lax.reduce_sum(lax.all_to_all(parts, axis_name, scatter_dimension, 0, **params), [0])
