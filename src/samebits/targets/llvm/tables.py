"""A plan under construction: its tables, its functions, and where each register lies."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from samebits.arrays import dtypes
from samebits.arrays.library import Shape
from samebits.targets.llvm import ir
from samebits.targets.llvm.stages import FIRST_INPUT, FRAME, NOWHERE, PLAN
from samebits.targets.machine import Code, Machine
from samebits.targets.program import Program
from samebits.targets.views import View

CHUNK = 1 << 16
"""Elements that a thread takes at a time. Less work than this is not worth waking another."""

_NUMBERS = {"float32": 2, "float64": 3}  # Entries of the address table, as in runtime.ll.
_HEADER = 11  # Words.
_LINE = 64


class Compiled(NamedTuple):
    """A module's functions, and a hash of its source."""

    code: Code
    digest: str

    @staticmethod
    def of(source: str, machine: Machine) -> Compiled:
        """Compile a module."""
        return Compiled(machine.compile(source), hashlib.sha256(source.encode()).hexdigest())


Called: TypeAlias = tuple[Compiled, str]
"""A function, by its module and its name."""


class Part(Hashable, Protocol):
    """A function that holds no kernel."""

    def routines(self, machine: Machine) -> list[ir.Routine]:
        """Its code, and then that of any functions that it calls by name."""


@functools.lru_cache(maxsize=512, typed=True)
def _compile(part: Part, machine: Machine) -> Called:
    routines = part.routines(machine)
    return Compiled.of(ir.module(*routines), machine), routines[0].name


class Tables:
    """What `runtime.ll` reads. An entry is a place in a call's table of addresses."""

    def __init__(
        self,
        program: Program,
        machine: Machine,
        strides: Mapping[int, Shape],
        fresh: Sequence[int],
        threads: int,
        called: dict[Called, int],
    ) -> None:
        self.program, self.machine, self.strides = program, machine, strides
        self.threads, self.called = threads, called
        self.chunks = 1
        """The most threads that can be of use."""
        self.needed: int | None = None
        """The register of a flag. While that is false, the stages added next are skipped."""
        self._tables: list[np.ndarray[Any, Any]] = []
        self._stages: list[tuple[int, int, int, int]] = []
        self._derived: list[tuple[int, int]] = []
        self._size, self._frame, self._workspace = 8 * _HEADER, 0, 0
        first_result = FIRST_INPUT + program.arity
        self._now = {register: FIRST_INPUT + register for register in range(program.arity)}
        self._next = {register: first_result + i for i, register in enumerate(fresh)}
        self._first_derived = first_result + len(fresh)
        for dtype, positions in program.picks.items():
            for i, position in enumerate(positions):
                entry = self.derive(_NUMBERS[dtype], i * dtypes.itemsize(dtype))
                self._now[program.numbers[position, dtype]] = entry
        for (number, dtype), register in program.constants.items():
            word = np.full(8 // dtypes.itemsize(dtype), number, dtype).view(np.uint64)
            self._now[register] = self.derive(PLAN, self.add(word))
        for register in sorted(program.scratches):
            self.entry(register)
            self.reserve(-self._frame % _LINE)
        self._scratch = self._frame

    def finish(self) -> tuple[np.ndarray[Any, Any], int]:
        """The plan's words, and the bytes of memory that a call needs."""
        derived = len(self._derived), self.add(self._derived)
        staged = len(self._stages), self.add(self._stages)
        frame = _whole_lines(8 * (self._first_derived + len(self._derived)))
        places = frame, frame + self._scratch, frame + _whole_lines(self._frame)
        counts = self.program.arity, len(self._next)
        header = [*counts, *derived, *staged, self.chunks, self._workspace, *places]
        memory = places[-1] + self._workspace * min(self.threads, self.chunks)
        return np.concatenate([np.array(header, np.uint64), *self._tables]), memory

    def add(self, rows: Any) -> int:
        """Add a table, and return its offset."""
        self._tables.append(np.array(rows, np.uint64).reshape(-1))
        offset, self._size = self._size, self._size + self._tables[-1].nbytes
        return offset

    def add_axes(self, axes: Sequence[Shape]) -> int:
        """Add axes, the last first, each as its length and its strides in bytes."""
        return self.add([len(axes), len(axes[0]), *(x % 2**64 for axis in axes for x in axis)])

    def derive(self, base: int, offset: int) -> int:
        """The entry that lies some bytes from another."""
        self._derived.append((base, offset % 2**64))
        return self._first_derived + len(self._derived) - 1

    def reserve(self, size: int) -> int:
        """The offset of `size` more bytes of the frame."""
        offset, self._frame = self._frame, self._frame + -(-size // 8) * 8
        return offset

    def need_workspace(self, size: int) -> None:
        """Make each thread's workspace at least so many bytes."""
        self._workspace = max(self._workspace, _whole_lines(size))

    def entry(self, register: int) -> int:
        """The entry that has the register's present value."""
        if register not in self._now and (alias := self.program.aliases.get(register)):
            self._now[register] = self.start(alias.view)
        if register not in self._now and register not in self._next:
            spec = self.program.specs[register]
            offset = self.reserve(spec.size * dtypes.itemsize(spec.dtype))
            self._now[register] = self.derive(FRAME, offset)
        return self._now.get(register, NOWHERE)

    def place(self, register: int) -> int:
        """The entry to which a register is written, and from which it is read after that."""
        if register in self._next:
            self._now[register] = self._next[register]
        return self.entry(register)

    def start(self, view: View) -> int:
        """The entry of a view's first element."""
        return self.derive(self.place(view.register), view.offset(self.steps(view.register)))

    def steps(self, register: int) -> Shape:
        """A register's strides, in bytes."""
        itemsize = dtypes.itemsize(self.program.specs[register].dtype)
        return tuple(x * itemsize for x in self.program.strides(register, self.strides))

    def number(self, part: Part) -> int:
        """The number by which the plan calls a part's function."""
        return self.called.setdefault(_compile(part, self.machine), len(self.called))

    def stage(self, function: Called, leaves: Sequence[tuple[int, int]], chunk: int) -> None:
        """Add a stage, for (record, units) pairs. A thread takes about `chunk` units at a time."""
        chunks = _chunks(leaves, chunk)
        self.chunks = max(self.chunks, len(chunks))
        pieces = self.add([piece for each in chunks for piece in each])
        starts = self.add(pieces + 24 * np.cumsum([0, *map(len, chunks)]))
        flag = NOWHERE if self.needed is None else self.entry(self.needed)
        number = self.called.setdefault(function, len(self.called))
        self._stages.append((number, len(chunks), starts, flag))

    def stage_of(self, part: Part, record: Sequence[int], units: int, chunk: int) -> None:
        """Add the stage of a part."""
        self.stage(_compile(part, self.machine), [(self.add(record), units)], chunk)


def _whole_lines(size: int) -> int:
    return size + -size % _LINE


def _chunks(leaves: Sequence[tuple[int, int]], length: int) -> list[list[tuple[int, int, int]]]:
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
