"""Asks for the next blocks of the factors while tiles work, so that packing finds them in a cache.

Each tile is given an address and a table of offsets from it, and asks for one of those every few
terms. All at once, they would wait for each other as long as the packing itself would.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from samebits.targets.llvm.ir import Cell, literal
from samebits.targets.llvm.words import Procedure, Word

EVERY, AT_ONCE = 4, 64
"""A tile asks once in so many terms, and so for up to so many offsets."""


class Span(NamedTuple):
    """Some entries of a table of offsets."""

    table: Word
    count: Word  # type: ignore[assignment]


class Cursor:
    """Goes through the cache lines of a block, in which `step` neighbours share one."""

    def __init__(self, f: Procedure, array: Word, spans: Sequence[Span], flips: Word, step: Word):
        """The neighbours lie along the second span, or if it `flips` along the first."""
        self.f, self.array, self.step = f, array, step
        self.apart, self.near = (
            Span(*(flips.choose(*pair) for pair in zip(a, b, strict=True)))
            for a, b in (spans[::-1], spans)
        )
        self.line, self.lane = f.variable(literal(0)), f.variable(literal(0))

    def is_open(self) -> Word:
        """Whether any are left."""
        line, lane = Word(self.f, self.line.get()), Word(self.f, self.lane.get())
        return (line < self.apart.count) & (lane < self.near.count)

    def take(self, address: Cell, table: Cell) -> None:
        """Set what the next tile asks for."""
        line, lane = Word(self.f, self.line.get()), Word(self.f, self.lane.get())
        address.set((self.array + self.near.table[lane]).local)
        table.set((self.apart.table + line * 8).local)
        goes_on = lane + self.step < self.near.count
        self.lane.set(goes_on.choose(lane + self.step, 0).local)
        self.line.set(goes_on.choose(line, line + AT_ONCE).local)
