"""Makes a mesh's explicit axes automatic, so that no handler has to state a result's sharding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr
from jax.sharding import AxisType

from samebits.arrays.jax import most_explicit
from samebits.arrays.library import Array
from samebits.jax.jaxprs import Equation
from samebits.jax.tables import always, composed

_TYPED = "sharding", "out_sharding"


def automatic(
    function: Callable[..., list[Array]], jaxpr: ClosedJaxpr, operands: Sequence[Array]
) -> list[Array]:
    """Call `function` with all explicit axes automatic. Its results are sharded as `jaxpr`'s."""
    meshes = [x.sharding.mesh for x in _arrays([*jaxpr.in_avals, *jaxpr.out_avals])]
    mesh = most_explicit([jax.sharding.get_abstract_mesh(), *meshes])
    if not mesh.explicit_axes:
        return function(*operands)
    specs = [x.sharding.spec for x in jaxpr.out_avals]
    # Eager operations that read no operand need the devices too.
    own = [x.sharding.mesh for x in operands if _lies_on(x, mesh)]
    with jax.set_mesh(own[0]) if own else jax.sharding.use_abstract_mesh(mesh):
        axes = mesh.explicit_axes
        return jax.sharding.auto_axes(function, axes=axes, out_sharding=specs)(*operands)  # type: ignore[no-any-return]


def _lies_on(x: Array, mesh: Any) -> bool:
    is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return is_concrete and jax.typeof(x).sharding.mesh == mesh


def _arrays(types: Sequence[Any]) -> list[Any]:
    return [x for x in types if isinstance(x, jax.core.ShapedArray)]


def _without_explicit(mesh: Any) -> Any:
    kinds = (AxisType.Auto if kind == AxisType.Explicit else kind for kind in mesh.axis_types)
    return mesh.update(axis_types=tuple(kinds)) if mesh.explicit_axes else mesh


def retyped(aval: Any) -> Any:
    """An abstract value as it is within `automatic`: with no explicit axes in its sharding."""
    if not _arrays([aval]):
        return aval
    return aval.update(sharding=jax.NamedSharding(_without_explicit(aval.sharding.mesh), jax.P()))


def untyped(eqn: Equation) -> Equation:
    """An equation that leaves its result's sharding to XLA."""
    typed = [name for name in _TYPED if eqn.params.get(name) is not None]
    if not typed or eqn.primitive.name == "sharding_constraint":
        return eqn
    return eqn.replace(params=eqn.params | dict.fromkeys(typed))


def placed(arrays: Sequence[Array], shardings: Sequence[Any] | None) -> list[Array]:
    """The arrays, each constrained to its sharding if that is a `NamedSharding`."""
    return list(map(_placed, arrays, shardings or [None] * len(arrays)))


def _placed(x: Array, sharding: Any) -> Array:
    if not isinstance(sharding, jax.NamedSharding):
        return x
    mesh = _without_explicit(sharding.mesh)
    return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, sharding.spec))


@composed("reshard", when=always)
def _reshard(x: Array, *, dst_sharding: Any, concrete_mesh: Any) -> Array:
    """A reshard that only changes the types of the mesh's axes sets no layout, and is dropped."""
    if dst_sharding.mesh.auto_axes or not dst_sharding.mesh.explicit_axes:
        return x
    return _placed(x, jax.NamedSharding(concrete_mesh or dst_sharding.mesh, dst_sharding.spec))


def _is_to_a_mesh(eqn: Equation) -> bool:
    return any(isinstance(x, jax.NamedSharding) for x in eqn.params["devices"])


@composed("device_put", when=_is_to_a_mesh)
def _device_put(*arrays: Array, devices: Sequence[Any], **_: Any) -> list[Array]:
    return placed(arrays, devices)


def mapped(eqn: Equation, body: Callable[..., Any], operands: Sequence[Array]) -> Sequence[Array]:
    """The results of a `shard_map` with another body."""
    params = eqn.params
    return jax.shard_map(
        lambda *parts: tuple(body(*parts)),
        mesh=_without_explicit(params["mesh"]),
        in_specs=params["in_specs"],
        out_specs=params["out_specs"],
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*operands)
