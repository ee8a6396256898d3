"""What the passes need to make and to read jaxprs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive

from samebits.arrays.jax import JAX
from samebits.arrays.library import Array

Equation: TypeAlias = Any
"""A `JaxprEqn`. By JAX's annotations, its variables would have neither shape nor dtype."""


def closed_over(function: Callable[..., Any], args: Sequence[Any]) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr without constants, and its operands: what the function closes over, then `args`."""
    closed = jax.make_jaxpr(function)(*args)
    jaxpr = closed.jaxpr
    variables, names = [*jaxpr.constvars, *jaxpr.invars], jaxpr.debug_info.with_unknown_names()
    return jaxpr.replace(constvars=[], invars=variables, debug_info=names), [*closed.consts, *args]


def rewritten(item: Any, rewrite: Callable[[Jaxpr], Jaxpr]) -> Any:
    """Apply `rewrite` to each jaxpr within a jaxpr or a parameter, the innermost first."""
    if isinstance(item, ClosedJaxpr):
        return item.replace(jaxpr=rewritten(item.jaxpr, rewrite))
    if isinstance(item, Jaxpr):
        params = [{k: rewritten(x, rewrite) for k, x in eqn.params.items()} for eqn in item.eqns]
        eqns = [eqn.replace(params=x) for eqn, x in zip(item.eqns, params, strict=True)]
        return rewrite(item.replace(eqns=eqns))
    return tuple(rewritten(x, rewrite) for x in item) if type(item) is tuple else item


def replaced(item: Any, when: Callable[[Equation], bool], function: Callable[..., Any]) -> Any:
    """A jaxpr in which some equations, at any depth, become `function(equation, *operands)`."""

    def rewrite(jaxpr: Jaxpr) -> Any:
        return jaxpr.replace(eqns=[calling(function, x) if when(x) else x for x in jaxpr.eqns])

    return rewritten(item, rewrite)


class _Call(Primitive):
    """A primitive whose `bind` only calls a function, in the mesh and named axes of its context."""

    multiple_results = True

    def bind(self, *args: Any, **params: Any) -> Any:
        return params["function"](*args)

    def impl(self, *args: Any, **params: Any) -> Any:
        return self.bind(*args, **params)

    def abstract_eval(self, *args: Any, **params: Any) -> Any:
        return params["types"], frozenset()


_call_p = _Call("samebits_call")


def calling(function: Callable[..., Any], eqn: Equation) -> Equation:
    """An equation that stands for this one, and calls `function(equation, *operands)`."""
    types = tuple(x.aval for x in eqn.outvars)
    params = {"function": functools.partial(function, eqn), "types": types}
    return eqn.replace(primitive=_call_p, params=params)


def literal(x: Any) -> Array:
    """A literal's value, as an array of NumPy."""
    return np.asarray(x.val, x.aval.dtype)


def dtypes_in(eqn: Equation) -> list[Any]:
    """The dtypes of an equation's operands, and then of its results."""
    return [x.aval.dtype for x in (*eqn.invars, *eqn.outvars) if hasattr(x.aval, "dtype")]


def is_inexact(dtype: Any) -> bool:
    """Whether it is a real or a complex floating-point type."""
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def bound(eqn: Equation, *args: Array, **changed: Any) -> list[Array]:
    """Bind an equation's primitive to `args`, with any `changed` parameters. Returns a list."""
    found = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params | changed))
    return list(found) if eqn.primitive.multiple_results else [found]


def conformed(x: Array, like: Any) -> Array:
    """`x` with the dtype and weak type of `like`, and in `shard_map` also with its varying axes."""
    own = jax.typeof(x)
    if not isinstance(own, jax.core.ShapedArray):
        return x
    if (own.dtype, own.weak_type) != (like.dtype, like.weak_type):
        x = jax.lax.convert_element_type_p.bind(
            x, new_dtype=like.dtype, weak_type=like.weak_type, sharding=None
        )
    missing = like.manual_axis_type.varying - (JAX.varying_axes(x) or frozenset())
    return jax.lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x
