"""The primitive that carries a function's jaxpr, as JAX traced it, until it is run or lowered.

A transformation from outside is applied to that jaxpr, and gives this primitive again. So all that
JAX's rules add, such as the sums of a gradient, is evaluated by samebits too.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, Var, subjaxprs
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from samebits.arrays.library import Array
from samebits.jax import expansion
from samebits.jax.jaxprs import closed_over
from samebits.jax.reductions import with_batch_first
from samebits.jax.tables import OWN
from samebits.jax.widths import as_without_x64

_reproducible_p = Primitive(OWN)
_reproducible_p.multiple_results = True


class Options(NamedTuple):
    """The options with which a jaxpr was traced. Its derivatives are traced with them too."""

    allow: frozenset[str]
    x64: bool


def _separated(tree: Any) -> tuple[list[Array], Callable[[Sequence[Array]], Any]]:
    """The arrays of a tree, and a function that puts others in their places."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = {i: x for i, x in enumerate(leaves) if _is_array(x)}
    rest, places = [None if i in arrays else x for i, x in enumerate(leaves)], list(arrays)

    def rebuild(others: Sequence[Array]) -> Any:
        new = dict(zip(places, others, strict=True))
        return jax.tree.unflatten(structure, [new.get(i, x) for i, x in enumerate(rest)])

    return list(arrays.values()), rebuild


def _is_array(x: Any) -> bool:
    is_host = isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSU"
    return isinstance(x, jax.Array) or (is_host and x.dtype != jax.float0)


def call(function: Callable[[Any], Any], given: Any, options: Options) -> Any:
    """`function(given)`, computed by tracing the function and binding the primitive."""
    (arrays, refill), rebuilds = _separated(given), []

    def traced(*arrays: Array) -> list[Array]:
        results, rebuild = _separated(function(refill(arrays)))
        rebuilds.append(rebuild)
        return results

    with jax.enable_x64(options.x64), jax.disable_jit(False):
        jaxpr, operands = closed_over(traced, arrays)
        _refuse_references(jaxpr)
        jaxpr = as_without_x64(jaxpr) if options.x64 else jaxpr
        operands = list(map(_as_traced, operands, jaxpr.invars))
    return rebuilds[0](_bind(jaxpr, operands, options))


def _refuse_references(jaxpr: Jaxpr) -> None:
    variables = [*jaxpr.invars, *(x for eqn in jaxpr.eqns for x in eqn.outvars)]
    if any(isinstance(x.aval, jax.ref.AbstractRef) for x in variables):
        raise TypeError(
            "reproducible cannot take a function that uses a jax.Ref. Pass it ref[...], "
            "write with x.at[...], and have it return the new value."
        )
    for inner in subjaxprs(jaxpr):
        _refuse_references(inner)


def _as_traced(x: Array, variable: Any) -> Array:
    """Narrow a NumPy array to the 32 bits in which it was traced. The passes run with x64 on."""
    return x if isinstance(x, jax.Array) or x.dtype == variable.aval.dtype else jnp.asarray(x)


def _bind(jaxpr: Jaxpr, operands: Sequence[Array], options: Options) -> list[Array]:
    """Bind the primitive, but return as it is any result that is just an operand.

    Otherwise `scan` would keep a copy of that result for each step.
    """
    known: dict[Any, Array] = dict(zip(jaxpr.invars, operands, strict=True))
    is_new = [
        not (isinstance(x, Var) and isinstance(known.get(x), jax.Array)) for x in jaxpr.outvars
    ]
    needed, _ = pe.dce_jaxpr(jaxpr, is_new, instantiate=True)
    found = iter(_reproducible_p.bind(*operands, jaxpr=ClosedJaxpr(needed, ()), options=options))
    return [next(found) if new else known[x] for x, new in zip(jaxpr.outvars, is_new, strict=True)]


