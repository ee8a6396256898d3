"""Products with a few rows, as in decoding. The right factor is used once, so it is not packed."""

from __future__ import annotations

from typing import NamedTuple

from samebits.arrays import dtypes
from samebits.targets.llvm.chains import Tile, left_of, step
from samebits.targets.llvm.ir import Cell, Local, Routine, literal
from samebits.targets.llvm.panels import Mover, MoverWriter, transposed
from samebits.targets.llvm.words import Word
from samebits.targets.machine import Machine

_LINES, _AHEAD = 8, 256
"""How many lines a stream along the lanes reads side by side, and the bytes it prefetches ahead."""
_PAGE = 4096
"""Lines of fewer bytes end too soon for that, so there it prefetches the next lines."""
_CACHE_LINE = 64


class Stream(NamedTuple):
    """A mover for the right factor that adds each line it loads, as a term, to a panel of sums.

    Its `line_step` argument carries the address of the left panel, since that step is always one
    vector.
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
        f, whole = self.f, self.count - self.count % _LINES
        with f.spans(whole, _LINES) as (first, _):
            self._some_lines([first + i for i in range(_LINES)])
        with f.each(whole, self.count) as line:
            self._some_lines([line])

    def _some_lines(self, lines: list[Word]) -> None:
        starts = [self.array + self.lines[line] for line in lines]
        is_short = self.width * dtypes.itemsize(self.mover.stored) < _PAGE
        later = [
            is_short.choose(self.array + self.lines[line + _LINES], start + _AHEAD)
            for line, start in zip(lines, starts, strict=True)
        ]
        for lane, run in self.runs(self.lanes, self.width, in_groups=True):
            sums, offset = self._sums(lane), self.lanes[lane]
            for line, start, ahead in zip(lines, starts, later, strict=True):
                self.f.prefetch((ahead + offset).pointer, 1)
                self._take(sums, line, self.load(start + offset, run))
            self._keep(sums, lane, run)

    def _across(self) -> None:
        f, size, step = self.f, self.size, self.line_step
        spare = Word(f, f.stack(size * size * dtypes.itemsize(self.tile.wide)))
        with f.spans(self.width, size) as (lane, _):
            sums, ahead = self._sums(lane), [f.variable(literal(0)) for _ in range(2)]
            for line, run in self.runs(self.lines, self.count, in_groups=False):
                start = self.array + self.lines[line]
                loaded = [self.load(start + self.lanes[lane + i], run) for i in range(size)]
                self._ask_for(lane + size, *ahead)
                for i, x in enumerate(transposed(f, loaded)):
                    if run:
                        f.store(x, (spare + step * i).pointer)
                    else:
                        self._take(sums, line + i, x)
                if run:
                    with f.each(0, run) as j:
                        self._take(sums, line + j, self._read(spare + step * j))
            self._keep(sums, lane, None)

    def _ask_for(self, group: Word, lanes: Cell, offsets: Cell) -> None:
        """Prefetch as much of the next group as was just read, in the order of its memory."""
        f, itemsize = self.f, dtypes.itemsize(self.mover.stored)
        whole = self.size * self.size * itemsize
        for _ in range(0, whole, piece := min(whole, 4 * _CACHE_LINE)):
            lane, offset = Word(f, lanes.get()), Word(f, offsets.get())
            place = self.array + self.lines[0] + self.lanes[group + lane] + offset
            for i in range(0, piece, _CACHE_LINE):
                f.prefetch((place + i).pointer, 2)
            goes_on = offset + piece < self.count * itemsize
            lanes.set(goes_on.choose(lane, (lane + 1).at_most(self.size - 1)).local)
            offsets.set(goes_on.choose(offset + piece, 0).local)

    def _sums(self, lane: Word) -> list[Cell]:
        rows = (Word(self.f, row) for row in range(self.tile.rows))
        return [self.f.variable(self._read(self._in_panel(row, lane))) for row in rows]

    def _take(self, sums: list[Cell], term: Word, right: Local) -> None:
        for row, cell in enumerate(sums):
            left = left_of(self.f, self.tile, self.left, row, term, self.size)
            step(self.f, cell, left, right, self.tile.skips)

    def _keep(self, sums: list[Cell], lane: Word, run: Word | None) -> None:
        for row, cell in enumerate(sums):
            place = self._in_panel(Word(self.f, row), lane)
            self.f.store_array(cell.get(), place.pointer, run.local if run else None)
