"""Turns a program into launches of generated kernels, and the words that each of them is given.

A call has one block of working memory. It begins with the table, which the host fills: the numbers,
the temporaries that must start as zeros, and the columns of each launch on many leaves. The frame
follows, with all that kernels write before they read it.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from samebits.arrays import dtypes
from samebits.arrays.library import Shape
from samebits.graph.kernel import Kernel
from samebits.targets.program import Launch, Program
from samebits.targets.triton.batching import batching
from samebits.targets.triton.elementwise import MAX_CHUNK, TILE, element_stage
from samebits.targets.triton.lowering import lowered
from samebits.targets.triton.rowwise import row_stage
from samebits.targets.triton.source import Source
from samebits.targets.triton.stages import needs_scalar_stage, scalar_stage
from samebits.targets.walks import walk_of, with_segments

_PROGRAMS = 4096
"""Enough to fill any GPU several times over. Only with more do chunks grow."""

_ZERO, _TABLE, _FRAME, _FIRST_ARRAY = range(4)
_Word: TypeAlias = tuple[int, int]
"""Which of a call's base addresses, and what is added to it."""
_Words: TypeAlias = dict[str, Sequence[_Word]]
"""Words by name, one for each leaf."""


class Job(NamedTuple):
    """One launch on the device."""

    source: Source
    programs: int
    parameters: slice
    """Where its parameters lie among those of the call."""


class Plan:
    """A program for arrays that lie as `Binding` leaves them. It holds no address of any array.

    `strides` has the inputs whose rows lie apart. `aligned` says whether all tensors of kernels
    over rows begin at a multiple of 16 bytes; other kernels look for themselves.
    """

    def __init__(
        self, program: Program, *, in_place: bool, strides: Mapping[int, Shape], aligned: bool
    ) -> None:
        program = with_segments(program, strides)
        self._program, self._strides, self._aligned = program, strides, aligned
        self._table: list[_Word] = [(_ZERO, 0)] * len(program.numbers)
        self._parameters: list[_Word] = []
        self._frame = 0
        self._now = {r: (_FIRST_ARRAY + r, 0) for r in range(program.arity)}
        self._now |= {r: (_TABLE, 8 * i) for i, r in enumerate(program.numbers.values())}
        first_result = _FIRST_ARRAY + program.arity
        self._next = {r: (first_result + i, 0) for i, r in enumerate(program.returned(in_place))}
        self.jobs: list[Job] = []
        for launch in program.launches:
            self._launch(launch)

        self._entries, self._offsets = (
            np.array(self._table + self._parameters, np.int64).reshape(-1, 2).T.copy()
        )
        self.table_size = len(self._table)
        """How many words the host fills. The numbers come first, each in a word of its own."""
        self.frame_size = self._frame // 8

    def words(
        self, table: int, frame: int, arrays: bytes
    ) -> tuple[np.ndarray[Any, Any], list[int]]:
        """The table and the parameters, given the addresses of the arguments and the results."""
        bases = np.concatenate([(0, table, frame), np.frombuffer(arrays, np.int64)])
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

    def _place(self, register: int, *, zeroed: bool) -> _Word:
        """Where a register's present value is. One that has none yet gets working memory."""
        if register not in self._now:
            spec = self._program.specs[register]
            size = spec.size * dtypes.itemsize(dtypes.real(spec.dtype))
            self._now[register] = self._reserve(size, zeroed=zeroed)
        return self._now[register]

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
        variant, programs, geometry = batching(kernel, walk, launch.in_segments, self._aligned)
        words |= _numbers(**{name: [number] for name, number in geometry.items()})
        self._job(row_stage(kernel, variant), programs, words)

    def _job(self, source: Source, programs: int, words: _Words) -> None:
        if not programs:
            return
        words = words | {"table": [(_TABLE, 8 * len(self._table))]}
        self._table += [word for name in source.columns for word in words[name]]
        first = len(self._parameters)
        self._parameters += [words[name][0] for name in source.parameters]
        self.jobs.append(Job(source, programs, slice(first, len(self._parameters))))


def _numbers(**columns: Sequence[int]) -> _Words:
    return {name: [(_ZERO, number) for number in column] for name, column in columns.items()}
