"""Two things for which x64 would give a float32 model other bits, though it asks for no float64.

JAX would draw other dropout masks, and compute optax's schedules and bias corrections in float64.
No integer is touched, and no float that was passed in or named as float64.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, Literal, Var, jaxpr_as_fun

from samebits.arrays import dtypes
from samebits.arrays.library import Array
from samebits.jax.jaxprs import Equation, bound, replaced, rewritten
from samebits.jax.tables import POINTWISE

_RARE = 2.0**-10
"""A draw of 23 bits is too coarse for an outcome that is less likely."""


def as_without_x64(jaxpr: Jaxpr) -> Any:
    """A jaxpr that was traced with x64 on, with these two as they are with x64 off."""
    return rewritten(replaced(jaxpr, _is_dropout, _draw), _with_twins)


def _is_scalar(x: Any, dtype: str) -> bool:
    return str(getattr(x.aval, "dtype", "")) == dtype and not x.aval.ndim


def _is_dropout(eqn: Equation) -> bool:
    """Whether it is `bernoulli` with one probability. Only mode="high" has a subtraction."""
    return (
        eqn.params.get("name") == "_bernoulli"
        and _is_scalar(eqn.invars[-1], "float64")
        and all(x.primitive is not lax.sub_p for x in eqn.params["jaxpr"].eqns)
    )


def _draw(eqn: Equation, key: Array, p: Array) -> Any:
    def narrow(key: Array, p: Array) -> Any:
        draw = replaced(eqn.params["jaxpr"], lambda x: x.primitive.name == "random_bits", _words)
        return jaxpr_as_fun(draw)(key, p.astype("float32").astype("float64"))

    is_rare = (p < _RARE) | (p > 1 - _RARE)
    return lax.cond(is_rare, jaxpr_as_fun(eqn.params["jaxpr"]), narrow, key, p)


def _words(eqn: Equation, key: Array) -> list[Array]:
    """A uniform float64 takes a word's upper 52 bits. These make it the uniform float32."""
    return [(x >> 9).astype("uint64") << 41 for x in bound(eqn, key, bit_width=32)]


class _Pair(NamedTuple):
    """A variable or a literal, and what it would be with x64 off, if that is known."""

    own: Any
    twin: Any = None


def _with_twins(jaxpr: Jaxpr) -> Any:
    """Arithmetic on Python's numbers is done in float32 too. A conversion to less reads that."""
    eqns: list[Equation] = []
    results = _emit(jaxpr, list(map(_pair, jaxpr.invars)), eqns)
    return jaxpr.replace(eqns=eqns, outvars=[x.own for x in results])


def _pair(x: Any) -> _Pair:
    if isinstance(x, Literal) and _is_scalar(x, "float64"):
        with np.errstate(over="ignore"):
            wide, narrow = float(x.val), np.float32(x.val)
        is_lost = narrow.is_integer() != wide.is_integer() or np.isinf(narrow) != np.isinf(wide)
        return _Pair(x, None if is_lost else Literal(narrow, x.aval.update(dtype=narrow.dtype)))
    is_wide = str(getattr(x.aval, "dtype", "")).endswith(("64", "128"))
    return _Pair(x, x if isinstance(x, Literal) or not is_wide else None)


def _emit(jaxpr: Jaxpr, operands: Sequence[_Pair], eqns: list[Equation]) -> list[_Pair]:
    """Add a jaxpr's equations to a list, each followed by its twin if it has one."""
    known = dict(zip(jaxpr.invars, operands, strict=True))

    def read(x: Any) -> _Pair:
        return known[x] if isinstance(x, Var) and x in known else _pair(x)

    for eqn in jaxpr.eqns:
        given = list(map(read, eqn.invars))
        if _is_open(eqn):
            results = _emit(eqn.params["jaxpr"].jaxpr, given, eqns)
        else:
            results = _emit_one(eqn, given, eqns)
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _is_open(eqn: Equation) -> bool:
    """Whether it is a plain `jit` that a twin may enter or leave, as that of `jnp.where`."""
    if eqn.primitive.name != "jit" or eqn.params["jaxpr"].consts:
        return False
    layouts = *eqn.params["in_shardings"], *eqn.params["out_shardings"]
    is_plain = not any(isinstance(x, jax.sharding.Sharding) for x in layouts)
    return is_plain and any(_is_scalar(x, "float64") for x in (*eqn.invars, *eqn.outvars))


def _emit_one(eqn: Equation, operands: Sequence[_Pair], eqns: list[Equation]) -> list[_Pair]:
    own, twins = [x.own for x in operands], [x.twin for x in operands]
    results: list[Any] = [Var(x.aval) for x in eqn.outvars]
    has_twins = eqn.primitive.name in POINTWISE and None not in twins and _is_of_numbers(eqn)
    if has_twins and str(eqn.params.get("new_dtype")) in ("float32", *dtypes.HALVES):
        own = twins
    eqns.append(eqn.replace(invars=own, outvars=results))
    if not (has_twins and _is_scalar(results[0], "float64")):
        return list(map(_pair, results))
    twin: Any = Var(results[0].aval.update(dtype=np.dtype("float32")))
    params = eqn.params | ({"new_dtype": twin.aval.dtype} if "new_dtype" in eqn.params else {})
    eqns.append(eqn.replace(invars=twins, outvars=[twin], params=params))
    return [_Pair(results[0], twin)]


def _is_of_numbers(eqn: Equation) -> bool:
    """Whether nothing in it names float64. A weak type is that of a Python number.

    JAX forgets the weak type in `0.9 ** count`, and then that of each literal that this meets.
    """
    if eqn.primitive is lax.convert_element_type_p:
        return bool(eqn.params["weak_type"] or eqn.params["new_dtype"] != np.float64)
    wide = [x for x in eqn.invars if _is_scalar(x, "float64")]
    return any(isinstance(x, Var) or x.aval.weak_type for x in wide)
