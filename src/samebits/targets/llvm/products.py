"""The stage of a product: the loops around its movers and tiles, which it calls by their numbers.

A unit of work is a block of rows by a block of columns, for some items of the batch. For each block
of terms it packs the right factor once, and the left one band by band. The sums wait in a panel,
from which each tile takes them up again, so no block changes the order of a chain.
"""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

from samebits.arrays import dtypes
from samebits.targets.kinds import ADDEND, OUT, START, A, B
from samebits.targets.llvm.chains import BAND, keeping_subnormals
from samebits.targets.llvm.ir import Routine, literal, vector
from samebits.targets.llvm.panels import lanes_of
from samebits.targets.llvm.stages import NOWHERE, WordStage
from samebits.targets.llvm.words import Procedure, Word
from samebits.targets.machine import Machine

T = TypeVar("T")

VIEWS = 5
SLACK = 32
"""Entries by which a table goes on past its end."""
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
    """From the sums of a band to those of the next: 0 if each is finished at once."""


class Driver(NamedTuple):
    """The function of the stage."""

    wide: str

    def routines(self, machine: Machine) -> list[Routine]:
        """Its code."""
        return [_Writer(self.wide, machine).write(), offsets_routine()]


TABLES = [
    *(("batch", view) for view in range(VIEWS)),
    *(("rows", view) for view in (A, OUT, START, ADDEND)),
    *(("columns", view) for view in (B, OUT, START, ADDEND)),
    *(("terms", view) for view in (A, B)),
]


class _Writer:
    def __init__(self, wide: str, machine: Machine) -> None:
        self.f = f = WordStage("product")
        self.machine, self.size, self.bytes = (
            machine,
            lanes_of(machine, wide),
            dtypes.itemsize(wide),
        )
        self.r: Record[Word] = f.record.record(Record)
        self.tables = {key: f.workspace + self.r.table_size * i for i, key in enumerate(TABLES)}
        self.entries = [f.table(self.r.views)[2 * view] for view in range(VIEWS)]

    def write(self) -> Routine:
        f, r = self.f, self.r
        with keeping_subnormals(f, self.machine), f.each(f.begin, f.end) as unit:
            spans = []
            blocks = (r.columns, r.column_block), (r.rows, r.row_block), (r.batch, r.batch_block)
            for whole, block in blocks:
                count = (whole + block - 1) // block
                first, unit = unit % count * block, unit // count
                spans.append((first, (whole - first).at_most(block)))
            for name, axes, span in zip(
                ("columns", "rows", "batch"),
                (r.column_axes, r.row_axes, r.batch_axes),
                spans,
                strict=True,
            ):
                self._fill(name, axes, *span)
            with f.each(0, spans[2][1]) as item:
                self._item(item, spans[1][1], spans[0][1])
        return f

    def _fill(self, name: str, axes: Word, first: Word, count: Word) -> None:
        for view in (view for kind, view in TABLES if kind == name):
            with self.f.provided(self._has(view)):
                fill_offsets(
                    self.f, self.tables[name, view], self.f.table(axes), view, first, count
                )

    def _has(self, view: int) -> Word:
        return self.entries[view] > NOWHERE

    def _item(self, item: Word, rows: Word, columns: Word) -> None:
        f, r, vector_bytes = self.f, self.r, self.size * self.bytes
        left, right = f.workspace + r.left, f.workspace + r.right

        def move(view: int, *panel_then_block: Word | int) -> None:
            array = f.addresses[self.entries[view]] + self.tables["batch", view][item]
            mover = f.function(f.table(r.views)[2 * view + 1])
            mover(*panel_then_block[:3], array, *panel_then_block[3:])

        with f.spans((r.terms > 0).choose(r.terms, 1), r.term_block) as (term, _):
            depth = (r.terms - term).at_most(r.term_block)
            with f.provided(depth > 0), f.provided(item.equals(0) | (depth < r.terms)):
                self._fill("terms", r.term_axes, r.first_term + term, depth)
            block = self.tables["terms", B], depth, self.tables["columns", B], columns
            with f.provided((depth > 0) & r.streams.equals(0)):
                move(B, right, r.group_step, vector_bytes, *block)
            with f.spans(rows, BAND) as (row, height):
                sums = f.workspace + r.sums + row // BAND * r.band_step
                padded = (height + r.tile_rows - 1) & (r.tile_rows * -1)

                def move_sums(view: int, height: Word) -> None:
                    lines, lanes = self.tables["rows", view] + row * 8, self.tables["columns", view]
                    move(view, sums, r.sums_step, vector_bytes, lines, height, lanes, columns)

                with f.provided(term.equals(0) & self._has(START)):
                    move_sums(START, padded)
                with f.provided(depth > 0):
                    own = self.tables["rows", A] + row * 8, padded
                    terms = self.tables["terms", A], depth
                    with f.either((r.pitch > 1).local) as otherwise:
                        move(A, left, vector_bytes, r.pitch * self.bytes, *own, *terms)
                        otherwise()
                        move(A, left, vector_bytes, BAND * self.bytes, *terms, *own)
                goes_on = ((term > 0) | self._has(START)).choose(1, 0)
                with f.either(((depth > 0) & r.streams.equals(0)).local) as otherwise:
                    self._tiles(left, right, sums, height, columns, depth, goes_on)
                    otherwise()
                    with f.provided(goes_on.equals(0)):
                        f.clear(
                            sums.pointer,
                            ((columns + self.size - 1) // self.size * r.sums_step).local,
                        )
                    with f.provided(depth > 0):
                        move(B, sums, r.sums_step, left, *block)
                with f.provided((term + depth).equals(r.terms)):
                    with f.provided(self._has(ADDEND)):
                        move_sums(ADDEND, height)
                    move_sums(OUT, height)

    def _tiles(
        self, left: Word, right: Word, sums: Word, height: Word, columns: Word, *rest: Word
    ) -> None:
        f, r, vector_bytes = self.f, self.r, self.size * self.bytes
        row_step = r.pitch * self.bytes
        groups, cell = (columns + self.size - 1) // self.size, f.variable(literal(0))
        with f.until(cell, groups) as group:
            # Two tiles of a middling width are faster than a wide one and one of a single vector.
            more = groups - group
            count = more.equals(r.tile_vectors + 1).choose(
                (more + 1) // 2, more.at_most(r.tile_vectors)
            )
            tile = f.function(f.table(r.tiles)[count - 1])
            with f.spans(height, r.tile_rows) as (row, _):
                own = sums + (group * BAND + row) * vector_bytes
                tile(left + row * row_step, right + group * r.group_step, r.group_step, own, *rest)
            cell.set((group + count).local)


def fill_offsets(f: Routine, *arguments: Word | int) -> None:
    """Call `offsets_routine`, which must be in the same module."""
    given = [literal(x) if isinstance(x, int) else x.local for x in arguments]
    f.do(f"call void @offsets({', '.join(map(str, given))})")


def offsets_routine() -> Routine:
    """Fills a table with the offsets of some places along axes, and then repeats the last.

    The axes are their count and the words in each; then for each, the last first, its length and
    its stride in every view.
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
