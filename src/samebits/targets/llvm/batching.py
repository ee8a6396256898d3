"""Decides how a launch over rows is laid out and cut into work."""

from __future__ import annotations

from typing import NamedTuple

from samebits.graph import rows
from samebits.graph.kernel import Kernel
from samebits.graph.rows import RADIX, TILE
from samebits.targets.llvm.across import STRIP, partial_bytes
from samebits.targets.llvm.rowwise import LANES, Geometry, Variant, kept_bytes
from samebits.targets.llvm.stacks import SPAN
from samebits.targets.program import Launch
from samebits.targets.walks import SEGMENT, Walk

_BATCH = 2048
"""Elements in a batch of short rows. With the values kept between passes, they fit the L1 cache."""
_MAX_KEPT = 1 << 19
"""Bytes that a thread may keep between passes. Longer rows compute their elements again."""


class Batching(NamedTuple):
    """How some rows are run."""

    variant: Variant
    geometry: Geometry
    units: int
    """How many rows, or strips, there are."""
    units_a_chunk: int
    workspace: int
    """Bytes for each thread."""


def batching(kernel: Kernel, walk: Walk, launch: Launch, chunk: int) -> Batching:
    """The batching for a lowered kernel, in chunks of about `chunk` elements."""
    outer, inner = walk.outer, walk.inner
    length = SEGMENT if launch.in_segments else walk.length
    depth, across = rows.depth(length), not walk.along
    if across:
        # Strips are narrow if there would be too few of them for a few threads to share.
        batch = min(STRIP, max(1, outer * -(-inner // TILE) // 4))
        units, tiles = outer * -(-inner // (batch * TILE)), batch * length
        units_a_chunk = max(1, chunk // max(1, tiles * TILE))
    else:
        batch = min(LANES, max(1, _BATCH // max(1, length)))
        units, tiles = outer, batch * -(-length // TILE)
        units_a_chunk = batch * max(1, chunk // max(1, tiles * TILE))
    if launch.stacks:
        batch, units = 1 << (batch.bit_length() - 1), -(-outer // SPAN) * SPAN
        units_a_chunk = batch * RADIX * max(1, units_a_chunk // (batch * RADIX))
    kept = tiles * kept_bytes(kernel)
    keeps = 0 < kept <= _MAX_KEPT
    ragged = (inner if across else walk.length) % TILE != 0
    lanes = tuple(tensor.lane for tensor in walk.tensors)
    cached = tuple(
        not x.lane or any(n > 1 and not step for n, step in x.outer[:2] + x.positions)
        for x in walk.tensors
    )
    variant = Variant(
        across, depth, ragged, keeps, lanes, cached, launch.in_segments, bool(launch.stacks)
    )
    workspace = keeps * kept + across * partial_bytes(kernel, depth)
    return Batching(
        variant, Geometry(walk.length, inner, batch, outer), units, units_a_chunk, workspace
    )
