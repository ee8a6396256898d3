"""A step within `jax.shard_map`, where each device may see only its part of a weight."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from samebits.arrays.finding import find_library
from samebits.arrays.library import Array, Library
from samebits.optim import callers
from samebits.optim.settings import StepFlags
from samebits.optim.step import measures

_PMAP = "jax._src.pmap"  # It is built on shard_map, but each of its devices has a whole model.


def warn_unless_whole(library: Library, weight: Array, rule: str) -> None:
    """Warn if a weight may be a shard, although its rule needs its whole shape or all elements."""
    if library.varying_axes(weight) != frozenset() and not any(callers.within(_PMAP)):
        callers.warn(
            f"In shard_map a device may hold only a part of a weight, which {rule} would take for "
            "the whole. Step outside shard_map, under jit."
        )


def flags_for(
    library: Library,
    flags: StepFlags,
    weights: Sequence[Array],
    grads: Sequence[Array | None],
    draws_noise: Callable[[], bool],
) -> StepFlags:
    """The flags, with the axes along which leaves are split. Warns where sharding may change bits.

    A leaf counts as split where both its weight and its gradient vary from device to device.
    """
    pairs = [
        (library.varying_axes(weight), library.varying_axes(grad))
        for weight, grad in zip(weights, grads, strict=True)
        if find_library(weight) is library and find_library(grad) is library
    ]
    known = [(weight, grad) for weight, grad in pairs if weight is not None and grad is not None]
    axes = frozenset().union(*(weight & grad for weight, grad in known))
    if axes and draws_noise():
        callers.warn(
            "In shard_map a weight's part does not know its place, so its rounding noise is not "
            "that of one device. For the same bits, step outside shard_map, under jit."
        )
    if not measures(flags):
        return flags
    if len(known) < len(pairs) and not any(callers.within(_PMAP)):
        callers.warn(
            "With check_vma=False a step cannot tell which gradients are split, so each device "
            "clips and skips by its own. That is right only if all hold the same ones. Leave "
            "check_vma on, or step outside shard_map."
        )
    if any(grad - weight for weight, grad in known):
        callers.warn(
            "In shard_map a gradient varies from device to device while its weight does not, so "
            "the norm and the overflow flag may be wrong. Average it with jax.lax.pmean first."
        )
    return dataclasses.replace(flags, split_axes=axes)
