"""Turns a program into the tables that the native runtime follows."""

from __future__ import annotations

import functools
import hashlib
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from samebits.arrays import dtypes
from samebits.arrays.library import Shape
from samebits.arrays.memory import pack_addresses
from samebits.graph.kernel import Kernel
from samebits.graph.lowering import lower
from samebits.targets.kinds import Gather, Product, Scatter
from samebits.targets.llvm import indexed, ir, items
from samebits.targets.llvm.across import Across
from samebits.targets.llvm.along import Along, Segments
from samebits.targets.llvm.batching import batching
from samebits.targets.llvm.blocking import blocking
from samebits.targets.llvm.elementwise import element_stage
from samebits.targets.llvm.products import Driver
from samebits.targets.llvm.rowwise import Variant
from samebits.targets.llvm.stacks import stacked, with_stacks
from samebits.targets.llvm.stages import FIRST_INPUT, FRAME, NOWHERE, Columns, scalar_stage
from samebits.targets.machine import Code, Machine
from samebits.targets.program import Each, Launch, Program
from samebits.targets.views import View
from samebits.targets.walks import Axes, walk_of, with_segments

CHUNK = 1 << 16
"""Elements that a thread takes at a time. Less work than this is not worth waking another."""

_NUMBERS = {"float32": 2, "float64": 3}  # Entries of the address table, as in runtime.ll.
_HEADER = 11  # Words.
_Stage: TypeAlias = tuple[int, int, int]
"""As in runtime.ll."""


def lowered(kernel: Kernel, machine: Machine) -> Kernel:
    """The kernel as it is compiled for a machine."""
    return lower(
        kernel, compiled=True, hardware_flush=machine.hardware_flush, native=machine.native
    )


def kernel_source(kernel: Kernel, machine: Machine, variant: Variant | None = None) -> str:
    """The module for a lowered kernel. One over rows needs a variant."""
    elements: list[ir.Routine] = []
    if variant:
        writer = Across if variant.across else Segments if variant.in_segments else Along
        elements = [writer(kernel, machine, variant).write()]
    elif kernel.element_outputs:
        elements = element_stage(kernel, machine)
    return ir.module(scalar_stage(kernel), *elements)


class Compiled(NamedTuple):
    """A kernel's functions, and a hash of their source."""

    code: Code
    digest: str


@functools.lru_cache(maxsize=256)
def _compile(kernel: Kernel, machine: Machine, variant: Variant | None) -> Compiled:
    return _compiled(kernel_source(kernel, machine, variant), machine)


class Part(Protocol):
    """A function that holds no kernel."""

    def routines(self, machine: Machine) -> list[ir.Routine]:
        """Its code, and then that of any functions that it calls by name."""


@functools.lru_cache(maxsize=512, typed=True)
def _compile_part(part: Part, machine: Machine) -> tuple[Compiled, str]:
    routines = part.routines(machine)
    return _compiled(ir.module(*routines), machine), routines[0].name


def _compiled(source: str, machine: Machine) -> Compiled:
    return Compiled(machine.compile(source), hashlib.sha256(source.encode()).hexdigest())


