"""The first pass. It inlines calls and handlers, until only what `fusion` runs is left."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.interpreters import partial_eval as pe

from samebits.arrays import dtypes
from samebits.arrays.library import Array
from samebits.jax import (  # noqa: F401  (They fill the tables.)
    algebra,
    collectives,
    complex,
    fusion,
    indexing,
    meshes,
    ordering,
    others,
    pointwise,
    products,
    reductions,
    windows,
)
from samebits.jax.jaxprs import (
    Equation,
    bound,
    closed_over,
    conformed,
    dtypes_in,
    is_inexact,
    literal,
)
from samebits.jax.refusals import Unsupported, noting
from samebits.jax.tables import (
    COMPOSED,
    EXACT,
    EXACT_IF,
    INTEGER,
    MOVES,
    OWN,
    POINTWISE,
    REDUCTIONS,
    STOCK,
    WRITTEN_IN_JAX,
    Handler,
    is_fused,
    stock,
)

CALLS = {
    **dict.fromkeys(("call", "closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
    **dict.fromkeys(("jit", "remat2", "composite", "eval_jaxpr", OWN), "jaxpr"),
    "custom_vmap_call": "call",
    "linear_call": "callee",
    "remat_opt": "fwd_jaxpr",
}
"""The primitives that only call a jaxpr, with the parameter that holds it."""
BODIES = {"scan": ["jaxpr"], "while": ["cond_jaxpr", "body_jaxpr"], "cond": ["branches"]}
"""Control-flow primitives, which are not inlined, with the parameters that hold their jaxprs."""


def run(jaxpr: ClosedJaxpr, allow: frozenset[str], *operands: Array) -> list[Array]:
    """Run a jaxpr through both passes. The results have the types that the jaxpr declares."""
    try:
        results = meshes.automatic(functools.partial(_fused, jaxpr, allow), jaxpr, operands)
    except Unsupported as error:
        raise error.refusal() from None
    return list(map(conformed, results, jaxpr.out_avals))


def _fused(jaxpr: ClosedJaxpr | Jaxpr, allow: frozenset[str], *operands: Array) -> list[Array]:
    flat, given = closed_over(functools.partial(_expand, jaxpr, allow), operands)
    flat, _ = pe.dce_jaxpr(flat, [True] * len(flat.outvars), instantiate=True)
    return fusion.evaluate(flat, given)


def _expand(jaxpr: ClosedJaxpr | Jaxpr, allow: frozenset[str], *operands: Array) -> list[Array]:
    jaxpr, constants = (jaxpr, ()) if isinstance(jaxpr, Jaxpr) else (jaxpr.jaxpr, jaxpr.consts)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))
    mesh = jax.sharding.get_abstract_mesh()

    def read(x: Any) -> Array:
        return literal(x) if isinstance(x, Literal) else known[x]

    for eqn in jaxpr.eqns:
        with noting(eqn), eqn.ctx.manager, jax.sharding.use_abstract_mesh(mesh):
            results = _route(meshes.untyped(eqn), allow, list(map(read, eqn.invars)))
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _route(eqn: Equation, allow: frozenset[str], operands: list[Array]) -> Sequence[Array]:
    name = eqn.primitive.name
    if name in CALLS:
        return _inline(eqn, allow, operands)
    if platforms := eqn.params.get("branches_platforms"):  # Every machine takes the CPU's branch.
        for branch, own in zip(eqn.params["branches"], platforms, strict=True):
            if own is None or "cpu" in own:
                return _expand(branch, allow, *operands[1:])
    if name in BODIES:
        return bound(eqn, *operands, **{k: _body(eqn.params[k], allow) for k in BODIES[name]})
    if name == "shard_map":
        return meshes.mapped(eqn, functools.partial(_fused, eqn.params["jaxpr"], allow), operands)
    try:
        return _look_up(eqn, allow, operands)
    except Unsupported:
        if name not in allow:
            raise
    bind = functools.partial(bound, eqn)
    return (stock(bind) if is_fused(eqn) or name in MOVES else bind)(*operands)


def _look_up(eqn: Equation, allow: frozenset[str], operands: list[Array]) -> Sequence[Array]:
    name = eqn.primitive.name
    if name in WRITTEN_IN_JAX:
        return _compose(eqn, eqn.primitive.impl, allow, operands)
    if name in EXACT_IF and EXACT_IF[name](eqn):
        return bound(eqn, *operands)
    for applies, handler in COMPOSED.get(name, ()):
        if applies(eqn):
            return _compose(eqn, handler, allow, operands)
    inexact = [dtype.name for dtype in dtypes_in(eqn) if is_inexact(dtype)]
    is_known = any(name in table for table in (INTEGER, POINTWISE, REDUCTIONS, COMPOSED))
    if is_fused(eqn) or name in MOVES or name in EXACT or (is_known and not inexact):
        return bound(eqn, *operands)
    odd = [dtype for dtype in inexact if dtype not in dtypes.FLOATS]
    raise Unsupported(f"on {odd[0]}" if is_known and odd else "")


def _inline(eqn: Equation, allow: frozenset[str], operands: list[Array]) -> Sequence[Array]:
    name, params = eqn.primitive.name, eqn.params
    if name == "jit" and params["name"] == STOCK:
        return bound(eqn, *operands)
    if name == OWN:
        allow |= params["options"].allow
    if name == "remat2" and params["differentiated"] and params["prevent_cse"]:
        operands = jax.lax.optimization_barrier(operands)  # Or XLA would not recompute.
    operands = meshes.placed(operands, params.get("in_shardings"))
    results = _expand(params[CALLS[name]], allow, *operands)
    return meshes.placed(results, params.get("out_shardings"))


def _body(jaxpr: Any, allow: frozenset[str]) -> Any:
    if isinstance(jaxpr, tuple):
        return tuple(_body(branch, allow) for branch in jaxpr)

    def body(*operands: Array) -> list[Array]:
        return list(map(conformed, _fused(jaxpr, allow, *operands), jaxpr.out_avals))

    return jax.make_jaxpr(body)(*map(meshes.retyped, jaxpr.in_avals))


def _compose(
    eqn: Equation, handler: Handler, allow: frozenset[str], operands: list[Array]
) -> Sequence[Array]:
    """Trace a handler in place of an equation, and expand the jaxpr that this gives.

    The handler gets each literal as a NumPy array, and no operand with a weak type.
    """
    traced = {i: x for i, x in enumerate(operands) if not _is_literal(x)}

    def call(*tracers: Array) -> list[Array]:
        given = dict(enumerate(operands)) | dict(zip(traced, tracers, strict=True))
        found = handler(*given.values(), **eqn.params)
        results = found if eqn.primitive.multiple_results else [found]
        return list(map(conformed, results, (_strong(x.aval) for x in eqn.outvars)))

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        jaxpr = jax.make_jaxpr(call)(*(_strong(jax.typeof(x)) for x in traced.values()))
    return _expand(jaxpr, allow, *traced.values())


def _is_literal(x: Array) -> bool:
    return isinstance(x, np.ndarray) and not x.ndim


def _strong(aval: Any) -> Any:
    return aval.update(weak_type=False)
