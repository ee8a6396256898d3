"""Primitives of single elements, and conversions."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Literal

from samebits import ops
from samebits.arrays import dtypes
from samebits.arrays.library import Array
from samebits.functions import pointwise as f
from samebits.graph import derived
from samebits.graph.rounding import cast
from samebits.graph.value import Value
from samebits.jax.jaxprs import Equation, dtypes_in
from samebits.jax.refusals import Unsupported
from samebits.jax.tables import (
    EXACT_IF,
    POINTWISE,
    Handler,
    always,
    composed,
    is_fused,
    on_floats,
    stock,
)


def _plain(formula: Handler, *values: Value, **params: Any) -> Any:
    return formula(*values)


def _in_the_widest(formula: Handler, x: Value) -> Any:
    """Compute in float64, for a function that loses digits near its zeros."""
    return formula(cast(x, "float64"))


_FORMULAS: dict[str, Handler] = {
    **{name: formula for name, formula in f.ELEMENTARY.items() if hasattr(lax, f"{name}_p")},
    **{
        k: getattr(operator, k) for k in ("add", "sub", "mul", "neg", "abs", "lt", "le", "gt", "ge")
    },
    **{k: getattr(operator, f"{k}_") for k in ("and", "or")},
    **{k: getattr(operator, k) for k in ("eq", "ne", "xor")},
    **{k: getattr(ops, k) for k in ("tanh", "sign", "is_finite")},
    **{k: getattr(derived, k) for k in ("atan2", "cbrt", "floor", "ceil")},
    **{k: functools.partial(_in_the_widest, f.GAMMAS[k]) for k in ("lgamma", "digamma")},
    "add_any": operator.add,
    "div": operator.truediv,
    "not": operator.invert,
    "max": ops.maximum,
    "min": ops.minimum,
    "pow": f.power,
    "square": f.SMALL_POWERS[2],
    "logistic": ops.sigmoid,
    "erf_inv": f.ELEMENTARY["erfinv"],
    "clamp": lambda low, x, high: f.clamp(x, low, high),
    "select_n": lambda which, *cases: ops.where(which, cases[-1], cases[0]),
    "convert_element_type": lambda x: ops.where(x, 1, 0) if x.dtype == "bool" else x,
    "polygamma": lambda order, x: _in_the_widest(f.GAMMAS["trigamma"], x),
}
POINTWISE.update({name: functools.partial(_plain, x) for name, x in _FORMULAS.items()})
POINTWISE["integer_pow"] = lambda x, y: f.SMALL_POWERS.get(y, lambda x: ops.power(x, float(y)))(x)
POINTWISE["round"] = lambda x, rounding_method: derived.nearest(
    x, ties_to_even=rounding_method == 1
)


@composed("stop_gradient name stage", when=always)
def _identity(x: Array, **_: Any) -> Array:
    return x


@composed("convert_element_type", when=lambda eqn: len(set(dtypes_in(eqn))) == 1)
def _same_dtype(x: Array, **_: Any) -> Array:
    return x


@composed("convert_element_type", when=lambda eqn: on_floats(eqn) and dtypes_in(eqn)[1] == np.bool)
def _to_bool(x: Array, **_: Any) -> Array:
    return x != 0


def _with_integers(eqn: Equation) -> bool:
    return on_floats(eqn) and not is_fused(eqn)


def _is_wide_and_integer(eqn: Equation) -> bool:
    """Whether it converts between integers and a wide dtype, which XLA does alike everywhere.

    It rounds an integer to the nearest float, and saturates a float that is out of range.
    """
    return _with_integers(eqn) and not any(x.name in dtypes.HALVES for x in dtypes_in(eqn))


EXACT_IF["convert_element_type"] = _is_wide_and_integer


@composed("convert_element_type", when=_with_integers)
def _by_float32(x: Array, **_: Any) -> Array:
    return lax.convert_element_type(x, "float32")


@composed("iota")
def _iota(*, shape: Any, dimension: int, **_: Any) -> Array:
    return lax.broadcasted_iota(np.int32, shape, dimension)


@composed("empty empty2", when=always)
def _empty(*, dtype: Any, shape: Any = (), **_: Any) -> Array:
    return lax.full(shape, 0, dtype)


@composed("select_n", when=_with_integers)
def _select(which: Array, *cases: Array) -> Array:
    chosen = cases[0]
    for i, case in enumerate(cases[1:], 1):
        chosen = lax.select(which >= i, case, chosen)
    return chosen


@composed("mul", when=lambda eqn: on_floats(eqn) and len(set(dtypes_in(eqn))) > 1)
def _mixed_product(a: Array, b: Array, *, out_dtype: Any) -> Array:
    return lax.convert_element_type(a, out_dtype) * lax.convert_element_type(b, out_dtype)


def _is_small_power(eqn: Equation) -> bool:
    exponent = eqn.invars[1]
    return (
        on_floats(eqn) and isinstance(exponent, Literal) and float(exponent.val) in f.SMALL_POWERS
    )


@composed("pow", when=_is_small_power)
def _small_power(x: Array, exponent: Array) -> Array:
    """A faster form of `pow`. Unlike a root, a power drops the sign of zero and of infinity."""
    if abs(exponent) == 0.5:
        x = lax.select(lax.is_finite(x) & (x != 0), x, abs(x))
        return lax.sqrt(x) if exponent > 0 else lax.rsqrt(x)
    return lax.integer_pow(x, int(exponent))


@composed("pow", when=_with_integers)
def _integer_power(x: Array, exponent: Array) -> Array:
    wide = dtypes.compute_dtype(x.dtype.name)
    return lax.pow(lax.convert_element_type(x, wide), lax.convert_element_type(exponent, wide))


_REM = stock(lax.rem)


@composed("rem")
def _remainder(a: Array, b: Array) -> Array:
    """XLA's `rem` is exact. Multiplying by 1 flushes subnormal operands and results."""
    a, b = (lax.convert_element_type(x, dtypes.compute_dtype(x.dtype.name)) * 1 for x in (a, b))
    return _REM(a, b) * 1


def _is_not_first(eqn: Equation) -> bool:
    return not (isinstance(eqn.invars[0], Literal) and eqn.invars[0].val == 1)


@composed("polygamma", when=_is_not_first)
def _polygamma(order: Array, x: Array) -> Array:
    raise Unsupported("of any order but the number 1")