class Plan:
    """A program for arrays that all lie in row-major order, or leaf by leaf in one same order.

    Its `words` hold no address at all, so they serve every call with these shapes, from any place.
    `strides` has the exceptions: inputs whose rows are packed, but lie apart or repeat, and those
    that only views reach. Products are cut for so many `threads`, but any number can run them.
    """

    def __init__(
        self,
        program: Program,
        machine: Machine,
        *,
        in_place: bool,
        strides: Mapping[int, Shape] | None = None,
        threads: int = 1,
        outer: Plan | None = None,
    ) -> None:
        program = with_stacks(with_segments(program, strides or {}))
        self._program, self._machine, self._strides = program, machine, strides or {}
        self._tables: list[np.ndarray[Any, Any]] = []
        self._size, self.threads = 8 * _HEADER, threads
        self.called: dict[tuple[Compiled, str], int] = outer.called if outer else {}
        """The number of each function that the stages call, by its module and name."""
        self.fresh = program.returned(in_place)
        """The registers for which a call passes new arrays, in order."""
        self.chunks = 1
        """The most threads that can be of use."""

        first_result = FIRST_INPUT + program.arity
        self._now = {register: FIRST_INPUT + register for register in range(program.arity)}
        self._next = {register: first_result + i for i, register in enumerate(self.fresh)}
        self._first_derived = first_result + len(self.fresh)
        self._derived: list[tuple[int, int]] = []
        self._frame = self._workspace = 0
        for dtype, positions in program.picks.items():
            for i, position in enumerate(positions):
                entry = self._derive(_NUMBERS[dtype], i * dtypes.itemsize(dtype))
                self._now[program.numbers[position, dtype]] = entry

        for register in sorted(program.scratches):
            self._entry(register)
            self._reserve(-self._frame % 64)
        scratch = self._frame

        stages = [stage for launch in program.launches for stage in self._stages(launch)]
        derived = len(self._derived), self._table(self._derived)
        staged = len(stages), self._table(stages)
        frame = -(-(self._first_derived + len(self._derived)) // 8) * 64
        places = frame, frame + scratch, frame + -(-self._frame // 64) * 64
        self._workspace += -self._workspace % 64
        self.memory = places[-1] + self._workspace * min(threads, self.chunks)
        """The bytes that a call needs."""
        counts = program.arity, len(self.fresh)
        header = [*counts, *derived, *staged, self.chunks, self._workspace, *places]
        self.words = np.concatenate([np.array(header, np.uint64), *self._tables])
        self.address = int(self.words.ctypes.data)
        self.functions = pack_addresses([x.code.address(name) for x, name in self.called])
        del self._tables

    def pack(self, numbers: Sequence[Any]) -> Sequence[bytes]:
        """A call's numbers as the two arrays that the runtime takes."""
        if not numbers:
            return b"", b""
        return [
            struct.pack(f"{len(picks)}{code}", *[numbers[i] for i in picks])
            for code, picks in zip("fd", self._program.picks.values(), strict=True)
        ]

    def _table(self, rows: Any) -> int:
        """Add a table, and return its offset."""
        self._tables.append(np.array(rows, np.uint64).reshape(-1))
        offset, self._size = self._size, self._size + self._tables[-1].nbytes
        return offset

    def _derive(self, base: int, offset: int) -> int:
        self._derived.append((base, offset))
        return self._first_derived + len(self._derived) - 1

    def _reserve(self, size: int) -> int:
        """The offset of `size` more bytes of the frame."""
        offset, self._frame = self._frame, self._frame + -(-size // 8) * 8
        return offset

    def _entry(self, register: int) -> int:
        """The entry of the address table that has the register's present value."""
        if register not in self._now and (alias := self._program.aliases.get(register)):
            self._now[register] = self._start(alias.view)
        if register not in self._now and register not in self._next:
            spec = self._program.specs[register]
            offset = self._reserve(spec.size * dtypes.itemsize(spec.dtype))
            self._now[register] = self._derive(FRAME, offset)
        return self._now.get(register, NOWHERE)

    def _place(self, register: int) -> int:
        """The entry of a register that is read and written in one place."""
        if register in self._next:
            self._now[register] = self._next[register]
        return self._entry(register)

    def _start(self, view: View) -> int:
        """The entry of a view's first element."""
        offset = view.offset(self._bytes(view.register))
        return self._derive(self._place(view.register), offset % 2**64)

    def _bytes(self, register: int) -> Shape:
        """A register's strides."""
        itemsize = dtypes.itemsize(self._program.specs[register].dtype)
        return tuple(x * itemsize for x in self._program.strides(register, self._strides))

    def _stages(self, launch: Launch | Product | Gather | Scatter | Each) -> list[_Stage]:
        match launch:
            case Launch():
                return self._kernel(launch)
            case Product():
                return self._product(launch)
            case Each():
                return self._each(launch)
        return self._indexed(launch)

    def _product(self, product: Product) -> list[_Stage]:
        program, views = self._program, product.views
        if not math.prod(axis.length for axis in product.out.axes.values()):
            return []
        stored = [view and program.specs[view.register].dtype for view in views]
        layout = product.layout(lambda register: program.strides(register, self._strides))
        how = blocking(product, layout, stored, self._machine, self.threads)
        sizes = [dtypes.itemsize(stored[i] or "int8") for i in how.order]
        found = [
            (self._start(view), self._number(mover))
            if (view := views[i]) and mover
            else (NOWHERE, 0)
            for i, mover in zip(how.order, how.movers, strict=True)
        ]
        tables = [self._table(found), self._table(list(map(self._number, how.tiles)))]
        for group in how.layout[1:]:
            rows = [
                (n, *(x * size for x, size in zip(steps, sizes, strict=True))) for n, steps in group
            ]
            tables.append(self._strided_axes(rows))
        record = self._table([*tables, *how.record[len(tables) :]])
        self._workspace = max(self._workspace, how.workspace)
        return [self._part_stage(Driver(product.dtype), record, how.units, how.units_a_chunk)]

    def _indexed(self, launch: Gather | Scatter) -> list[_Stage]:
        table, indices, rows = (
            self._program.specs[r] for r in (launch.table, launch.indices, launch.rows)
        )
        count, width = math.prod(table.shape[:-1]), table.shape[-1]
        links = self._derive(
            FRAME, self._reserve(4 * (count + indices.size) * isinstance(launch, Scatter))
        )
        entries = map(self._place, (launch.table, launch.indices, launch.rows))
        record, some = (
            self._table([*entries, links, count, indices.size, width]),
            CHUNK // (width + 1) + 1,
        )
        if isinstance(launch, Gather):
            gathering = indexed.Gathering(dtypes.itemsize(table.dtype))
            return [self._part_stage(gathering, record, indices.size, some)]
        self._workspace = max(self._workspace, 16 * (width + 16))
        summing = indexed.Summing(rows.dtype, launch.dtype, table.dtype)
        return [
            self._part_stage(indexed.Linking(), record, 1, 1),
            self._part_stage(summing, record, count, some),
        ]

    def _each(self, each: Each) -> list[_Stage]:
        """Threads take whole items if there are enough. If not, they share the stages of each."""
        views, count = list(each.views.values()), math.prod(each.items.values())
        assert len(views) <= items.MOST_VIEWS
        inner = Program([self._program.specs[view.register] for view in views])
        own = [view.without(each.items)._replace(register=i) for i, view in enumerate(views)]
        each.body(inner, dict(zip(each.views, own, strict=True)), None)
        strides = {i: self._bytes(view.register) for i, view in enumerate(views)}
        threads = 1 if 4 * count >= 3 * -(-count // self.threads) * self.threads else self.threads
        plan = Plan(
            inner, self._machine, in_place=True, strides=strides, threads=threads, outer=self
        )
        axes = [
            (length, *(view.stride(name, strides[i]) for i, view in enumerate(views)))
            for name, length in reversed(list(each.items.items()))
        ]
        entries = self._table([self._place(view.register) for view in views])
        tables = self._table(plan.words), entries, self._strided_axes(axes)
        record = self._table([*tables, len(views), min(threads, plan.chunks)])
        self._workspace, self.chunks = (
            max(self._workspace, plan.memory),
            max(self.chunks, min(threads, plan.chunks)),
        )
        return [self._part_stage(items.Items(), record, count, 1 if threads == 1 else count)]

    def _kernel(self, launch: Launch) -> list[_Stage]:
        kernel = lowered(launch.kernel, self._machine)
        geometries, rows = [0] * len(launch.ranks), None
        if launch.rows:
            walk = stacked(walk_of(self._program, launch, kernel, self._strides), kernel, launch)
            rows = batching(kernel, walk, launch, CHUNK)
            tables = [self._axes(axes) for x in walk.tensors for axes in (x.outer, x.positions)]
            geometries = [self._table([*rows.geometry, *tables])]
            self._workspace = max(self._workspace, rows.workspace)
        code = _compile(kernel, self._machine, rows.variant if rows else None)

        columns: list[Sequence[int]] = [
            [self._reserve(8 * len(kernel.carried)) for _ in launch.ranks],
            launch.ranks,
            geometries,
            *([self._entry(r) for r in launch.slots[node.attr]] for node in kernel.inputs),
        ]
        for output in kernel.outputs:
            registers = launch.slots[output.slot]
            columns.append([self._entry(register) for register in registers])
            self._now.update((r, self._next[r]) for r in registers if r in self._next)
            columns.append([self._entry(register) for register in registers])
        records, stride = self._table(list(zip(*columns, strict=True))), 8 * Columns(kernel).width

        stages = []
        if kernel.scalar_nodes:
            stages.append(self._stage((code, "scalars"), [[(records, 0, len(launch.ranks))]]))
        if rows:
            chunks = _chunks([(records, rows.units)], rows.units_a_chunk)
            stages.append(self._stage((code, "elements"), chunks))
        elif kernel.element_outputs:
            sizes = [self._program.specs[leaf[0]].size for leaf in launch.tensors]
            leaves = [(records + i * stride, size) for i, size in enumerate(sizes)]
            stages.append(self._stage((code, "elements"), _chunks(leaves, CHUNK)))
        return stages

    def _axes(self, axes: Axes) -> int:
        return self._table([len(axes), *(x % 2**64 for axis in axes for x in axis)])

    def _strided_axes(self, axes: Sequence[Shape]) -> int:
        """Axes as `products.offsets_routine` takes them."""
        return self._table([len(axes), len(axes[0]), *(x % 2**64 for axis in axes for x in axis)])

    def _number(self, part: Part) -> int:
        return self.called.setdefault(_compile_part(part, self._machine), len(self.called))

    def _part_stage(self, part: Part, record: int, units: int, units_a_chunk: int) -> _Stage:
        return self._stage(
            _compile_part(part, self._machine), _chunks([(record, units)], units_a_chunk)
        )

    def _stage(
        self, function: tuple[Compiled, str], chunks: list[list[tuple[int, int, int]]]
    ) -> _Stage:
        self.chunks = max(self.chunks, len(chunks))
        pieces = self._table([piece for chunk in chunks for piece in chunk])
        starts = pieces + 24 * np.cumsum([0, *map(len, chunks)])
        return self.called.setdefault(function, len(self.called)), len(chunks), self._table(starts)


def _chunks(leaves: list[tuple[int, int]], length: int) -> list[list[tuple[int, int, int]]]:
    """Cut (record, size) pairs into chunks of pieces. A piece begins at a multiple of `length`."""
    chunks: list[list[tuple[int, int, int]]] = []
    filled = length
    for record, size in leaves:
        for begin in range(0, size, length):
            if filled >= length:
                chunks.append([])
                filled = 0
            end = min(begin + length, size)
            chunks[-1].append((record, begin, end))
            filled += end - begin
    return chunks
