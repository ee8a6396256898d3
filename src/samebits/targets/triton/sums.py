"""Sums along rows, in the order that `graph.rows` defines.

Triton's reductions choose their own order, so they only ever add two terms here.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from samebits.graph.lowering import flush_kernel
from samebits.graph.rows import LANE_STEPS, RADIX, TILE
from samebits.targets.triton.lowering import lowered
from samebits.targets.triton.source import Routine


class Sums(NamedTuple):
    """Writes the sums of blocks of `rows` rows by `width` elements, both powers of two."""

    f: Routine
    rows: int
    width: int

    @property
    def lanes(self) -> int:
        """The length of a tile. The zeros that would pad a shorter row change no sum."""
        return min(TILE, self.width)

    @property
    def level(self) -> int:
        """How many levels of the sum's tree, each of which adds 16 tiles, fit within one block."""
        return ((self.width // self.lanes).bit_length() - 1) // (RADIX.bit_length() - 1)

    def terms(self, block: str, dtype: str) -> list[str]:
        """The tiles that are left of a block once those levels are summed."""
        tiles = self.width // self.lanes
        for _ in range(self.level):
            tiles //= RADIX
            block = self.fold(self._unstack(block, self.rows * tiles, RADIX), dtype)
        return self._unstack(block, self.rows, tiles)

    def fold(self, terms: list[str], dtype: str) -> str:
        """The sum from first to last."""
        return functools.reduce(lambda a, b: self._flushed(f"{a} + {b}", dtype), terms)

    def across_lanes(self, tile: str, dtype: str) -> str:
        """The sum of each row's last tile, as a column."""
        count = self.lanes
        for distance in LANE_STEPS:
            if distance == 1 < count or count == distance > 1:
                count //= 2
                shape, axis = ((count, 2), 2) if distance == 1 else ((2, count), 1)
                pairs = f"tl.reshape({tile}, {(self.rows, *shape)})"
                tile = self._flushed(f"tl.reduce({pairs}, {axis}, plus)", dtype)
        return tile

    def _unstack(self, block: str, outer: int, count: int) -> list[str]:
        """The tiles along the middle axis of a block seen as `outer` by `count` tiles."""
        f, bits = self.f, count.bit_length() - 1
        stack = f"tl.permute(tl.reshape({block}, {(outer, count, self.lanes)}), (0, 2, 1))"
        parts = [f.let(f"tl.reshape({stack}, {(outer, self.lanes, *[2] * bits)})")]
        for _ in range(bits):  # Each round takes the lowest bit of a tile's position that is left.
            halves = [(f.name(), f.name()) for _ in parts]
            for part, (even, odd) in zip(parts, halves, strict=True):
                f.do(f"{even}, {odd} = tl.split({part})")
            parts = [even for even, _ in halves] + [odd for _, odd in halves]
        return parts

    def _flushed(self, expression: str, dtype: str) -> str:
        return self.f.inline(lowered(flush_kernel(dtype)), self.f.let(expression))
