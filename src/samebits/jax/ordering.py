"""Sorting and searching, by integer keys. Among equals the lowest index comes first."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from samebits.arrays import dtypes
from samebits.arrays.library import Array
from samebits.jax.jaxprs import Equation, is_inexact
from samebits.jax.moves import bits, from_bits
from samebits.jax.reductions import widened
from samebits.jax.tables import Handler, composed, on_floats, stock


def keys(x: Array, nan: int = 1) -> Array:
    """Integers that sort as these floats do. A NaN sorts last if `nan` is 1, and first if -1.

    Both zeros give 0, and so do subnormal numbers, except those of float16.
    """
    if not is_inexact(x.dtype):
        return x
    word, layout = bits(x), dtypes.FORMATS[x.dtype.name]
    top, infinity = jnp.iinfo(word.dtype).max, (2 * layout.bias + 1) << layout.fraction_bits
    size = word & top
    size = size if x.dtype == jnp.float16 else jnp.where(size >> layout.fraction_bits, size, 0)
    return jnp.where(size > infinity, nan * top, jnp.where(word < 0, -size, size))


def from_keys(key: Array, dtype: Any) -> Array:
    """The inverse of `keys`."""
    word = jnp.where(key < 0, -key | jnp.iinfo(key.dtype).min, key)
    return from_bits(word, dtype)


def _place(find: Handler, nan: int, x: Array, *, axes: Sequence[int], index_dtype: Any) -> Array:
    return find(keys(x, nan), axes[0], index_dtype)


composed("argmax")(functools.partial(_place, lax.argmax, 1))
composed("argmin")(functools.partial(_place, lax.argmin, -1))
for _name, _compare in {"lt_to": lax.lt, "le_to": lax.le, "eq_to": lax.eq}.items():
    composed(_name)(lambda a, b, compare=_compare: compare(keys(a), keys(b)))


def _needs_keys(eqn: Equation) -> bool:
    is_integral = not any(is_inexact(x.aval.dtype) for x in eqn.invars)
    return on_floats(eqn) or (is_integral and not eqn.params["is_stable"])


@composed("sort", when=_needs_keys)
def _sort(*arrays: Array, dimension: int, num_keys: int, **_: Any) -> Sequence[Array]:
    found = lax.sort([*map(keys, arrays[:num_keys]), *map(bits, arrays)], dimension, True, num_keys)
    return [from_bits(y, x.dtype) for x, y in zip(arrays, found[num_keys:], strict=True)]


@composed("top_k")
def _top(x: Array, *, k: int, axis: int = -1) -> Sequence[Array]:
    """XLA's `top_k` is fast only on float32, so it gets the keys as floats, not as integers."""
    ranked = from_keys(keys(wide := widened(x)), wide.dtype)
    _, places = stock(functools.partial(lax.top_k, k=k, axis=axis))(ranked)
    return jnp.take_along_axis(x, places, axis), places