def _on(jaxpr: ClosedJaxpr, operands: Sequence[Any], changed: dict[int, Array]) -> list[Array]:
    """Evaluate a jaxpr by JAX's own rules, with the operands at some positions `changed`."""
    return jax.core.eval_jaxpr(jaxpr.jaxpr, (), *(dict(enumerate(operands)) | changed).values())


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr, options: Options
) -> Any:
    """Bind the primitive for the results, and again for the tangents.

    The second jaxpr is linear, so reverse mode need not look into either.
    """
    moving = {i: x for i, x in enumerate(tangents) if type(x) is not ad.Zero}

    def forward(primals: Sequence[Array]) -> Any:
        function = functools.partial(_on, jaxpr, primals)
        return jax.linearize(function, {i: primals[i] for i in moving})

    results, linear = call(forward, primals, options)
    changes = call(lambda x: x[0](x[1]), (linear, moving), options)
    return results, [
        ad.Zero(jax.typeof(x).to_tangent_aval()) if change.dtype == jax.float0 else change
        for x, change in zip(results, changes, strict=True)
    ]


def _transpose(
    grads: Sequence[Any], *operands: Any, jaxpr: ClosedJaxpr, options: Options
) -> list[Any]:
    unknown = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    used = {i: grad for i, grad in enumerate(grads) if type(grad) is not ad.Zero}

    def backward(given: Any) -> Any:
        def linear(changed: dict[int, Array]) -> dict[int, Array]:
            results = _on(jaxpr, given[0], changed)
            return {i: results[i] for i in used}

        return jax.linear_transpose(linear, unknown)(given[1])[0]

    known = [None if i in unknown else x for i, x in enumerate(operands)]
    found = call(backward, (known, used), options) if used else {}
    return [found.get(i) for i in range(len(operands))]


def _batch(
    axis: Any, operands: Sequence[Array], axes: Any, *, jaxpr: ClosedJaxpr, options: Options
) -> Any:
    def item(operands: Sequence[Array]) -> tuple[dict[int, Array], ...]:
        results = dict(enumerate(_on(with_batch_first(jaxpr), operands, {})))
        shared = {i: x for i, x in results.items() if getattr(x, "batch_dim", None) is None}
        return {i: x for i, x in results.items() if i not in shared}, shared

    names = {"axis_name": axis.name, "axis_size": axis.size, "spmd_axis_name": axis.spmd_name}
    mapped = jax.vmap(item, (list(axes),), (0, None), **names)
    own, shared = call(mapped, list(operands), options)
    order = range(len(jaxpr.out_avals))
    return [own.get(i, shared.get(i)) for i in order], [0 if i in own else None for i in order]


def _evaluate(*operands: Array, jaxpr: ClosedJaxpr, options: Options) -> list[Array]:
    # Some functions of float32 compute in float64.
    with jax.enable_x64(True), jax.disable_jit(False):
        return expansion.run(jaxpr, options.allow, *operands)


def _lower(context: Any, *operands: Any, **params: Any) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(_evaluate, multiple_results=True)(context, *operands, **params)


def _types(*operands: Any, jaxpr: ClosedJaxpr, options: Options) -> Any:
    return jaxpr.out_avals, jaxpr.effects


def _prune(used: list[bool], eqn: Any) -> Any:
    if not any(used) and not eqn.effects:
        return [False] * len(eqn.invars), None
    jaxpr, read = pe.dce_jaxpr(eqn.params["jaxpr"].jaxpr, used)
    return read, eqn.replace(
        invars=list(itertools.compress(eqn.invars, read)),
        outvars=list(itertools.compress(eqn.outvars, used)),
        params=eqn.params | {"jaxpr": ClosedJaxpr(jaxpr, ())},
        effects=jaxpr.effects,
    )


_reproducible_p.def_impl(_evaluate)
_reproducible_p.def_effectful_abstract_eval(_types)
mlir.register_lowering(_reproducible_p, _lower)
ad.primitive_jvps[_reproducible_p] = _jvp
ad.primitive_transposes[_reproducible_p] = _transpose
batching.fancy_primitive_batchers[_reproducible_p] = _batch
pe.dce_rules[_reproducible_p] = _prune
