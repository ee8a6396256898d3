"""Turns a program into launches of generated kernels, and the words that each of them is given.

A call has one block of working memory. It begins with the table, which the host fills: the numbers,
the constants, the temporaries that must start as zeros, and the columns of each launch on many
leaves. The frame follows, with all that kernels write before they read it. It ends with the room
that a product or a scatter needs only while it runs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from samebits.arrays import dtypes
from samebits.arrays.library import Shape
from samebits.graph import chains
from samebits.graph.kernel import Kernel
from samebits.targets.kinds import A, B, Gather, Product, Scatter, size_of
from samebits.targets.program import Launch, Program
from samebits.targets.triton import tables
from samebits.targets.triton.batching import batching
from samebits.targets.triton.elementwise import MAX_CHUNK, TILE, element_stage
from samebits.targets.triton.lowering import lowered
from samebits.targets.triton.panels import arranged
from samebits.targets.triton.products import product_stage
from samebits.targets.triton.rowwise import row_stage
from samebits.targets.triton.source import VECTOR_BYTES, Source
from samebits.targets.triton.stages import needs_scalar_stage, scalar_stage
from samebits.targets.triton.tiling import Contraction, Operand, tiling
from samebits.targets.views import View
from samebits.targets.walks import walk_of, with_segments

_PROGRAMS = 4096
"""Enough programs to fill any GPU several times over. Chunks grow only if there would be more."""

_ZERO, _TABLE, _FRAME, _ROOM, _FIRST_ARRAY = range(5)
_Word: TypeAlias = tuple[int, int]
"""The number of one of a call's base addresses, and an offset that is added to it."""
_Words: TypeAlias = dict[str, Sequence[_Word]]
"""Words by name, one for each leaf."""


class Job(NamedTuple):
    """One launch on the device."""

    source: Source
    programs: int
    parameters: slice
    """Where its parameters lie among those of the call."""


def alignment_matters(program: Program) -> set[int]:
    """The registers for whose alignment code is specialised. Other kernels test it as they run."""
    found = {alias.view.register for alias in program.aliases.values()}
    for launch in program.launches:
        if isinstance(launch, Product):
            found.update(view.register for view in launch.views if view)
        elif isinstance(launch, Gather | Scatter):
            found.update((launch.table, launch.rows))
        elif isinstance(launch, Launch) and launch.kernel.over_rows:
            found.update(launch.tensors[0])
    return found


