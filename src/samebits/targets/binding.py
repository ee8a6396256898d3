"""What the targets that work on raw memory share: the checks, copies and new arrays of a call."""

from __future__ import annotations

import abc
import itertools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from samebits.arrays import dtypes, memory
from samebits.arrays.library import Array, HostLibrary, Region, Shape
from samebits.targets.program import Program, Spec
from samebits.targets.target import Arguments, Task, assign_all


class Binding(abc.ABC):
    """A program bound to one layout of its arguments.

    What it hands to `run` lies in row-major order, or leaf by leaf in one same order, except for
    the inputs in `strides`.
    """

    def __init__(
        self,
        library: HostLibrary,
        program: Program,
        arrays: list[Array],
        task: Task,
        in_place: bool,
    ) -> None:
        self._library, self._task, self._specs = library, task, program.specs
        regions = [library.region(array) for array in arrays]
        self._written = program.written if in_place else []
        self._watched = [i for i in self._written if task.is_watched(i)]
        self._guard = memory.WriteGuard(regions, self._written, task.label) if in_place else None
        self._needed = [-math.inf if 0 in r.shape else memory.extent(r)[1] for r in regions]
        self._checked = b"\xff" * 8 * len(arrays)  # No array is at this address.
        self.strides, permuted = _with_rows_apart(program, regions), _permuted(program, regions)
        self._strided = [
            i
            for i, region in enumerate(regions)
            if i not in permuted and i not in self.strides and not memory.is_row_major(region)
        ]
        # Layouts do not show torch's lazy conjugates, nor the negated parts taken from them.
        tensors = {r for launch in program.launches for leaf in launch.tensors for r in leaf}
        self._maybe_lazy = [
            i
            for i, spec in enumerate(program.specs[: program.arity])
            if spec.dtype in dtypes.COMPONENTS or (spec.size == 1 and i in tensors)
        ]
        fresh = program.returned(in_place)
        self._pack_results = struct.Struct(f"{len(fresh)}Q").pack
        self._allocators = [
            self._result_allocator(r, program.results[r] if r in permuted else None) for r in fresh
        ]

    @abc.abstractmethod
    def allocator(self, spec: Spec) -> Callable[[], Array]:
        """A function that makes uninitialised row-major arrays beside the arguments."""

    @abc.abstractmethod
    def run(self, arguments: bytes, results: bytes, numbers: Sequence[Any]) -> None:
        """Run the program, given the addresses of its arguments and of its new arrays."""

    def _result_allocator(self, register: int, like: int | None) -> Callable[[list[Array]], Array]:
        library, spec = self._library, self._specs[register]
        if like is not None:
            return lambda arrays: library.empty_like(arrays[like], spec.dtype)
        allocate = self.allocator(spec)
        return lambda arrays: allocate()

    def __call__(self, arguments: Arguments, numbers: Sequence[Any]) -> Sequence[Array]:
        library, arrays, addresses = self._library, arguments.arrays, arguments.addresses
        if addresses != self._checked:
            self._check(arrays, addresses)
        fresh = [allocate(arrays) for allocate in self._allocators]
        results = self._pack_results(*map(library.address, fresh))
        copies = self._copies(arrays) if self._strided or self._maybe_lazy else None
        if copies:
            table = np.frombuffer(addresses, np.uint64).copy()
            table[list(copies)] = [library.address(copy) for copy in copies.values()]
            addresses = table.tobytes()
        if self._watched:
            library.mark_written(list(map(arrays.__getitem__, self._watched)))
        copied = [(arrays[i], copies[i]) for i in self._written if i in copies] if copies else ()
        try:
            self.run(addresses, results, numbers)
            if copied:
                assign_all(library, copied)
        except KeyboardInterrupt:  # Before the run or after it, the copies fit the other arrays.
            assign_all(library, copied)
            raise
        return fresh

    def _check(self, arrays: list[Array], addresses: bytes) -> None:
        """Repeat the checks that depend on where the arrays are, for those that have moved."""
        if self._library.can_lose_memory:
            moved = _differing(addresses, self._checked)
            room = self._library.room(list(map(arrays.__getitem__, moved)))
            is_short = map(operator.lt, room, map(self._needed.__getitem__, moved))
            for i in itertools.compress(moved, is_short):
                raise TypeError(f"{self._task.label(i)} {self._library.flaw(arrays[i])}.")
        if self._guard is not None:
            self._guard.check(np.frombuffer(addresses, np.int64))
        self._checked = addresses

    def _copies(self, arrays: list[Array]) -> dict[int, Array]:
        """Row-major copies of the arrays that the kernels cannot take as they are."""
        library, copies = self._library, {}
        for i in self._strided + [i for i in self._maybe_lazy if library.is_lazy(arrays[i])]:
            copies[i] = self.allocator(self._specs[i])()
            library.assign(copies[i], arrays[i])
        return copies


def _differing(a: bytes, b: bytes) -> Sequence[int]:
    """The positions at which two lists of addresses may differ."""
    if len(a) <= 32:
        return range(len(a) // 8)
    return np.flatnonzero(np.frombuffer(a, np.int64) != np.frombuffer(b, np.int64)).tolist()


def _with_rows_apart(program: Program, regions: list[Region]) -> dict[int, Shape]:
    """The strides of inputs that need no copy although only their rows are packed.

    Such are the logits of all tokens but the last, and a mask that many rows share.
    """
    found = {
        i: region.strides
        for i, region in enumerate(regions)
        if region.strides[-1:] == (region.itemsize,) and not memory.is_row_major(region)
    }
    for launch in program.launches if found else ():
        for register in found.keys() & {r for column in launch.slots.values() for r in column}:
            is_along = launch.kernel.over_rows and launch.axis == len(regions[register].shape) - 1
            if not is_along or register not in launch.tensors[0]:
                del found[register]
    return found


def _permuted(program: Program, regions: list[Region]) -> set[int]:
    """The registers that are not row-major but need no copy, such as channels-last weights.

    All tensors of their leaf lie in one same order, and no kernel cares which order that is.
    """

    def order(register: int) -> tuple[int, ...] | None:
        like, spec = program.results.get(register, register), program.specs[register]
        if like >= program.arity:
            return None
        region = regions[like]
        if spec.shape != region.shape or spec.dtype in dtypes.COMPONENTS:
            return None
        if memory.is_row_major(region) or not memory.is_dense(region):
            return None
        axes = zip(region.shape, region.strides, strict=True)
        return tuple(step // region.itemsize for n, step in axes if n > 1)

    leaves = [(launch.kernel, leaf) for launch in program.launches for leaf in launch.tensors]
    permuted = {r for _, leaf in leaves for r in leaf if order(r)}
    while mixed := [
        leaf
        for kernel, leaf in leaves
        if permuted.intersection(leaf)
        and (kernel.is_positional or not permuted.issuperset(leaf) or len({*map(order, leaf)}) > 1)
    ]:
        permuted.difference_update(*mixed)
    return permuted
