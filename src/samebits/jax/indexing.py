"""Gathers and scatters. Of updates to one element the last wins, and sums take them in order."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from samebits.arrays import dtypes
from samebits.arrays.library import Array
from samebits.functions.embedding import summed_rows
from samebits.jax.jaxprs import Equation
from samebits.jax.moves import bits, from_bits
from samebits.jax.ordering import from_keys, keys
from samebits.jax.reductions import widened
from samebits.jax.refusals import Unsupported
from samebits.jax.tables import Handler, composed, on_floats, stock

_Mode = lax.GatherScatterMode


def _is_promised(eqn: Equation) -> bool:
    return bool(eqn.params["mode"] == _Mode.PROMISE_IN_BOUNDS)


@composed("gather", when=_is_promised)
def _clipped(x: Array, indices: Array, **params: Any) -> Array:
    """One device clips an index that was promised to be in bounds and is not. Make a mesh agree."""
    return lax.gather_p.bind(x, indices, **params | {"mode": _Mode.CLIP})


class _Scatter:
    """The geometry of a scatter."""

    def __init__(self, x: Array, indices: Array, updates: Array, params: dict[str, Any]) -> None:
        self.indices, self.numbers = indices, params["dimension_numbers"]
        self.mode = _Mode.CLIP if params["mode"] == _Mode.CLIP else _Mode.FILL_OR_DROP
        left_out = *self.numbers.inserted_window_dims, *self.numbers.operand_batching_dims
        own = (axis for axis in range(x.ndim) if axis not in left_out)
        self.windows = dict(zip(own, self.numbers.update_window_dims, strict=True))
        """For each axis of the operand that a window spans, the matching axis of the updates."""
        self.sizes = [
            updates.shape[self.windows[i]] if i in self.windows else 1 for i in range(x.ndim)
        ]

    def read(self, x: Array, fill: Any = None) -> Array:
        """For each update, the element of `x` that it goes to, or `fill` if it is dropped."""
        window, inserted, indexed, *batch = self.numbers
        numbers = lax.GatherDimensionNumbers(window, inserted, indexed, *batch)
        sizes = list(map(min, self.sizes, x.shape))
        return lax.gather(x, self.indices, numbers, sizes, mode=self.mode, fill_value=fill)

    def write(self, how: Handler, x: Array, updates: Array, **options: Any) -> Array:
        """Call `how`, one of the scatters of `lax`, with this geometry."""
        return how(x, self.indices, updates, self.numbers, mode=self.mode, **options)


def _is_empty(eqn: Equation) -> bool:
    return any(0 in x.aval.shape for x in eqn.invars[::2])


@composed("scatter scatter-add scatter-sub scatter-mul scatter-max scatter-min", when=_is_empty)
def _unchanged(x: Array, *_: Array, **params: Any) -> Array:
    return x


@composed("scatter", when=lambda eqn: eqn.params["update_jaxpr"] is not None)
def _apply(*_: Array, **params: Any) -> Array:
    raise Unsupported("with a function to apply")


def _is_unique(eqn: Equation) -> bool:
    """Whether a scatter's indices are unique: by promise, or as each item of a batch has one."""
    batch = eqn.params["dimension_numbers"].scatter_indices_batching_dims
    lengths = [n for i, n in enumerate(eqn.invars[1].aval.shape[:-1]) if i not in batch]
    return eqn.params["unique_indices"] or math.prod(lengths) == 1


@composed("scatter", when=lambda eqn: not _is_unique(eqn))
def _write(x: Array, indices: Array, updates: Array, **params: Any) -> Array:
    """Give all updates of one element the last one's value, so that their order cannot matter."""
    if jnp.iscomplexobj(x):
        parts = zip(*((y.real, y.imag) for y in (x, updates)), strict=True)
        return lax.complex(*(_write(old, indices, new, **params) for old, new in parts))
    order = lax.iota(_counter(updates.size), updates.size).reshape(updates.shape)
    scatter = _Scatter(x, indices, updates, params)
    last = scatter.read(scatter.write(lax.scatter_max, jnp.zeros(x.shape, order.dtype), order), 0)

    def write(x: Array, indices: Array, updates: Array) -> Array:
        return lax.scatter(x, indices, updates, scatter.numbers, mode=scatter.mode)

    return from_bits(stock(write)(bits(x), indices, bits(updates).ravel()[last]), x.dtype)


def _counter(count: int) -> Any:
    return jnp.int32 if count < 2**31 else jnp.int64


def _combined(combine: Handler, x: Array, indices: Array, updates: Array, **params: Any) -> Array:
    scatter = _Scatter(x, indices, updates, params)
    return scatter.write(lax.scatter, x, combine(scatter.read(x), updates), unique_indices=True)


def _is_unique_on_floats(eqn: Equation) -> bool:
    return on_floats(eqn) and _is_unique(eqn)


for _name in ("add", "sub", "mul"):
    _handler = functools.partial(_combined, getattr(lax, _name))
    composed(f"scatter-{_name}", _is_unique_on_floats)(_handler)


@composed("scatter-mul")
def _multiply(*_: Array, **params: Any) -> Array:
    raise Unsupported("without unique_indices=True")


def _extreme(
    how: Handler, nan: int, x: Array, indices: Array, updates: Array, **params: Any
) -> Array:
    found = _Scatter(x, indices, updates, params).write(how, keys(x, nan), keys(updates, nan))
    return from_keys(found, x.dtype)


composed("scatter-max")(functools.partial(_extreme, lax.scatter_max, 1))
composed("scatter-min")(functools.partial(_extreme, lax.scatter_min, -1))


@composed("scatter-add")
def _add(x: Array, indices: Array, updates: Array, **params: Any) -> Array:
    return widened(x) + _sums(x, indices, updates, params)


@composed("scatter-sub")
def _subtract(x: Array, indices: Array, updates: Array, **params: Any) -> Array:
    return widened(x) - _sums(x, indices, updates, params)


def _sums(x: Array, indices: Array, updates: Array, params: dict[str, Any]) -> Array:
    """For each element, the sum of its updates. The axes that windows span make up a row."""
    scatter = _Scatter(x, indices, updates, params)
    numbers, windows = scatter.numbers, scatter.windows
    batch, indexed = list(numbers.operand_batching_dims), numbers.scatter_dims_to_operand_dims
    row = [i for i in windows if i not in indexed and scatter.sizes[i] == x.shape[i]]
    table = [i for i in range(x.ndim) if i not in batch + row]
    count, width = (math.prod(x.shape[i] for i in axes) for axes in (table, row))
    places = lax.iota(_counter(count), count).reshape(
        [n if i in table else 1 for i, n in enumerate(x.shape)]
    )
    places = jnp.broadcast_to(places, [1 if i in row else n for i, n in enumerate(x.shape)])
    places = scatter.read(places, -1)

    of_indices = [i for i in range(updates.ndim) if i not in windows.values()]
    first, last = (
        [of_indices[i] for i in numbers.scatter_indices_batching_dims],
        [windows[i] for i in row],
    )
    order = [*first, *(i for i in range(updates.ndim) if i not in first + last), *last]
    leading = [x.shape[i] for i in batch]
    add: Handler = functools.partial(
        summed_rows, count=count, dtype=dtypes.compute_dtype(x.dtype.name)
    )
    for _ in batch:
        add = jax.vmap(add)
    sums = add(
        updates.transpose(order).reshape(*leading, -1, width),
        places.transpose(order).reshape(*leading, -1),
    )
    axes = [*batch, *table, *row]
    return jnp.moveaxis(sums.reshape([x.shape[i] for i in axes]), range(x.ndim), axes)
