"""The stages of gathers and scatters."""

from __future__ import annotations

import math
from typing import Generic, NamedTuple, TypeVar

from samebits.arrays import dtypes
from samebits.graph import chains
from samebits.targets.kinds import Gather, Scatter
from samebits.targets.llvm.chains import keeping_subnormals
from samebits.targets.llvm.ir import Local, Routine, element_of, literal
from samebits.targets.llvm.panels import converted, lanes_of
from samebits.targets.llvm.stages import FRAME, NOWHERE, WordStage
from samebits.targets.llvm.tables import CHUNK, Tables
from samebits.targets.llvm.words import Word
from samebits.targets.machine import Machine

T = TypeVar("T")


class Record(NamedTuple, Generic[T]):
    """Entries of the address table, and then sizes."""

    table: T
    indices: T
    rows: T
    links: T
    """Linked lists: for each table row the first index that names it, then each index's next."""
    table_rows: T
    count: T  # type: ignore[assignment]
    width: T


def add_stages(tables: Tables, launch: Gather | Scatter) -> None:
    """Add a launch to a plan."""
    registers = launch.table, launch.indices, launch.rows
    table, indices, rows = (tables.program.specs[register] for register in registers)
    count, width = math.prod(table.shape[:-1]), table.shape[-1]
    entries, sizes = list(map(tables.place, registers)), [count, indices.size, width]
    chunk = CHUNK // (width + 1) + 1
    if isinstance(launch, Gather):
        gathering = Gathering(dtypes.itemsize(table.dtype))
        tables.stage_of(gathering, [*entries, NOWHERE, *sizes], indices.size, chunk)
        return
    record = [*entries, tables.derive(FRAME, tables.reserve(4 * (count + indices.size))), *sizes]
    tables.need_workspace(2 * (width + tables.machine.lanes) * dtypes.itemsize(launch.dtype))
    tables.stage_of(Linking(), record, 1, 1)
    tables.stage_of(Summing(rows.dtype, launch.dtype, table.dtype), record, count, chunk)


class _Stage(WordStage):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.r: Record[Word] = self.record.record(Record)
        self.rows_of_table, self.indices, self.rows, self.links = (
            self.addresses[x] for x in self.r[:4]
        )

    def number(self, array: Word, i: Word) -> Word:
        """An element of an array of int32."""
        return Word(self, self.cast("sext", self.load((array + i * 4).pointer, "i32"), "i64"))

    def set_number(self, array: Word, i: Word, value: Word) -> None:
        self.store(self.cast("trunc", value.local, "i32"), (array + i * 4).pointer)

    def is_row(self, index: Word) -> Word:
        return (index > -1) & (index < self.r.table_rows)


class Gathering(NamedTuple):
    """Copies the rows of some indices."""

    itemsize: int

    def routines(self, machine: Machine) -> list[Routine]:
        """Its code."""
        f = _Stage("gather")
        size = f.r.width * self.itemsize
        with f.each(f.begin, f.end) as i:
            index, row = f.number(f.indices, i), (f.rows + i * size).pointer
            with f.either(f.is_row(index).local) as otherwise:
                f.copy(row, (f.rows_of_table + index * size).pointer, size.local)
                otherwise()
                f.clear(row, size.local, byte=-1)
        return [f]


class Linking(NamedTuple):
    """Links the indices that name each row into a list, in their order. -1 ends a list."""

    def routines(self, machine: Machine) -> list[Routine]:
        """Its code."""
        f = _Stage("link")
        f.clear(f.links.pointer, (f.r.table_rows * 4).local, byte=-1)
        with f.each(0, f.r.count) as done:
            i = f.r.count - 1 - done
            with f.provided(f.is_row(index := f.number(f.indices, i))):
                f.set_number(f.links, f.r.table_rows + i, f.number(f.links, index))
                f.set_number(f.links, index, i)
        return [f]


class Summing(NamedTuple):
    """For some rows of the table, sums the rows in their lists. The workspace has two rows."""

    source: str
    wide: str
    target: str

    def routines(self, machine: Machine) -> list[Routine]:
        """Its code."""
        f, size = _Stage("scatter"), lanes_of(machine, self.wide)
        source, wide, target = map(dtypes.itemsize, self)
        room = (f.r.width + size) * wide
        running, total = f.workspace, f.workspace + room

        def sums(row: Word, column: Word) -> Local:
            return f.load((row + column * wide).pointer, element_of(self.wide), size)

        def add(row: Word, column: Word, x: Local) -> None:
            f.store(f.op("fadd", sums(row, column), x), (row + column * wide).pointer)

        with keeping_subnormals(f, machine), f.each(f.begin, f.end) as row:
            out, first = f.rows_of_table + row * f.r.width * target, f.number(f.links, row)
            with f.either((first < 0).local) as otherwise:
                f.clear(out.pointer, (f.r.width * target).local)
                otherwise()
                f.clear(running.pointer, (room * 2).local)
                cell, taken = f.variable((first * -1 - 1).local), f.variable(literal(0))
                with f.until(cell, 0) as negated:
                    i, count = negated * -1 - 1, Word(f, taken.get()) + 1
                    terms = f.rows + i * f.r.width * source
                    with f.spans(f.r.width, size) as (column, some):
                        place = (terms + column * source).pointer
                        x = f.load_array(place, element_of(self.source), size, some.local)
                        add(running, column, converted(f, chains.widening(*self[:2]), machine, x))
                    with f.provided((count % chains.CHAIN).equals(0)):
                        with f.spans(f.r.width, size) as (column, _):
                            add(total, column, sums(running, column))
                        f.clear(running.pointer, room.local)
                    taken.set(count.local)
                    cell.set((f.number(f.links, f.r.table_rows + i) * -1 - 1).local)
                with f.spans(f.r.width, size) as (column, some):
                    x = f.op("fadd", sums(total, column), sums(running, column))
                    x = converted(f, chains.narrowing(self.wide, self.target, True), machine, x)
                    f.store_array(x, (out + column * target).pointer, some.local)
        return [f]
