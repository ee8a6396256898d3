"""Tiles: the two vectors of elements that one pass of a loop handles."""

from __future__ import annotations

import dataclasses
from typing import TypeAlias

from samebits.arrays import dtypes
from samebits.targets.llvm.ir import Local, Routine, element_of, vector

Halves: TypeAlias = tuple[Local, Local]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How a tile's elements are dealt to its two vectors."""

    lanes: int
    paired: bool
    """Even elements in one vector and odd ones in the other, rather than first and last half.

    Two 16-bit neighbours then share a 32-bit lane, so that widening and packing them are shifts
    and masks, not shuffles, and a hash of their common position is computed once.
    """

    @property
    def size(self) -> int:
        """Elements in a tile."""
        return 2 * self.lanes

    def positions(self, half: int) -> range:
        """Which elements of the tile a vector holds."""
        if self.paired:
            return range(half, self.size, 2)
        return range(half * self.lanes, (half + 1) * self.lanes)

    def index(self, f: Routine, tile: Local, half: int) -> Local:
        """The int32 positions of a vector's elements, in tile number `tile`."""
        start = f.splat(f.op("mul", f.cast("trunc", tile, "i32"), self.lanes), self.lanes)
        if self.paired:
            return f.op("or", f.op("shl", f.op("or", start, vector(range(self.lanes))), 1), half)
        return f.op("or", f.op("shl", start, 1), vector(self.positions(half)))

    def below(self, f: Routine, count: Local, half: int) -> Local:
        """Which of a vector's elements are among the first `count` of the tile."""
        bound = f.splat(f.cast("trunc", count, "i32"), self.lanes)
        return f.op("icmp slt", vector(self.positions(half)), bound)

    def prefetch(
        self, f: Routine, pointer: Local, dtype: str, *, ahead: int = 2048, cache: int = 1
    ) -> None:
        """Prefetch the tile that lies some bytes ahead: the CPU's own prefetcher stops at pages."""
        for line in range(0, self.size * dtypes.itemsize(dtype), 64):
            f.prefetch(f.at(pointer, ahead + line), cache)

    def load(self, f: Routine, pointer: Local, dtype: str, count: Local | None = None) -> Halves:
        """Read a tile, or only its first `count` elements."""
        if dtype == "bool":
            a, b = (f.op("icmp ne", half, 0) for half in self.load(f, pointer, "int8", count))
            return a, b
        element, bits = element_of(dtype), 8 * dtypes.itemsize(dtype)
        whole = f.load_array(pointer, element, self.size, count)
        if self.paired and bits <= 16:
            both = f.reshape(whole, f"i{2 * bits}", self.lanes)
            a, b = (f.cast("trunc", x, element) for x in (both, f.op("lshr", both, bits)))
        else:
            a, b = (f.shuffle(whole, whole, self.positions(half)) for half in (0, 1))
        return a, b

    def store(
        self,
        f: Routine,
        halves: Halves,
        pointer: Local,
        dtype: str,
        count: Local | None = None,
    ) -> None:
        """Write a tile, or only its first `count` elements."""
        bits = 8 * dtypes.itemsize(dtype)
        if self.paired and bits <= 16:
            even, odd = (f.cast("zext", half, f"i{2 * bits}") for half in halves)
            whole = f.reshape(f.op("or", even, f.op("shl", odd, bits)), f"i{bits}", self.size)
        else:
            order = [*self.positions(0), *self.positions(1)]
            whole = f.shuffle(*halves, map(order.index, range(self.size)))
        f.store_array(whole, pointer, count)
