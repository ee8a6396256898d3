"""Runs a function on each device's own part of sharded arrays, where it can be a native call."""

from __future__ import annotations

import collections
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata

from samebits.arrays.jax import JAX
from samebits.arrays.library import Array
from samebits.targets.views import Name

Axes: TypeAlias = Sequence[Name | None]
"""A name for each axis of an array that may be split, and None for the others."""
Part: TypeAlias = Callable[[Mapping[Name, int], Sequence[Array]], Sequence[Array]]
"""Takes the number of parts along some axes, and one part of each operand."""


class Packed(NamedTuple):
    """An array as integers, since XLA may flush floats that it moves between CPU devices."""

    bits: Array
    dtype: Any


def pack(x: Array) -> Packed:
    """An array, ready to be moved."""
    return Packed(JAX.bits(x), x.dtype)


def partitioned(
    part: Part, operands: Sequence[Packed], axes: Sequence[Axes], label: str
) -> Sequence[Array]:
    """Run `part` on each device's shards. XLA shards the first result, and the rest follows that.

    `axes` are the operands' and then the results'. Nothing is ever reduced across devices.
    `label` tells the function from others in JAX's persistent cache, which cannot see into it.
    """
    count, has_x64 = len(operands), jax.enable_x64.value
    moved, stored = zip(*operands, strict=True)
    returned = jax.eval_shape(lambda x: part({}, list(map(_as, x, stored))), moved)

    def run(counts: Mapping[Name, int], arrays: Sequence[Array]) -> tuple[Array, ...]:
        # XLA calls back while it compiles, when other settings may hold than did while tracing.
        with jax.enable_x64(has_x64), jax.disable_jit(False), without_mesh():
            return tuple(map(JAX.bits, part(counts, list(map(_as, arrays, stored)))))

    def plan(arrays: Sequence[Any], leader: int) -> tuple[Any, dict[Name, int], tuple[Any, ...]]:
        mesh, split = _layout(arrays[leader].sharding, axes[leader])
        counts = {name: math.prod(mesh.shape[x] for x in own) for name, own in split.items()}
        for x, names in zip(arrays, axes, strict=False):
            for name, length in zip(names, x.shape, strict=True):
                if length % counts.get(name, 1):
                    del split[name], counts[name]
        return mesh, counts, tuple(jax.NamedSharding(mesh, jax.P(*map(split.get, x))) for x in axes)

    def partition(_: Any, given: Sequence[Any], results: Sequence[Any]) -> Any:
        mesh, counts, shardings = plan([*given, *results], count)
        return mesh, lambda *arrays: run(counts, arrays), shardings[count:], shardings[:count]

    def infer(_: Any, given: Sequence[Any], results: Any) -> Any:
        """Only for GSPMD. Shardy follows the rule."""
        return plan(given, 0)[2][count:]

    function: Any = custom_partitioning(lambda *arrays: run({}, arrays))
    rule, whole = _rule(axes, count)
    function.def_partition(
        partition, infer, decode_shardings=False, sharding_rule=rule, need_replication_factors=whole
    )
    with set_xla_metadata(samebits=hashlib.sha256(label.encode()).hexdigest()[:32]):
        results = function(*moved)
    return [_as(bits, x.dtype) for bits, x in zip(results, returned, strict=True)]


def gathered(
    function: Callable[[Sequence[Array]], Sequence[Array]], operands: Sequence[Array]
) -> Sequence[Array]:
    """Within a `shard_map`, run `function` on arrays that are gathered along any unmapped axes."""
    mesh = jax.sharding.get_abstract_mesh()
    rest = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)
    stored, returned = [x.dtype for x in operands], list[Any]()

    @jax.shard_map(in_specs=jax.P(), out_specs=jax.P(), axis_names=rest, check_vma=False)
    def run(*arrays: Array) -> list[Array]:
        results = function(list(map(_as, arrays, stored)))
        returned[:] = [x.dtype for x in results]
        return list(map(JAX.bits, results))

    return list(map(_as, run(*map(JAX.bits, operands)), returned))


def _as(bits: Array, dtype: Any) -> Array:
    return bits if bits.dtype == dtype else jax.lax.bitcast_convert_type(bits, dtype)


def without_mesh() -> Any:
    """A context in which arrays lie on no mesh."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def _rule(axes: Sequence[Axes], count: int) -> tuple[str, tuple[str, ...]]:
    """The axes in Shardy's notation, and the factors in it that must not be split."""
    arrays = [
        [f"whole_{i}_{k}" if name is None else f"free_{name}" for k, name in enumerate(names)]
        for i, names in enumerate(axes)
    ]
    rule = " -> ".join(", ".join(map(" ".join, x)) for x in (arrays[:count], arrays[count:]))
    return rule, tuple(x for factors in arrays for x in factors if x.startswith("whole"))


def _layout(sharding: Any, axes: Axes) -> tuple[Any, dict[Name, tuple[str, ...]]]:
    """A mesh for a sharding that has none, and for each named axis the mesh axes that shard it.

    A run of devices whose shards begin at evenly spaced indices makes one axis of the mesh.
    """
    devices = jax.devices("cpu")[: sharding.num_devices]
    slices = sharding.devices_indices_map((len(devices),) * len(axes))
    starts = np.array([[x.start or 0 for x in slices[device]] for device in devices])
    sizes: dict[str, int] = {}
    steps: dict[Name, dict[str, int]] = collections.defaultdict(dict)
    while (left := len(starts)) > 1:
        step = starts[1] - starts[0]
        is_even = (starts - starts[0] == np.outer(range(left), step)).all(axis=1)
        runs = (n for n in range(2, left + 1) if left % n == 0 and is_even[:n].all())
        axis, size = f"axis_{len(sizes)}", max(runs, default=left)
        sizes, starts = {axis: size, **sizes}, starts[::size]
        if step.any() and (name := axes[step.nonzero()[0][0]]) is not None:
            steps[name][axis] = step.sum()
    kinds = (jax.sharding.AxisType.Auto,) * len(sizes)
    mesh = jax.sharding.Mesh(np.reshape(devices, tuple(sizes.values())), tuple(sizes), kinds)
    return mesh, {k: tuple(sorted(x, key=x.__getitem__, reverse=True)) for k, x in steps.items()}
