"""Turns a program into the tables that the native runtime follows."""

from __future__ import annotations

import functools
import hashlib
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from samebits.arrays import dtypes
from samebits.arrays.library import Shape
from samebits.arrays.memory import pack_addresses
from samebits.graph.kernel import Kernel
from samebits.graph.lowering import lower
from samebits.targets.llvm import ir
from samebits.targets.llvm.across import Across
from samebits.targets.llvm.along import Along, Segments
from samebits.targets.llvm.batching import batching
from samebits.targets.llvm.elementwise import element_stage
from samebits.targets.llvm.rowwise import Variant
from samebits.targets.llvm.stacks import stacked, with_stacks
from samebits.targets.llvm.stages import FRAME, NOWHERE, Columns, scalar_stage
from samebits.targets.machine import Code, Machine
from samebits.targets.program import Launch, Program
from samebits.targets.walks import Axes, walk_of, with_segments

CHUNK = 1 << 16
"""Elements that a thread takes at a time. Less work than this is not worth waking another."""

_NUMBERS = {"float32": 2, "float64": 3}  # Entries of the address table, as in runtime.ll.
_FIRST_INPUT = 7
_HEADER = 9  # Words.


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
    source = kernel_source(kernel, machine, variant)
    return Compiled(machine.compile(source), hashlib.sha256(source.encode()).hexdigest())


class Plan:
    """A program for arrays that all lie in row-major order, or leaf by leaf in one same order.

    Its `words` hold no address at all, so they serve every call with these shapes, from any place.
    `strides` has the exceptions: inputs whose rows are packed, but lie apart or repeat.
    """

    def __init__(
        self,
        program: Program,
        machine: Machine,
        *,
        in_place: bool,
        strides: Mapping[int, Shape] | None = None,
    ) -> None:
        program = with_stacks(with_segments(program, strides or {}))
        self._program, self._machine, self._strides = program, machine, strides or {}
        self._tables: list[np.ndarray[Any, Any]] = []
        self._size = 8 * _HEADER
        self.called: list[tuple[Compiled, str]] = []
        """The functions that the stages call, each by its kernel and name."""
        self.fresh = program.returned(in_place)
        """The registers for which a call passes new arrays, in order."""
        self.chunks = 1
        """The most threads that can be of use."""

        first_result = _FIRST_INPUT + program.arity
        self._now = {register: _FIRST_INPUT + register for register in range(program.arity)}
        self._next = {register: first_result + i for i, register in enumerate(self.fresh)}
        self._first_derived = first_result + len(self.fresh)
        self._derived: list[tuple[int, int]] = []
        self._frame = self._workspace = 0
        for dtype, positions in program.picks.items():
            for i, position in enumerate(positions):
                entry = self._derive(_NUMBERS[dtype], i * dtypes.itemsize(dtype))
                self._now[program.numbers[position, dtype]] = entry

        stages = [stage for launch in program.launches for stage in self._stages(launch)]
        derived = len(self._derived), self._table(self._derived)
        staged = len(stages), self._table(stages)
        counts = program.arity, len(self.fresh)
        header = [*counts, *derived, self._frame, *staged, self._workspace, self.chunks]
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
        if register not in self._now and register not in self._next:
            spec = self._program.specs[register]
            offset = self._reserve(spec.size * dtypes.itemsize(spec.dtype))
            self._now[register] = self._derive(FRAME, offset)
        return self._now.get(register, NOWHERE)

    def _stages(self, launch: Launch) -> list[tuple[int, int, int]]:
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

        stages = [self._stage((code, "scalars"), [[(records, 0, len(launch.ranks))]])]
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

    def _stage(
        self, function: tuple[Compiled, str], chunks: list[list[tuple[int, int, int]]]
    ) -> tuple[int, int, int]:
        self.chunks = max(self.chunks, len(chunks))
        pieces = self._table([piece for chunk in chunks for piece in chunk])
        starts = pieces + 24 * np.cumsum([0, *map(len, chunks)])
        if function not in self.called:
            self.called.append(function)
        return self.called.index(function), len(chunks), self._table(starts)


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
