"""The one JAX primitive of all functions, with its rules for every transformation."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from samebits.arrays.jax import JAX
from samebits.arrays.library import Array
from samebits.autodiff.call import Call
from samebits.autodiff.trace import Port
from samebits.graph.node import Level

_function_p = Primitive("samebits_function")
_function_p.multiple_results = True


def run(call: Call, operands: Sequence[Any]) -> Sequence[Array]:
    """The call's results, on any mesh and under any transformation."""
    meshes = [jax.typeof(x).sharding.mesh for x in operands if isinstance(x, jax.Array)]
    mesh = max(meshes, key=lambda mesh: len(mesh.explicit_axes))
    if not (mesh.explicit_axes or any(isinstance(x, jax.core.Tracer) for x in operands)):
        return call.run(operands)
    ports = call.trace.operands
    operands = [
        x if isinstance(x, jax.Array) else (np if type(x) is float else jnp).asarray(x, port.dtype)
        for x, port in zip(operands, ports, strict=True)
    ]
    if not mesh.explicit_axes:
        return _bind(call, operands)
    specs = [_spec(call, operands, port, shape) for port, shape in call.returned]
    with jax.sharding.use_abstract_mesh(mesh):  # XLA gathers a row that is split.
        return jax.sharding.auto_axes(functools.partial(_bind, call), out_sharding=specs)(operands)  # type: ignore[no-any-return]


def _bind(call: Call, operands: Sequence[Array]) -> list[Array]:
    """In `shard_map`, all operands come to vary alike. JAX then sums a shared one's gradient."""
    each = [JAX.varying_axes(x) or frozenset() for x in operands]
    missing = [tuple(sorted(frozenset().union(*each) - own, key=str)) for own in each]
    pairs = zip(operands, missing, strict=True)
    given = [jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in pairs]
    return list(_function_p.bind(*given, call=call))


def _axes(call: Call, port: Port, rank: int) -> list[int]:
    """Which axes of the call's shape an operand or a result has."""
    shape, reduced = call.rows
    axes = [i for i in range(len(shape)) if port.level is Level.ELEMENT or i not in reduced]
    return axes[len(axes) - rank :]


def _spec(call: Call, operands: Sequence[Array], result: Port, shape: Sequence[int]) -> Any:
    """Each axis of a result is split as it is in the first operand that splits it."""
    split: dict[int, Any] = {}
    taken: set[Any] = set()
    for port, x in zip(call.trace.operands, operands, strict=True):
        for axis, entry in zip(
            _axes(call, port, x.ndim), jax.typeof(x).sharding.spec, strict=False
        ):
            names = set(entry if isinstance(entry, tuple) else [entry]) - {None}
            if names and axis not in split and not names & taken:
                split[axis], taken = entry, taken | names
    pairs = zip(_axes(call, result, len(shape)), shape, strict=True)
    return jax.P(*[None if length == 1 else split.get(axis) for axis, length in pairs])


def _evaluate(*operands: Any, call: Call) -> Sequence[Array]:
    """JAX's rules may pass on an array of NumPy, or a Python number."""
    pairs = zip(operands, call.operands, strict=True)
    return call.run([x if shape is None else jnp.asarray(x) for x, shape in pairs])


def _result_types(*operands: Any, call: Call) -> list[Any]:
    like = max(operands, key=lambda x: len(x.sharding.mesh.axis_names))
    whole = jax.NamedSharding(like.sharding.mesh, jax.P())
    return [
        like.update(shape=shape, dtype=JAX.dtype(port.dtype), weak_type=False, sharding=whole)
        for port, shape in call.returned
    ]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> Any:
    """The tangents come from the transposed pullback, so reverse mode runs the pullback itself."""
    moving = call.trace.moving(type(tangent) is not ad.Zero for tangent in tangents)
    results, changes = _bind(call.with_hints, primals), []
    if moving:
        pullback, known = call.with_hints.pullback(moving), [*primals, *results]
        kept = [known[i] for i in pullback.trace.saved]
        changes = _bind(pullback.transposed, [*(tangents[i] for i in moving), *kept])
    results = results[: len(call.returned)]
    return results, changes + [
        ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[len(changes) :]
    ]


def _transpose(grads: Sequence[Any], *operands: Any, call: Call) -> list[Any]:
    given_grads, count = list(grads[: len(call.results)]), call.trace.linear
    unknown = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    if all(type(grad) is ad.Zero for grad in given_grads):
        return [None] * len(operands)
    if unknown[-1] < count and call.trace.steps[-1] == ("transposed",):
        used = [None if type(grad) is ad.Zero else grad for grad in given_grads]
        found = dict(enumerate(call.transposed.pull_back(_bind, used, operands[count:])))
    else:  # `jax.linear_transpose` of a pullback, or of a function that happens to be linear.
        grads = list(map(ad.instantiate_zeros, given_grads))
        zeros = {i: ad.instantiate_zeros(ad.Zero(operands[i].aval)) for i in unknown}
        given = dict(enumerate(operands))

        def linear(changed: dict[int, Array]) -> list[Array]:
            return _bind(call, list((given | changed).values()))[: len(grads)]

        found = jax.vjp(linear, zeros)[1](grads)[0]
    return [found[i] if i in unknown else None for i in range(len(operands))]


def _batch(operands: Sequence[Array], axes: Sequence[Any], *, call: Call) -> Any:
    return call.over_batch(jnp, _bind, operands, axes), [0] * len(call.returned)


_function_p.def_impl(_evaluate)
_function_p.def_abstract_eval(_result_types)
mlir.register_lowering(_function_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_function_p] = _jvp
ad.primitive_transposes[_function_p] = _transpose
batching.primitive_batchers[_function_p] = _batch
