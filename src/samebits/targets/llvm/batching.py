"""Decides how a launch over rows is laid out and cut into work."""

from __future__ import annotations

import functools
from typing import NamedTuple

from samebits.graph import rows
from samebits.graph.kernel import Kernel
from samebits.graph.rows import TILE, Rows
from samebits.targets.llvm.across import STRIP, partial_bytes
from samebits.targets.llvm.rowwise import LANES, Geometry, Variant, kept_bytes

_BATCH = 2048
"""Elements in a batch of short rows: they and what is kept of them fit the first cache."""
_MAX_KEPT = 1 << 19
"""Bytes that a thread may keep. Longer rows compute their elements again instead."""


class Batching(NamedTuple):
    """How some rows are run."""

    variant: Variant
    geometry: Geometry
    units: int
    """How many rows, or strips, there are."""
    units_a_chunk: int
    workspace: int
    """Bytes for each thread."""


@functools.lru_cache(maxsize=256)
def batching(kernel: Kernel, shape: Rows, chunk: int) -> Batching:
    """The batching for a lowered kernel, in chunks of about `chunk` elements."""
    outer, length, inner = shape
    depth, across = rows.depth(length), inner != 1
    if across:
        # Strips are narrow if there would be too few of them for a few threads to share.
        batch = min(STRIP, max(1, outer * -(-inner // TILE) // 4))
        units, tiles = outer * -(-inner // (batch * TILE)), batch * length
        units_a_chunk = max(1, chunk // max(1, tiles * TILE))
    else:
        batch = min(LANES, max(1, _BATCH // max(1, length)))
        units, tiles = outer, batch * -(-length // TILE)
        units_a_chunk = batch * max(1, chunk // max(1, tiles * TILE))
    kept = tiles * kept_bytes(kernel)
    keeps = 0 < kept <= _MAX_KEPT
    variant = Variant(across, depth, (inner if across else length) % TILE != 0, keeps)
    workspace = keeps * kept + across * partial_bytes(kernel, depth)
    return Batching(variant, Geometry(length, inner, batch), units, units_a_chunk, workspace)
