"""What the targets that work on raw memory share: the copies and new arrays of a call."""

from __future__ import annotations

import abc
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from samebits.arrays import dtypes, memory
from samebits.arrays.library import Array, HostLibrary, Shape
from samebits.arrays.memory import Region
from samebits.targets.program import Program, Spec
from samebits.targets.target import Arguments


class Binding(abc.ABC):
    """A program bound to one layout of its arguments.

    Each array that it hands to `run` is row-major, or has the same memory order as the other arrays
    of its leaf. The exceptions are the inputs in `strides`.
    """

    def __init__(
        self, library: HostLibrary, program: Program, arrays: list[Array], in_place: bool
    ) -> None:
        self._library, self._specs = library, program.specs
        regions = [library.region(array) for array in arrays]
        self._written = frozenset(program.written if in_place else ())
        self.strides = _with_rows_apart(program, regions) | _viewed(program, regions)
        for register in set(program.written) - self._written:  # Its new array would be packed.
            self.strides.pop(register, None)
        permuted = _permuted(program, regions)
        self._strided = [
            i
            for i, region in enumerate(regions)
            if i not in permuted and i not in self.strides and not memory.is_row_major(region)
        ]
        fresh = program.returned(in_place)
        self._pack_results = struct.Struct(f"{len(fresh)}Q").pack
        self._allocators = [
            self._result_allocator(r, program.results[r] if r in permuted else None) for r in fresh
        ]

    @abc.abstractmethod
    def allocator(self, spec: Spec) -> Callable[[], Array]:
        """A function that makes uninitialised row-major arrays on the arguments' device."""

    @abc.abstractmethod
    def run(
        self,
        arguments: bytes,
        results: bytes,
        numbers: Sequence[Any],
        writers: Sequence[Callable[[], object]] = (),
    ) -> None:
        """Run the program on these addresses, then call `writers`. No signal may come between."""

    def _result_allocator(self, register: int, like: int | None) -> Callable[[list[Array]], Array]:
        library, spec = self._library, self._specs[register]
        if like is not None:
            return lambda arrays: library.empty_like(arrays[like], spec.dtype)
        allocate = self.allocator(spec)
        return lambda arrays: allocate()

    def __call__(self, arguments: Arguments, numbers: Sequence[Any]) -> Sequence[Array]:
        library, (arrays, _, addresses, originals) = self._library, arguments
        fresh = [allocate(arrays) for allocate in self._allocators]
        results = self._pack_results(*map(library.address, fresh))
        if not (self._strided or originals):
            self.run(addresses, results, numbers)
            return fresh
        copies = {i: self.allocator(self._specs[i])() for i in self._strided}
        table = np.frombuffer(addresses, np.uint64).copy()
        table[self._strided] = list(map(library.address, copies.values()))
        writers = [
            library.writer(originals.get(i, arrays[i]), copies.get(i, arrays[i]))
            for i in self._written.intersection([*copies, *originals])
        ]
        with library.writing():
            for i, copy in copies.items():
                library.writer(copy, arrays[i])()
            self.run(table.tobytes(), results, numbers, writers)
        return fresh


def _with_rows_apart(program: Program, regions: list[Region]) -> dict[int, Shape]:
    """The strides of inputs that need no copy although only their last axis is contiguous.

    Examples are the logits of all tokens but the last, and a mask that many rows share.
    """
    found = {
        i: region.strides
        for i, region in enumerate(regions)
        if region.strides[-1:] == (region.itemsize,)
        and region.shape[-1] > 1
        and not memory.is_row_major(region)
        and not any(step % region.itemsize for step in region.strides)
    }
    read = {r for launch in program.kernels for r in launch.tensors[0]} if found else set()
    found = {register: strides for register, strides in found.items() if register in read}
    for launch in program.kernels if found else ():
        shape, axes = launch.rows or ((), ())
        # A row of several axes that end the shape could be read only element by element.
        fills_vectors = launch.rows and (len(axes) == 1 or len(shape) - 1 not in axes)
        for register in found.keys() & {r for column in launch.slots.values() for r in column}:
            if not fills_vectors or register not in launch.tensors[0]:
                del found[register]
    return found


def _viewed(program: Program, regions: list[Region]) -> dict[int, Shape]:
    """The strides of inputs that need no copy because only views reach them."""
    return {
        i: region.strides
        for i, region in enumerate(regions)
        if i in program.viewed
        and not any(step % region.itemsize for step in region.strides)
        and not (program.viewed[i] and region.strides[-1:] not in ((0,), (region.itemsize,)))
    }


def _permuted(program: Program, regions: list[Region]) -> set[int]:
    """The registers that are not row-major but need no copy, such as channels-last weights.

    All tensors of their leaf have the same memory order, and no kernel cares which order that is.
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

    leaves = [(launch.kernel, leaf) for launch in program.kernels for leaf in launch.tensors]
    permuted = {r for _, leaf in leaves for r in leaf if order(r)}
    while mixed := [
        leaf
        for kernel, leaf in leaves
        if permuted.intersection(leaf)
        and (kernel.is_positional or not permuted.issuperset(leaf) or len({*map(order, leaf)}) > 1)
    ]:
        permuted.difference_update(*mixed)
    return permuted
