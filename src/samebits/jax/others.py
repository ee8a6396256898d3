"""Random keys, callbacks, and solvers that carry their own code."""

from __future__ import annotations

from typing import Any

from jax.extend.core import jaxpr_as_fun, primitives

from samebits.arrays.library import Array
from samebits.jax.jaxprs import Equation
from samebits.jax.refusals import Unsupported
from samebits.jax.tables import EXACT_IF, always, composed


@composed("random_bits random_split random_fold_in", when=lambda eqn: not _is_counted(eqn))
def _other_keys(key: Array, *_: Array, **params: Any) -> Array:
    raise Unsupported(f"with a {key.dtype}")


def _is_counted(eqn: Equation) -> bool:
    """Whether a key's generator is plain integer arithmetic. "rbg", which is XLA's own, is not."""
    return eqn.invars[0].aval.dtype._impl.name.startswith(("threefry", "philox"))  # type: ignore[no-any-return]


@composed("random_gamma")
def _gamma(key: Array, shape: Array, *, log_space: bool) -> Array:
    return primitives.random_gamma_p.impl(key, shape, log_space=log_space, use_vmap=True)


def _is_harmless(eqn: Equation) -> bool:
    """Whether a callback returns nothing, is ours, or is Equinox's for raising errors."""
    module = getattr(eqn.params["callback"].callback_func, "__module__", None) or ""
    return not eqn.outvars or module.startswith(("samebits.", "equinox._errors"))


EXACT_IF.update(pure_callback=_is_harmless, io_callback=_is_harmless)


@composed("custom_linear_solve", when=always)
def _solve(*operands: Array, const_lengths: Any, jaxprs: Any) -> Any:
    start = const_lengths.matvec + const_lengths.vecmat
    own = operands[start : start + const_lengths.solve]
    return jaxpr_as_fun(jaxprs.solve)(*own, *operands[sum(const_lengths) :])
