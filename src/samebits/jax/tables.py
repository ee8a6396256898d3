"""Tables, keyed by name, of what becomes of each primitive. The other modules here fill them."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax

from samebits.arrays import dtypes
from samebits.jax.jaxprs import Equation, dtypes_in, is_inexact

Handler: TypeAlias = Callable[..., Any]
Condition: TypeAlias = Callable[[Equation], Any]
_Handler = TypeVar("_Handler", bound=Handler)


def names(text: str) -> frozenset[str]:
    """The words of a text."""
    return frozenset(text.split())


MOVES = names("""
    broadcast_in_dim concatenate dynamic_slice dynamic_update_slice gather pad reshape rev scatter
    select_n slice split squeeze stack tile transpose unstack sharding_constraint
    all_gather all_gather_invariant all_to_all pbroadcast ppermute
""")
"""Primitives that only move elements. XLA gets those as integers, so that it keeps their bits."""

EXACT = names("""
    bitcast_convert_type complex real imag nextafter reduce_precision copy device_put
    optimization_barrier layout_constraint pvary axis_index platform_index dim_as_value
    create_token after_all debug_callback debug_print inspect_sharding dce_sink
    random_bits random_clone random_fold_in random_seed random_split random_unwrap random_wrap
    threefry2x32 threefry4x32 philox2x32 philox4x32 iota_2x32_shape
    samebits samebits_function announce_jaxpr nonbatchable nondifferentiable_backward nontraceable
""")
"""Primitives that give the same result on every machine."""

EXACT_IF: dict[str, Condition] = {}
"""Primitives that are exact if a condition holds for their equation."""

INTEGER = names("""
    clz mulhi population_count reduce_and reduce_or reduce_xor shift_left shift_right_arithmetic
    shift_right_logical lu_pivots_to_permutation ragged_dot_general unvmap_all unvmap_any
    unvmap_max
""")
"""Primitives that are exact on integers. So are those of the next three tables."""

POINTWISE: dict[str, Handler] = {}
"""A formula for one element, which takes values and the primitive's parameters."""

REDUCTIONS: dict[str, Handler] = {}
"""A formula for one row."""

COMPOSED: dict[str, list[tuple[Condition, Handler]]] = collections.defaultdict(list)
"""For each primitive, its handlers, each with the condition under which it applies.

A handler is a JAX function of the operands and the parameters. The first that applies is traced,
and its primitives are routed in turn. Its results are converted to the dtypes of the equation's.
"""

WRITTEN_IN_JAX = names("samebits_call select_if_vmap maybe_set vprim")
"""Primitives whose `impl` serves as their handler. All but the first belong to Equinox's loops."""

OWN = "samebits_reproducible"
"""The primitive of `reproducible` itself."""
STOCK = "samebits_stock"
"""The name of a `jit` whose primitives are left to XLA."""
_LOGIC = names("and or xor not select_n")


def on_floats(eqn: Equation) -> bool:
    """Whether an equation has floats, and all of them in dtypes that samebits computes on."""
    found = {dtype.name for dtype in dtypes_in(eqn) if is_inexact(dtype)}
    return bool(found) and found <= set(dtypes.FLOATS)


def always(eqn: Equation) -> bool:
    """The condition of a handler for all dtypes."""
    return True


def is_fused(eqn: Equation) -> bool:
    """Whether an equation can go into a kernel as it is: it has a formula for its dtypes."""
    name = eqn.primitive.name
    if name not in POINTWISE and name not in REDUCTIONS:
        return False
    found = {dtype.name for dtype in dtypes_in(eqn)} - {"bool"}
    return found <= set(dtypes.FLOATS) if found else name in _LOGIC


def composed(primitives: str, when: Condition = on_floats) -> Callable[[_Handler], _Handler]:
    """Add a handler to `COMPOSED`."""

    def add(handler: _Handler) -> _Handler:
        for name in primitives.split():
            COMPOSED[name].append((when, handler))
        return handler

    return add


def stock(function: Handler) -> Handler:
    """A function whose primitives are left to XLA, whatever they are."""

    def marked(*args: Any) -> Any:
        return function(*args)

    marked.__name__ = STOCK
    return jax.jit(marked)
