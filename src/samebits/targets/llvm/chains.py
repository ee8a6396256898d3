"""Tiles: the chains of a few rows by a few vectors of columns, held in registers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

from samebits.arrays import dtypes
from samebits.targets.llvm.ir import Cell, Local, Routine, element_of, literal
from samebits.targets.llvm.panels import lanes_of
from samebits.targets.llvm.words import Procedure, Word
from samebits.targets.machine import Machine

BAND = 48
"""The rows of a panel of the left factor, and of one of sums."""
_UNROLLED = 2
"""Terms in one turn of a tile's loop. With more, LLVM runs out of registers."""
_AHEAD = 512
"""How many bytes ahead the right panel is prefetched from the L2 cache."""


class Tile(NamedTuple):
    """A function that adds some terms to a tile of sums."""

    rows: int
    vectors: int
    wide: str
    pitch: int
    """The left panel's stride from row to row. If that is 1, its terms lie `BAND` apart."""
    skips: str
    """The factor, "left" or "right", whose zeros leave a term out. Empty if neither's do."""

    def routines(self, machine: Machine) -> list[Routine]:
        """Its code."""
        return [_Writer(self, machine).write()]


class _Writer:
    def __init__(self, tile: Tile, machine: Machine) -> None:
        self.f = Procedure("tile", "left right group_step sums count goes_on")
        self.tile, self.size, self.element = (
            tile,
            lanes_of(machine, tile.wide),
            element_of(tile.wide),
        )
        self.left, self.right, self.group_step, self.sums, self.count, self.goes_on = self.f.words
        self.bytes = dtypes.itemsize(tile.wide)
        self.zeros = Local(self.element, self.size, "zeroinitializer")
        self.cells: dict[tuple[int, int], Cell] = {
            (row, i): self.f.variable(self.zeros)
            for row in range(tile.rows)
            for i in range(tile.vectors)
        }

    def write(self) -> Routine:
        f, whole = self.f, self.count - self.count % _UNROLLED
        self._start()
        with f.spans(whole, _UNROLLED) as (term, _):
            for i in range(_UNROLLED):
                self._step(term + i)
        with f.each(whole, self.count) as term:
            self._step(term)
        if self.tile.skips:  # Skipping zeros matters only if a sum has become NaN. Then start over.
            with f.when(self._has_nan()):
                self._start()
                with f.each(0, self.count) as term:
                    self._step(term, self.tile.skips)
        for place, cell in self.cells.items():
            f.store(cell.get(), self._in_sums(*place))
        return f

    def _start(self) -> None:
        for cell in self.cells.values():
            cell.set(self.zeros)
        with self.f.provided(self.goes_on > 0):
            for place, cell in self.cells.items():
                cell.set(self.f.load(self._in_sums(*place), self.element, self.size))

    def _in_sums(self, row: int, i: int) -> Local:
        return self.f.at(self.sums.pointer, i * BAND + row, self.size * self.bytes)

    def _step(self, term: Word, skips: str = "") -> None:
        f, tile, columns = self.f, self.tile, []
        for i in range(tile.vectors):
            place = f.at(
                (self.right + self.group_step * i).pointer, term.local, self.size * self.bytes
            )
            f.prefetch(f.at(place, _AHEAD), 1)
            columns.append(f.load(place, self.element, self.size))
        for row in range(tile.rows):
            left = left_of(f, tile, self.left, row, term, self.size)
            for i, right in enumerate(columns):
                step(f, self.cells[row, i], left, right, skips)

    def _has_nan(self) -> Local:
        f, sums = self.f, [cell.get() for cell in self.cells.values()]
        pairs = [
            f.op("fcmp uno", a, b) for a, b in zip(sums[::2], [*sums[1::2], sums[0]], strict=False)
        ]
        lanes = functools.reduce(functools.partial(f.op, "or"), pairs)
        return f.op("icmp ne", f.reshape(lanes, f"i{self.size}", 0), 0)


def left_of(f: Routine, tile: Tile, panel: Word, row: int, term: Word, lanes: int) -> Local:
    """An element of the left panel, in every lane."""
    term_step, size = BAND if tile.pitch == 1 else 1, dtypes.itemsize(tile.wide)
    place = f.at(f.at(panel.pointer, term.local, term_step * size), row * tile.pitch, size)
    return f.splat(f.load(place, element_of(tile.wide)), lanes)


def step(f: Routine, sums: Cell, left: Local, right: Local, skips: str) -> None:
    """Add one term to a vector of chains, by a fused multiply-add."""
    new = f.intrinsic("fma", left, right, old := sums.get())
    if skips:
        factor = left if skips == "left" else right
        new = f.select(f.op("fcmp oeq", factor, factor._replace(name="zeroinitializer")), old, new)
    sums.set(new)


@contextlib.contextmanager
def keeping_subnormals(f: Routine, machine: Machine) -> Iterator[None]:
    """Code that runs in plain IEEE arithmetic, whatever mode the thread is in."""
    if machine.triple.startswith("x86_64"):
        old, new = f.stack(4), f.stack(4)
        f.store(literal(0x1F80, "i32"), new)
        f.effect("x86.sse.stmxcsr", old)
        f.effect("x86.sse.ldmxcsr", new)
        yield
        f.effect("x86.sse.ldmxcsr", old)
    elif machine.is_arm:
        old = f.let("i64", 0, f.declared("i64", "@llvm.aarch64.get.fpcr", ()))
        f.effect("aarch64.set.fpcr", literal(0))
        yield
        f.effect("aarch64.set.fpcr", old)
    else:  # Neither torch nor XLA has a flush mode for any other CPU.
        yield
