"""Products with a few rows, as in decoding. The right factor is used once, so it is not packed."""

from __future__ import annotations

from typing import NamedTuple

from samebits.arrays import dtypes
from samebits.targets.llvm.chains import Tile, left_of, step
from samebits.targets.llvm.ir import Cell, Local, Routine
from samebits.targets.llvm.panels import LINES, Mover, MoverWriter, transposed
from samebits.targets.llvm.words import Word
from samebits.targets.machine import Machine

_AHEAD = 512
"""Bytes by which memory is asked for before it is read."""


class Stream(NamedTuple):
    """A mover that takes the lines that it loads, as terms, into a panel of sums.

    In place of the panel's step from line to line, which is one vector, it takes the left panel.
    """

    mover: Mover
    tile: Tile

    def routines(self, machine: Machine) -> list[Routine]:
        """Its code."""
        return [_Writer(self, machine).write()]


class _Writer(MoverWriter):
    def __init__(self, stream: Stream, machine: Machine) -> None:
        super().__init__(stream.mover, machine)
        self.tile, self.left = stream.tile, self.line_step
        self.line_step = Word(self.f, self.size * dtypes.itemsize(self.tile.wide))

    def _along(self) -> None:
        with self.f.spans(self.count, LINES) as (first, count):
            for lane, run in self.runs(self.lanes, self.width, in_groups=True):
                sums, start = self._sums(lane), self.array + self.lanes[lane]
                with self.f.each(first, first + count) as line:
                    self._take(sums, line, self._ahead(start + self.lines[line], run))
                self._keep(sums, lane, run)

    def _across(self) -> None:
        f, size, step = self.f, self.size, self.line_step
        spare = Word(f, f.stack(size * size * dtypes.itemsize(self.tile.wide)))
        with f.spans(self.width, size) as (lane, _):
            sums = self._sums(lane)
            for line, run in self.runs(self.lines, self.count, in_groups=False):
                start = self.array + self.lines[line]
                loaded = [self._ahead(start + self.lanes[lane + i], run) for i in range(size)]
                for i, x in enumerate(transposed(f, loaded)):
                    if run:
                        f.store(x, (spare + step * i).pointer)
                    else:
                        self._take(sums, line + i, x)
                if run:
                    with f.each(0, run) as j:
                        self._take(sums, line + j, self._read(spare + step * j))
            self._keep(sums, lane, None)

    def _ahead(self, place: Word, run: Word | None) -> Local:
        self.f.prefetch((place + _AHEAD).pointer, 2)
        return self.load(place, run)

    def _sums(self, lane: Word) -> list[Cell]:
        rows = (Word(self.f, row) for row in range(self.tile.rows))
        return [self.f.variable(self._read(self._in_panel(row, lane))) for row in rows]

    def _take(self, sums: list[Cell], term: Word, right: Local) -> None:
        for row, cell in enumerate(sums):
            left = left_of(self.f, self.tile, self.left, row, term, self.size)
            step(self.f, cell, left, right, self.tile.skips)

    def _keep(self, sums: list[Cell], lane: Word, run: Word | None) -> None:
        for row, cell in enumerate(sums):
            self._write(cell.get(), self._in_panel(Word(self.f, row), lane), run)
