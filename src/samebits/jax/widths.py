"""Keeps the bits of a float32 model the same whether x64 is on or off.

With x64 on, JAX would draw other dropout masks, and compute on Python's numbers in float64, as in
optax's schedules and bias corrections. This pass undoes both. It changes no integer, no float that
was passed in or named as float64, and no value for which float32 is too coarse.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, Literal, Var

from samebits.arrays import dtypes
from samebits.arrays.library import Array
from samebits.jax.jaxprs import Equation, bound, calling, replaced, rewritten
from samebits.jax.tables import POINTWISE

_RARE = 2.0**-10
"""An outcome that is less likely is decided in float64, since a draw of 23 bits is too coarse."""
_CLOSE = 2.0**-10
"""A float32 result with a larger relative error has overflowed or cancelled, and is not used."""


def as_without_x64(jaxpr: Jaxpr) -> Any:
    """A jaxpr traced with x64 on, with dropout and arithmetic on Python's numbers as if off."""
    return rewritten(jaxpr, lambda x: _with_twins(x.replace(eqns=list(map(_drawn, x.eqns)))))


def _is_scalar(x: Any, dtype: str) -> bool:
    return str(getattr(x.aval, "dtype", "")) == dtype and not x.aval.ndim


def _drawn(eqn: Equation) -> Equation:
    """Make a call of `bernoulli` draw as it does with x64 off.

    A transformation may have split the call in two, so each rewrite must be right by itself.
    """
    if eqn.params.get("name") != "_bernoulli":
        return eqn
    jaxpr = replaced(eqn.params["jaxpr"], lambda x: x.params.get("bit_width") == 64, _words)
    jaxpr = replaced(jaxpr, _is_wide_comparison, _is_below)
    return eqn.replace(params=eqn.params | {"name": "bernoulli", "jaxpr": jaxpr})


def _words(eqn: Equation, key: Array) -> list[Array]:
    """Random 64-bit words whose upper 23 bits are those of the 32-bit words for the same key.

    A uniform float64 is made of a word's upper 52 bits, so it then begins as the float32 would.
    """
    (narrow,), (wide,) = bound(eqn, key, bit_width=32), bound(eqn, key)
    return [(narrow >> 9).astype("uint64") << 41 | wide & np.uint64(2**41 - 1)]


def _is_wide_comparison(eqn: Equation) -> bool:
    return eqn.primitive is lax.lt_p and eqn.invars[0].aval.dtype == np.float64


def _is_below(eqn: Equation, draw: Array, p: Array) -> list[Array]:
    is_rare, narrow = (p < _RARE) | (p > 1 - _RARE), jnp.floor(draw * 2**23) * 2.0**-23
    return [jnp.where(is_rare, draw < p, narrow.astype("float32") < p.astype("float32"))]


class _Pair(NamedTuple):
    """A variable or a literal, and its twin: what it would be with x64 off, if that is known."""

    own: Any
    twin: Any = None


def _with_twins(jaxpr: Jaxpr) -> Any:
    """Repeat in float32 the arithmetic on Python's numbers. Narrowing then reads these twins."""
    eqns: list[Equation] = []
    results = _emit(jaxpr, list(map(_pair, jaxpr.invars)), eqns)
    return jaxpr.replace(eqns=eqns, outvars=[x.own for x in results])


def _pair(x: Any) -> _Pair:
    if isinstance(x, Literal) and _is_scalar(x, "float64"):
        with np.errstate(over="ignore"):
            return _Pair(x, Literal(np.float32(x.val), x.aval.update(dtype=np.dtype("float32"))))
    is_wide = str(getattr(x.aval, "dtype", "")).endswith(("64", "128"))
    return _Pair(x, x if isinstance(x, Literal) or not is_wide else None)


def _emit(jaxpr: Jaxpr, operands: Sequence[_Pair], eqns: list[Equation]) -> list[_Pair]:
    """Add a jaxpr's equations to a list, each followed by its twin if it has one."""
    known = dict(zip(jaxpr.invars, operands, strict=True))

    def read(x: Any) -> _Pair:
        return known[x] if isinstance(x, Var) and x in known else _pair(x)

    for eqn in jaxpr.eqns:
        given = list(map(read, eqn.invars))
        if _is_inlined(eqn):
            given = [_Pair(x.own) if _is_named(x.own) else x for x in given]
            results = _emit(eqn.params["jaxpr"].jaxpr, given, eqns)
        else:
            results = _emit_one(eqn, given, eqns)
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _is_named(x: Any) -> bool:
    """Whether it is a literal of float64 that is not a Python number."""
    return _is_scalar(x, "float64") and not x.aval.weak_type and isinstance(x, Literal)


def _is_inlined(eqn: Equation) -> bool:
    """Whether it is a `jit` to inline, as that of `jnp.where`, so that twins can pass through."""
    if eqn.primitive.name != "jit" or eqn.params["jaxpr"].consts:
        return False
    layouts = *eqn.params["in_shardings"], *eqn.params["out_shardings"]
    is_plain = not any(isinstance(x, jax.sharding.Sharding) for x in layouts)
    return is_plain and any(_is_scalar(x, "float64") for x in (*eqn.invars, *eqn.outvars))


def _emit_one(eqn: Equation, operands: Sequence[_Pair], eqns: list[Equation]) -> list[_Pair]:
    own, twins = [x.own for x in operands], [x.twin for x in operands]
    results: list[Any] = [Var(x.aval) for x in eqn.outvars]
    has_twins = None not in twins and _is_of_numbers(eqn)
    if has_twins and str(eqn.params.get("new_dtype")) in ("float32", *dtypes.HALVES):
        eqns.append(calling(_narrowed, eqn.replace(invars=own + twins, outvars=results)))
    else:
        eqns.append(eqn.replace(invars=own, outvars=results))
    if not (has_twins and _is_scalar(results[0], "float64")):
        return list(map(_pair, results))
    twin: Any = Var(results[0].aval.update(dtype=np.dtype("float32")))
    params = eqn.params | ({"new_dtype": twin.aval.dtype} if "new_dtype" in eqn.params else {})
    eqns.append(eqn.replace(invars=twins, outvars=[twin], params=params))
    return [_Pair(results[0], twin)]


def _narrowed(eqn: Equation, own: Array, twin: Array) -> list[Array]:
    is_close = abs(twin.astype("float64") - own) <= _CLOSE * abs(own)
    return bound(eqn, lax.select(is_close, twin, own.astype("float32")))


def _is_of_numbers(eqn: Equation) -> bool:
    """Whether an equation is in float64 only because of Python's numbers, which have weak types.

    JAX forgets the weak type in `0.9 ** count`, and then of each literal combined with that.
    """
    if str(eqn.params.get("new_dtype")) == "float64":
        return bool(eqn.params["weak_type"])
    is_pointwise = eqn.primitive.name in POINTWISE or eqn.primitive is lax.copy_p
    return is_pointwise and any(_is_scalar(x, "float64") and not _is_named(x) for x in eqn.invars)
