"""With x64 on, a function that has no use for 64 bits is traced as if it were off.

Otherwise its Python numbers would be float64, and JAX would draw other dropout masks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax._src.config import explicit_x64_dtypes
from jax.extend.core import Var, jaxprs_in_params

from samebits.arrays.library import Array
from samebits.jax.jaxprs import conformed
from samebits.jax.primitive import Options, Staged, stage
from samebits.jax.tables import names

_FLOATS, _INTEGERS = ("float64", "complex128"), ("int64", "uint64")
_GROWING = names("""
    mul integer_pow dot_general reduce_sum reduce_prod cumsum cumprod shift_left shift_right_logical
    bitcast_convert_type random_seed
""")
"""Their results may depend on the upper word, even if the operands fit the lower."""


def call(function: Callable[[Any], Any], given: Any, allow: frozenset[str]) -> Any:
    """What a function of one tree returns, with the dtypes that JAX would give it."""
    wide = stage(function, given, Options(allow, x64=jax.enable_x64.value))
    if not wide.options.x64 or _needs_64_bits(wide):
        return wide.run()
    try:
        with explicit_x64_dtypes("error"):
            narrow = stage(function, jax.tree.map(_narrowed, given), Options(allow, x64=False))
    except (OverflowError, TypeError, ValueError):  # It names a 64-bit dtype, or a large integer.
        return wide.run()
    _require_fit(wide)
    return narrow.run(like=wide.jaxpr.outvars)


def _among(variables: Iterable[Any], dtypes: tuple[str, ...]) -> list[Any]:
    return [
        x for x in variables if isinstance(x, Var) and str(getattr(x.aval, "dtype", "")) in dtypes
    ]


def _needs_64_bits(wide: Staged) -> bool:
    """A weak type is that of a Python number. As an integer result, it is a count of steps.

    A constant on the host does not count: `jnp.array([0.1])` is one, and float64 only by default.
    """
    jaxpr: Any = wide.jaxpr
    taken = [
        jaxpr.invars[i]
        for i, x in enumerate(wide.operands)
        if i >= wide.constants or isinstance(x, jax.Array)
    ]
    typed = _among(taken, _FLOATS) + _among(jaxpr.outvars, _INTEGERS)
    floats = [x for x in jaxpr.outvars if str(x.aval.dtype) in _FLOATS]
    return bool(floats) or not all(x.aval.weak_type for x in typed) or _may_outgrow(jaxpr)


def _may_outgrow(jaxpr: Any) -> bool:
    """Whether 64-bit integers among the operands serve for more than indices, labels or counts."""
    reached = set(_among(jaxpr.invars, _INTEGERS))
    for eqn in jaxpr.eqns:
        if reached.intersection(_among(eqn.invars, _INTEGERS)):
            if eqn.primitive.name in _GROWING or any(
                map(_may_outgrow, jaxprs_in_params(eqn.params))
            ):
                return True
            reached.update(_among(eqn.outvars, _INTEGERS))
    return False


def _narrowed(x: Any) -> Any:
    """JAX narrows the arrays of NumPy by itself."""
    if not (isinstance(x, jax.Array) and str(x.dtype) in _FLOATS + _INTEGERS):
        return x
    with jax.enable_x64(False):
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    return conformed(x, jax.typeof(x).update(dtype=dtype))


def _require_fit(wide: Staged) -> None:
    integers = set(_among(wide.jaxpr.invars, _INTEGERS))
    for variable, x in zip(wide.jaxpr.invars, wide.operands, strict=True):
        if variable in integers:
            fits: Array = (x == x.astype(np.int32)).all()
            if isinstance(fits, jax.core.Tracer):
                jax.debug.callback(_require, fits)
            else:
                _require(fits)


def _require(fits: Array) -> None:
    if not fits:
        raise OverflowError(
            "An integer does not fit in 32 bits, with which reproducible computes unless the "
            'function asks for more. Write x.astype("int64") for it within the function.'
        )
