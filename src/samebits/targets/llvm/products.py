"""The stage of a product: the loops around its movers and tiles, which it calls by their numbers.

A unit of work is a block of rows by a block of columns, for some items of the batch. For each block
of terms it packs the right factor once, and the left one band by band. The sums wait in a panel,
from which each tile takes them up again, so no block changes the order of a chain.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from samebits.arrays import dtypes
from samebits.targets.kinds import ADDEND, OUT, START, VIEWS, A, B
from samebits.targets.llvm.chains import BAND, keeping_subnormals
from samebits.targets.llvm.ir import Routine, literal, vector
from samebits.targets.llvm.panels import lanes_of
from samebits.targets.llvm.stages import NOWHERE, WordStage
from samebits.targets.llvm.words import Procedure, Word, call
from samebits.targets.machine import Machine

T = TypeVar("T")

SLACK = 32
"""How many entries pad a table of offsets. They repeat its last one."""
_MOST_AXES = 64


class Record(NamedTuple, Generic[T]):
    """What the stage knows of a product. For each view, `views` has its entry and its mover."""

    views: T
    tiles: T
    """The table of the tiles for 1, 2 and more vectors."""
    batch_axes: T
    row_axes: T
    column_axes: T
    term_axes: T
    batch: T
    rows: T
    columns: T
    first_term: T
    terms: T
    batch_block: T
    row_block: T
    column_block: T
    term_block: T
    tile_rows: T
    tile_vectors: T
    pitch: T
    streams: T
    """Whether the mover of the right factor is a `Stream`, and there are no tiles."""
    # The rest is where things lie in the workspace, which begins with the tables of offsets.
    table_size: T
    left: T
    right: T
    group_step: T
    sums: T
    sums_step: T
    band_step: T
    """Bytes from the sums of a band to those of the next: 0 if each band is finished at once."""


class Driver(NamedTuple):
    """The function of the stage."""

    wide: str

    def routines(self, machine: Machine) -> list[Routine]:
        """Its code."""
        return [_Writer(self.wide, machine).write(), offsets_routine()]


TABLES = [
    *(("batch", view) for view in VIEWS),
    *(("rows", view) for view in (A, OUT, START, ADDEND)),
    *(("columns", view) for view in (B, OUT, START, ADDEND)),
    *(("terms", view) for view in (A, B)),
]


class Span(NamedTuple):
    """Some entries of a table of offsets."""

    table: Word
    count: Word  # type: ignore[assignment]


class _Writer:
    def __init__(self, wide: str, machine: Machine) -> None:
        self.f = f = WordStage("product")
        self.r: Record[Word] = f.record.record(Record)
        self.machine, self.size, self.bytes = (
            machine,
            lanes_of(machine, wide),
            dtypes.itemsize(wide),
        )
        self.vector = self.size * self.bytes
        self.tables: dict[tuple[str, int], Word] = {
            key: f.workspace + self.r.table_size * i for i, key in enumerate(TABLES)
        }
        self.entries: list[Word] = [f.table(self.r.views)[2 * view] for view in VIEWS]
        self.left, self.right = f.workspace + self.r.left, f.workspace + self.r.right

    def write(self) -> Routine:
        f, r = self.f, self.r
        with keeping_subnormals(f, self.machine), f.each(f.begin, f.end) as unit:
            counts = []
            for name, axes, whole, block in [
                ("columns", r.column_axes, r.columns, r.column_block),
                ("rows", r.row_axes, r.rows, r.row_block),
                ("batch", r.batch_axes, r.batch, r.batch_block),
            ]:
                blocks = (whole + block - 1) // block
                first, unit = unit % blocks * block, unit // blocks
                counts.append((whole - first).at_most(block))
                self._fill(name, axes, first, counts[-1])
            self.columns, self.rows, items = counts
            self.padded = ((self.rows - 1) % BAND // r.tile_rows + 1) * r.tile_rows
            self.groups = (self.columns + self.size - 1) // self.size
            with f.each(0, items) as item:
                self.item: Word = item
                with f.spans((r.terms > 0).choose(r.terms, 1), r.term_block) as (term, _):
                    self._block(term, (r.terms - term).at_most(r.term_block))
        return f

    def _fill(self, name: str, axes: Word, first: Word, count: Word) -> None:
        f = self.f
        for view in (view for kind, view in TABLES if kind == name):
            with f.provided(self._has(view)):
                fill_offsets(f, self.tables[name, view], f.table(axes), view, first, count)

    def _has(self, view: int) -> Word:
        return self.entries[view] > NOWHERE

    def _array(self, view: int) -> Word:
        return self.f.addresses[self.entries[view]] + self.tables["batch", view][self.item]

    def _move(self, view: int, panel: Sequence[Word | int], lines: Span, lanes: Span) -> None:
        mover = self.f.function(self.f.table(self.r.views)[2 * view + 1])
        mover(*panel, self._array(view), *lines, *lanes)

    def _block(self, term: Word, depth: Word) -> None:
        """Add `depth` terms, from `term` on, to all sums of the unit."""
        f, r = self.f, self.r
        with f.provided((depth > 0) & (self.item.equals(0) | (depth < r.terms))):
            self._fill("terms", r.term_axes, r.first_term + term, depth)
        terms = {view: Span(self.tables["terms", view], depth) for view in (A, B)}
        columns = Span(self.tables["columns", B], self.columns)
        has_tiles = (depth > 0) & r.streams.equals(0)
        with f.provided(has_tiles):
            self._move(B, (self.right, r.group_step, self.vector), terms[B], columns)
        with f.spans(self.rows, BAND) as (row, height):
            sums = f.workspace + r.sums + row // BAND * r.band_step
            padded = (height < BAND).choose(self.padded, BAND)
            goes_on = ((term > 0) | self._has(START)).choose(1, 0)
            with f.provided(term.equals(0) & self._has(START)):
                self._move_sums(START, sums, row, padded)
            with f.provided(depth > 0):
                self._pack_left(Span(self.tables["rows", A] + row * 8, padded), terms[A])
            with f.either(has_tiles.local) as otherwise:
                self._tiles(sums, height, depth, goes_on)
                otherwise()
                with f.provided(goes_on.equals(0)):
                    f.clear(sums.pointer, (self.groups * r.sums_step).local)
                with f.provided(depth > 0):
                    self._move(B, (sums, r.sums_step, self.left), terms[B], columns)
            with f.provided((term + depth).equals(r.terms)):
                with f.provided(self._has(ADDEND)):
                    self._move_sums(ADDEND, sums, row, height)
                self._move_sums(OUT, sums, row, height)

    def _pack_left(self, rows: Span, terms: Span) -> None:
        with self.f.either((self.r.pitch > 1).local) as otherwise:
            self._move(A, (self.left, self.vector, self.r.pitch * self.bytes), rows, terms)
            otherwise()
            self._move(A, (self.left, self.vector, BAND * self.bytes), terms, rows)

    def _move_sums(self, view: int, sums: Word, row: Word, height: Word) -> None:
        rows = Span(self.tables["rows", view] + row * 8, height)
        columns = Span(self.tables["columns", view], self.columns)
        self._move(view, (sums, self.r.sums_step, self.vector), rows, columns)

    def _tiles(self, sums: Word, height: Word, depth: Word, goes_on: Word) -> None:
        f, r, cell = self.f, self.r, self.f.variable(literal(0))
        with f.until(cell, self.groups) as group:
            # Two tiles of a middling width are faster than a wide one and one of a single vector.
            more, most = self.groups - group, r.tile_vectors
            count = more.equals(most + 1).choose((more + 1) // 2, more.at_most(most))
            tile, panel = f.function(f.table(r.tiles)[count - 1]), self.right + group * r.group_step
            with f.spans(height, r.tile_rows) as (row, _):
                left, own = row * r.pitch * self.bytes, (group * BAND + row) * self.vector
                tile(self.left + left, panel, r.group_step, sums + own, depth, goes_on)
            cell.set((group + count).local)


def fill_offsets(f: Routine, *arguments: Word | int) -> None:
    """Call `offsets_routine`, which must be in the same module."""
    call(f, "@offsets", *arguments)


def offsets_routine() -> Routine:
    """A function that fills a table with a view's offsets of `count` positions, from `first` on.

    It pads the table with the last offset. `axes` is as `Tables.add_axes` writes it: the number of
    axes, the words for each, and then for each, innermost first, its length and its stride in every
    view.
    """
    f = Procedure("offsets", "table axes view first count", internal=True)
    table, axes, view, first, count = f.words
    indices = Word(f, f.stack(8 * _MOST_AXES))
    rest, offset, done = f.variable(first.local), f.variable(literal(0)), f.variable(literal(0))

    def length_and_stride(i: Word | int) -> tuple[Word, Word]:
        return axes[axes[1] * i + 2], axes[axes[1] * i + 3 + view]

    def advance(by: Word) -> None:
        offset.set((Word(f, offset.get()) + by).local)

    with f.each(0, axes[0]) as i:
        (length, stride), left = length_and_stride(i), Word(f, rest.get())
        indices[i] = left
        rest.set(literal(0))
        with f.provided(left > length - 1):  # A division takes as long as 100 entries.
            indices[i] = left % length
            rest.set((left // length).local)
        advance(indices[i] * stride)
    length, stride = length_and_stride(0)
    steps = f.op("mul", f.splat(stride.local, 8), vector(range(8), "i64"))
    with f.until(done, count) as filled:
        run, start = (length - indices[0]).at_most(count - filled), Word(f, offset.get())
        with f.spans(run, 8) as (i, _):
            entries = f.op("add", f.splat((start + i * stride).local, 8), steps)
            f.store(entries, (table + (filled + i) * 8).pointer)
        done.set((filled + run).local)
        advance(indices[0] * stride * -1)
        indices[0], carry = Word(f, 0), f.variable(literal(1))
        with f.until(carry, axes[0]) as i:
            outer, step = length_and_stride(i)
            wraps = (indices[i] + 1).equals(outer)
            advance(wraps.choose(step - step * outer, step))
            indices[i] = wraps.choose(0, indices[i] + 1)
            carry.set(wraps.choose(i + 1, _MOST_AXES).local)
    f.store(f.splat(table[count - 1].local, SLACK), (table + count * 8).pointer)
    return f