class Plan:
    """A program for arrays that lie as `Binding` leaves them. It holds no address of any array.

    `strides` has the inputs whose rows lie apart. `askew` has the registers, among those of
    `alignment_matters`, that do not begin at a multiple of 16 bytes.
    """

    def __init__(
        self,
        program: Program,
        *,
        in_place: bool,
        strides: Mapping[int, Shape],
        askew: Collection[int],
    ) -> None:
        program = with_segments(program, strides)
        self._program, self._strides, self._askew = program, strides, askew
        self._table: list[_Word] = [(_ZERO, 0)] * len(program.numbers)
        self._parameters: list[_Word] = []
        self._frame = self._room = 0
        self._now = {r: (_FIRST_ARRAY + r, 0) for r in range(program.arity)}
        self._now |= {r: (_TABLE, 8 * i) for i, r in enumerate(program.numbers.values())}
        for (number, dtype), register in program.constants.items():
            word = np.full(8 // dtypes.itemsize(dtype), number, dtype).view(np.int64)
            self._now[register] = _TABLE, 8 * len(self._table)
            self._table.append((_ZERO, word.item()))
        first_result = _FIRST_ARRAY + program.arity
        self._next = {r: (first_result + i, 0) for i, r in enumerate(program.returned(in_place))}
        self.jobs: list[Job] = []
        for launch in program.launches:
            if isinstance(launch, Launch):
                self._launch(launch)
            elif isinstance(launch, Product):
                self._product(launch)
            else:
                assert isinstance(launch, Gather | Scatter)
                self._move_rows(launch)

        self._entries, self._offsets = (
            np.array(self._table + self._parameters, np.int64).reshape(-1, 2).T.copy()
        )
        self.table_size = len(self._table)
        """How many words the host fills. The numbers come first, each in a word of its own."""
        self.frame_size = (self._frame + self._room) // 8

    def words(
        self, table: int, frame: int, arrays: bytes
    ) -> tuple[np.ndarray[Any, Any], list[int]]:
        """The table and the parameters, given the addresses of the arguments and the results."""
        bases = np.concatenate(
            [(0, table, frame, frame + self._frame), np.frombuffer(arrays, np.int64)]
        )
        words = bases[self._entries] + self._offsets
        return words[: self.table_size], words[self.table_size :].tolist()

    def _reserve(self, size: int, *, zeroed: bool = False) -> _Word:
        """Working memory at a multiple of 16 bytes."""
        size = -(-size // 16) * 16
        if not zeroed:
            self._frame += size
            return _FRAME, self._frame - size
        self._table += [(_ZERO, 0)] * (len(self._table) % 2 + size // 8)
        return _TABLE, 8 * len(self._table) - size

    def _borrow(self, size: int) -> _Word:
        """Working memory that the next launch of the program may take again."""
        self._room = max(self._room, -(-size // 16) * 16)
        return _ROOM, 0

    def _place(self, register: int, *, zeroed: bool) -> _Word:
        """Where a register's present value is. One that has none yet gets working memory."""
        if alias := self._program.aliases.get(register):
            _, base, offset, _ = self._operand(alias.view)
            return base, offset
        if register not in self._now:
            spec = self._program.specs[register]
            size = spec.size * dtypes.itemsize(dtypes.real(spec.dtype))
            zeroed = zeroed and register not in self._program.scratches
            self._now[register] = self._reserve(size, zeroed=zeroed)
        return self._now[register]

    def _whole(self, register: int) -> _Word:
        """The place of a register. Unless it is an argument, launches may write it in parts."""
        if register in self._next:
            self._now.setdefault(register, self._next[register])
        return self._place(register, zeroed=True)

    def _operand(self, view: View) -> Operand:
        register, program = view.register, self._program
        base, start = self._whole(register)
        dtype, offset = program.specs[register].dtype, view.offset(self._strides_of(register))
        aligned = register not in self._askew
        return Operand(dtype, base, start + offset * dtypes.itemsize(dtype), aligned)

    def _strides_of(self, register: int) -> Shape:
        return self._program.strides(register, self._strides)

    def _is_aligned(self, register: int) -> bool:
        if alias := self._program.aliases.get(register):
            operand = self._operand(alias.view)
            return operand.aligned and not operand.offset % VECTOR_BYTES
        return register not in self._askew

    def _launch(self, launch: Launch) -> None:
        kernel, many = lowered(launch.kernel), len(launch.ranks) > 1
        words: _Words = {
            f"in.{node.attr}": [self._place(r, zeroed=True) for r in launch.slots[node.attr]]
            for node in kernel.inputs
        }
        moves = False
        for output in kernel.outputs:
            registers = launch.slots[output.slot]
            old = words[f"old.{output.slot}"] = [self._now.get(r, (_ZERO, 0)) for r in registers]
            if output.accumulates and any(r in self._next for r in registers):
                raise AssertionError(f"slot {output.slot} accumulates, so it cannot be a new array")
            self._now.update((r, self._next[r]) for r in registers if r in self._next)
            new = [self._place(r, zeroed=output.accumulates) for r in registers]
            words[f"new.{output.slot}"] = new
            moves |= new != old and not (output.is_scalar or output.accumulates)
        words |= _numbers(rank=launch.ranks, leaves=[len(launch.ranks)])

        if needs_scalar_stage(kernel):
            words["scratch"] = [self._reserve(8 * len(kernel.carried)) for _ in launch.ranks]
            self._job(scalar_stage(kernel, many), 1, words)
        if kernel.over_rows:
            self._rows(launch, kernel, words)
        elif kernel.element_outputs:
            sizes = [self._program.specs[leaf[0]].size for leaf in launch.tensors]
            chunk = min(MAX_CHUNK, TILE * max(1, sum(sizes) // (TILE * _PROGRAMS)))
            *firsts, programs = itertools.accumulate((-(-n // chunk) for n in sizes), initial=0)
            words |= _numbers(size=sizes, first=firsts, chunk=[chunk])
            self._job(element_stage(kernel, many, moves), programs, words)

    def _rows(self, launch: Launch, kernel: Kernel, words: _Words) -> None:
        walk = walk_of(self._program, launch, kernel, self._strides)
        tensors = zip(kernel.tensor_slots, walk.tensors, strict=True)
        aligned = all(self._is_aligned(launch.slots[slot][0]) for slot, x in tensors if x.lane)
        variant, programs, geometry = batching(kernel, walk, launch.in_segments, aligned)
        self._job(row_stage(kernel, variant), programs, words | _single(geometry))

    def _product(self, product: Product) -> None:
        _, *groups = product.layout(self._strides_of)
        spans = (*(range(size_of(group)) for group in groups[:-1]), product.terms)
        if not all(spans[:-1]):
            return
        operands = {
            i: self._operand(view)
            for i, view in enumerate(product.views)
            if view and (product.terms or i not in (A, B))
        }
        skips = A if product.skips else None
        whole = Contraction(operands, tuple(groups), spans, product.dtype, product.finishes, skips)
        for part in arranged(whole, self._borrow):
            variant, programs, geometry = tiling(part)
            words: _Words = {f"view.{i}": [(x.base, x.offset)] for i, x in part.operands.items()}
            self._job(product_stage(variant), programs, words | _single(geometry))

    def _move_rows(self, launch: Gather | Scatter) -> None:
        specs, names = self._program.specs, ("table", "indices", "rows")
        (stored, (*leading, width)), terms = specs[launch.table], specs[launch.rows].dtype
        height, count = math.prod(leading), specs[launch.indices].size
        words = _single({"height": height, "count": count, "width": width, "chain": chains.CHAIN})
        for name, register in zip(names, (launch.table, launch.indices, launch.rows), strict=True):
            words[name] = [self._whole(register)]
        aligned = self._is_aligned(launch.table) and self._is_aligned(launch.rows)
        patch = tables.Patch.of(width, min(stored, terms, key=dtypes.itemsize), aligned)
        if isinstance(launch, Gather):
            self._job(tables.gather_stage(patch, stored), patch.programs(count, width), words)
            return
        base, start = self._borrow(2 * 8 * count)
        words |= {"keys": [(base, start)], "merged": [(base, start + 8 * count)]}
        for run in tables.runs(count):
            self._job(
                tables.merge_stage(run == 1), -(-count // tables.KEYS), words | _numbers(run=[run])
            )
            words["keys"], words["merged"] = words["merged"], words["keys"]
        source = tables.scatter_stage(patch, terms, launch.dtype, stored)
        self._job(source, patch.programs(height, width), words)

    def _job(self, source: Source, programs: int, words: _Words) -> None:
        if not programs:
            return
        words = {"table": [(_TABLE, 8 * len(self._table))], **words}
        self._table += [word for name in source.columns for word in words[name]]
        first = len(self._parameters)
        self._parameters += [words[name][0] for name in source.parameters]
        self.jobs.append(Job(source, programs, slice(first, len(self._parameters))))


def _single(numbers: Mapping[str, int]) -> _Words:
    return {name: [(_ZERO, number)] for name, number in numbers.items()}


def _numbers(**columns: Sequence[int]) -> _Words:
    return {name: [(_ZERO, number) for number in column] for name, column in columns.items()}
