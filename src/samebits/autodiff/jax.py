"""The one JAX primitive of all functions, with its rules for every transformation."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from samebits.arrays.jax import JAX, most_explicit
from samebits.arrays.library import Array
from samebits.autodiff.call import Call
from samebits.autodiff.jax_lowering import is_placed, lower_elsewhere, lower_on_cpu, run_whole
from samebits.autodiff.parts import axes_of
from samebits.autodiff.trace import Port
from samebits.targets.views import Name

_function_p = Primitive("samebits_function")
_function_p.multiple_results = True


def run(call: Call, operands: Sequence[Any]) -> Sequence[Array]:
    """The call's results, on any mesh and under any transformation."""
    meshes = [jax.typeof(x).sharding.mesh for x in operands if isinstance(x, jax.Array)]
    mesh = most_explicit(meshes)
    if not (mesh.explicit_axes or is_placed(call) or any(map(JAX.is_traced, operands))):
        return call.run(operands)
    ports = call.trace.operands
    operands = [
        x if isinstance(x, jax.Array) else (np if type(x) is float else jnp).asarray(x, port.dtype)
        for x, port in zip(operands, ports, strict=True)
    ]
    if not mesh.explicit_axes:
        return _bind(call, operands)
    specs = [_spec(call, operands, port, shape) for port, shape in call.returned]
    with jax.sharding.use_abstract_mesh(mesh):  # XLA gathers a row that is sharded.
        return jax.sharding.auto_axes(functools.partial(_bind, call), out_sharding=specs)(operands)  # type: ignore[no-any-return]


def _bind(call: Call, operands: Sequence[Array]) -> list[Array]:
    """Bind the primitive.

    In `shard_map` all operands are cast to vary alike, so JAX sums a replicated one's gradient.
    """
    return list(_function_p.bind(*JAX.varying_alike(operands), call=call))


def _spec(call: Call, operands: Sequence[Array], result: Port, shape: Sequence[int]) -> Any:
    """A result's `PartitionSpec`: each axis is sharded as in the first operand that shards it."""
    split: dict[Name, Any] = {}
    taken: set[Any] = set()
    for port, x in zip(call.trace.operands, operands, strict=True):
        pairs = zip(axes_of(call, port, x.ndim), jax.typeof(x).sharding.spec, strict=False)
        for axis, entry in pairs:
            names = set(entry if isinstance(entry, tuple) else [entry]) - {None}
            is_lost = isinstance(axis, str) and axis not in result.axes
            if names and not (is_lost or axis in split or names & taken):
                split[axis], taken = entry, taken | names
    lengths = zip(axes_of(call, result, len(shape)), shape, strict=True)
    return jax.P(*[None if length == 1 else split.get(axis) for axis, length in lengths])


def _evaluate(*operands: Any, call: Call) -> Sequence[Array]:
    if not is_placed(call):
        return run_whole(*operands, call=call)
    for x, port in zip(operands, call.trace.operands, strict=True):
        if isinstance(x, jax.Array):
            JAX.require(x, port.name)
    return xla.apply_primitive(_function_p, *operands, call=call)  # type: ignore[no-any-return]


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
mlir.register_lowering(_function_p, lower_elsewhere)
mlir.register_lowering(_function_p, lower_on_cpu, platform="cpu")
ad.primitive_jvps[_function_p] = _jvp
ad.primitive_transposes[_function_p] = _transpose
batching.primitive_batchers[_function_p] = _batch
