"""Moves blocks between arrays of any layout and the panels on which tiles work.

A block is a matrix, whose rows we call lines and whose columns lanes. In the array, element `(l,
i)` lies at `array + lines[l] + lanes[i]`. Those two tables hold byte offsets, and are padded with
their last entry. In a panel the lanes lie in groups of one vector, at `panel + group * group_step +
l * line_step`, in the compute dtype.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple

from samebits.arrays import dtypes
from samebits.graph import chains
from samebits.graph.kernel import Kernel
from samebits.graph.lowering import lower
from samebits.targets.llvm.ir import Local, Routine, element_of, literal, vector
from samebits.targets.llvm.words import Procedure, Word
from samebits.targets.machine import Machine

_LINES = 8
"""How many lines are read side by side, while as many more are prefetched."""


class Way(enum.Enum):
    """How vectors are found in the array. Each is right for any block, and fast for some."""

    ALONG = enum.auto()
    """From neighbouring lanes."""
    ALTERNATE = enum.auto()
    """From lanes that lie two elements apart."""
    ACROSS = enum.auto()
    """From neighbouring lines, and then transposed."""
    APART = enum.auto()
    """Element by element."""


class Job(enum.Enum):
    """What is done with a block."""

    LOAD = enum.auto()
    ADD = enum.auto()
    """The block is added to what the panel holds."""
    STORE = enum.auto()
    FINISH = enum.auto()
    """The block is stored as finished sums: one that is zero or subnormal becomes +0."""


class Mover(NamedTuple):
    """A function that moves blocks."""

    job: Job
    way: Way
    stored: str
    wide: str

    def routines(self, machine: Machine) -> list[Routine]:
        """Its code."""
        return [MoverWriter(self, machine).write()]


def lanes_of(machine: Machine, wide: str) -> int:
    """How many numbers of a compute dtype fill a vector."""
    return machine.lanes * 4 // dtypes.itemsize(wide)


def converted(f: Routine, kernel: Kernel, machine: Machine, x: Local) -> Local:
    """A vector after one of the conversions of `graph.chains`, outside the flush modes."""
    return f.inline(lower(kernel, compiled=True, native=machine.native), x)


class MoverWriter:
    """Writes a mover's function."""

    def __init__(self, mover: Mover, machine: Machine) -> None:
        self.f = Procedure("move", "panel group_step line_step array lines count lanes width")
        self.mover, self.machine, self.size = mover, machine, lanes_of(machine, mover.wide)
        self.panel, self.group_step, self.line_step, self.array = self.f.words[:4]
        self.lines, self.count, self.lanes, self.width = self.f.words[4:]
        self.stores = mover.job in (Job.STORE, Job.FINISH)
        self.spacing = 2 if mover.way is Way.ALTERNATE else 1

    def write(self) -> Routine:
        """The function."""
        {Way.ACROSS: self._across, Way.APART: self._apart}.get(self.mover.way, self._along)()
        return self.f

    def _along(self) -> None:
        f = self.f
        with f.spans(self.count, _LINES) as (first, count):
            for lane, run in self.runs(self.lanes, self.width, in_groups=True):
                start, skip = self.array + self.lanes[lane], lane % self.size
                with f.each(first, first + count) as line:
                    f.prefetch((start + self.lines[line + _LINES]).pointer, 2)
                    place = start + self.lines[line]
                    if self.stores:
                        self._store(self._read(self._in_panel(line, lane)), place, run)
                    elif run:
                        own = self._in_panel(line, lane - skip)
                        self._write(self.load(place, run, skip), own, skip)
                    else:
                        self._write(self.load(place, None), self._in_panel(line, lane))

    def _across(self) -> None:
        f, size = self.f, self.size
        with f.spans(self.width, size) as (lane, _):
            for line, run in self.runs(self.lines, self.count, in_groups=False):
                start = self.array + self.lines[line]
                places = [start + self.lanes[lane + i] for i in range(size)]
                own = [self._in_panel(line + i, lane) for i in range(size)]
                if self.stores:  # Backward, since the lanes past the last share its place.
                    vectors = transposed(f, list(map(self._read, own)))
                    for x, place in zip(reversed(vectors), reversed(places), strict=True):
                        self._store(x, place, run)
                else:
                    vectors = transposed(f, [self.load(place, run) for place in places])
                    for x, place in zip(vectors, own, strict=True):
                        self._write(x, place)

    def _apart(self) -> None:
        f, element = self.f, element_of(self.mover.stored)
        with f.each(0, self.count) as line, f.spans(self.width, self.size) as (lane, count):
            offsets = f.load((self.lanes + lane * 8).pointer, "i64", self.size)
            start, own = (self.array + self.lines[line]).pointer, self._in_panel(line, lane)
            if self.stores:
                f.scatter(self._narrowed(self._read(own)), start, offsets, count.local)
            else:
                self._write(self._widened(f.gather(start, offsets, element)), own)

    def runs(self, table: Word, end: Word, in_groups: bool) -> Iterator[tuple[Word, Word | None]]:
        """Loop over the runs of evenly spaced offsets in a table, and yield each start and length.

        It yields twice, so the body is written twice: for a whole vector, with None as the length,
        and for a shorter run.
        """
        f, size, cell = self.f, self.size, self.f.variable(literal(0))
        step = self.spacing * dtypes.itemsize(self.mover.stored)
        with f.until(cell, end) as i:
            offsets = f.load((table + i * 8).pointer, "i64", size)
            wanted = f.op(
                "add", f.splat(table[i].local, size), vector(range(0, size * step, step), "i64")
            )
            breaks = f.cast(
                "zext", f.reshape(f.op("icmp ne", offsets, wanted), f"i{size}", 0), "i64"
            )
            run = Word(f, f.intrinsic("cttz", f.op("or", breaks, 1 << size), literal(1, "i1")))
            run = run.at_most(end - i).at_most((i * -1 - 1) % size + 1 if in_groups else size)
            with f.either(run.equals(size).local) as otherwise:
                yield i, None
                cell.set((i + size).local)
                otherwise()
                yield i, run
                cell.set((i + run).local)

    def _in_panel(self, line: Word, lane: Word) -> Word:
        within = lane % self.size * dtypes.itemsize(self.mover.wide)
        return self.panel + lane // self.size * self.group_step + within + line * self.line_step

    def _read(self, place: Word) -> Local:
        return self.f.load(place.pointer, element_of(self.mover.wide), self.size)

    def _write(self, x: Local, place: Word, skip: Word | None = None) -> None:
        """Put a vector in the panel, except for its first `skip` lanes.

        Those are read and written back, since a masked store is very slow on some CPUs.
        """
        f = self.f
        if self.mover.job is Job.ADD:
            x = f.op("fadd", self._read(place), x)
        if skip:
            x = f.select(f.first(skip.local, self.size), self._read(place), x)
        f.store(x, place.pointer)

    def load(self, place: Word, run: Word | None, skip: Word | None = None) -> Local:
        """A vector in the compute dtype: `skip` zeros, a `run` of the array, and more zeros."""
        f, size, spacing, stored = self.f, self.size, self.spacing, self.mover.stored
        count = (run or Word(f, size)) * spacing - (spacing - 1) if run or spacing > 1 else None
        if count and skip:
            skip *= spacing
            place, count = place - skip * dtypes.itemsize(stored), count + skip
        x = f.load_array(
            place.pointer, element_of(stored), size * spacing, _count(count), _count(skip)
        )
        return self._widened(f.shuffle(x, x, range(0, size * spacing, spacing)))

    def _store(self, x: Local, place: Word, run: Word | None) -> None:
        f, x = self.f, self._narrowed(x)
        if self.spacing == 1:
            f.store_array(x, place.pointer, _count(run))
        else:
            spread = f.shuffle(x, x, [i // 2 for i in range(2 * self.size)])
            f.store_array(spread, place.pointer, ((run or Word(f, self.size)) * 2).local, every=2)

    def _widened(self, x: Local) -> Local:
        return converted(self.f, chains.widening(*self.mover[2:]), self.machine, x)

    def _narrowed(self, x: Local) -> Local:
        job, _, stored, wide = self.mover
        return converted(self.f, chains.narrowing(wide, stored, job is Job.FINISH), self.machine, x)


def _count(run: Word | None) -> Local | None:
    return run.local if run else None


def transposed(f: Routine, vectors: list[Local]) -> list[Local]:
    """Transpose a square of vectors, by rounds that interleave pairs.

    The first rounds stay within 128 bits, for which every CPU has instructions.
    """
    size = len(vectors)
    block = min(size, 4 if vectors[0].element == "float" else 2)

    def zipped(some: list[Local], unit: int, span: int) -> list[Local]:
        """Interleave vector `i` of the first half with `i` of the second, by `unit` lanes."""
        found = []
        for a, b in zip(some, some[len(some) // 2 :], strict=False):
            for half in (0, span // 2):
                picks = [
                    first + half + i // (2 * unit) * unit + i % unit + size * (i // unit % 2)
                    for first in range(0, size, span)
                    for i in range(span)
                ]
                found.append(f.shuffle(a, b, picks))
        return found

    squares = [vectors[i : i + block] for i in range(0, size, block)]
    for _ in range(block.bit_length() - 1):
        squares = [zipped(square, 1, block) for square in squares]
    columns = [list(column) for column in zip(*squares, strict=True)]
    for _ in range(len(squares).bit_length() - 1):
        columns = [zipped(column, block, size) for column in columns]
    return [x for row in zip(*columns, strict=True) for x in row]
