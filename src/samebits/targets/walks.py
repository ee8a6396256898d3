"""How a launch over rows steps through memory, for the targets that work on raw addresses."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from samebits.arrays.library import Shape
from samebits.graph.kernel import Kernel, Output
from samebits.graph.node import ROW_REDUCTIONS, Level, Node, make, rewrite
from samebits.graph.rows import RADIX, TILE, Rows, passes
from samebits.targets.program import Launch, Program

SEGMENT = TILE * RADIX**2
"""Elements in a segment: a part of a long row that is one branch of the tree of its sum."""
_FEW_ROWS, _LONG_ROW = 256, 16 * SEGMENT

Axes: TypeAlias = list[tuple[int, int]]
"""The length of each axis and its stride in elements, the last axis first."""


class Strides(NamedTuple):
    """Where one tensor has its elements."""

    outer: Axes
    """From row to row, or from one run of rows that lie side by side to the next."""
    positions: Axes
    """Along a row."""
    lane: int
    """From a lane of a vector to the next: 1, or 0 if the tensor is broadcast that way."""


class Walk(NamedTuple):
    """A launch's rows as three axes, with each row along the middle one."""

    outer: int
    length: int
    inner: int
    along: bool
    """Whether a vector holds neighbours in one row. If not, it holds one element of many rows."""
    tensors: list[Strides]
    """In the order of `Kernel.tensors`."""


def walk_of(program: Program, launch: Launch, kernel: Kernel, given: Mapping[int, Shape]) -> Walk:
    """The walk for a launch's lowered kernel. `given` has the strides that are not row-major."""
    assert launch.rows
    shape, axes = launch.rows
    strides = [
        _strides(program, launch.slots[x][0], len(shape), given) for x in kernel.tensor_slots
    ]

    def merged(some: Iterable[int]) -> list[Axes]:
        return [_merged((shape[i], steps[i]) for i in some) for steps in strides]

    def fill_vectors(tensors: list[Axes]) -> bool:
        return all(len(x) == 1 and x[0][1] in (0, 1) for x in tensors)

    real = [i for i, length in enumerate(shape) if length != 1]
    side = real[max((real.index(i) + 1 for i in axes if i in real), default=0) :]
    along = not side and fill_vectors(merged(axes))
    while not fill_vectors(merged(side)):
        del side[0]
    outer = [i for i in real if i not in axes and i not in side]
    lanes = [x[0][1] for x in merged(axes if along else side)]
    tensors = list(map(Strides, merged(outer), merged(axes), lanes))
    counts = (math.prod(shape[i] for i in some) for some in (outer, axes, side))
    walk = Walk(next(counts), next(counts), next(counts), along, tensors)
    assert along or not (launch.in_segments or launch.stacks)
    if not launch.in_segments:
        return walk
    count = -(-walk.length // SEGMENT)  # Each is a row of its own.
    tensors = [x._replace(outer=[(count, SEGMENT * x.lane), *x.outer]) for x in tensors]
    return walk._replace(outer=walk.outer * count, tensors=tensors)


def _strides(program: Program, register: int, rank: int, given: Mapping[int, Shape]) -> list[int]:
    shape, steps = program.specs[register].shape, program.strides(register, given)
    return [0] * (rank - len(shape)) + [x * (n != 1) for n, x in zip(shape, steps, strict=True)]


def _merged(axes: Iterable[tuple[int, int]]) -> Axes:
    found: Axes = []
    for length, stride in reversed(list(axes)):
        if found and math.prod(found[-1]) == stride:
            found[-1] = found[-1][0] * length, found[-1][1]
        elif length != 1:
            found.append((length, stride))
    return found or [(1, 0)]


def with_segments(whole: Program, strides: Mapping[int, Shape]) -> Program:
    """The same program, with each sum of a few long rows in two launches that threads can share.

    The first sums each segment, lane by lane, into one tile. The second sums each row's tiles.
    """
    program = whole.without_launches()
    for launch in whole.launches:
        if not (
            isinstance(launch, Launch)
            and launch.rows
            and _is_worth_cutting(program, launch, launch.rows, strides)
        ):
            program.launches.append(launch)
            continue
        first, second = cut(launch.kernel)
        shape = (*launch.rows.without_axes, -(-launch.rows.length // SEGMENT) * TILE)
        tiles = {x.slot: [program.temporary(x.node.dtype, shape)] for x in first.outputs}
        slots = {**launch.slots, **tiles}
        program.launches.append(
            dataclasses.replace(launch, kernel=first, slots=slots, in_segments=True)
        )
        program.launch(second, slots, rows=Rows(shape, (len(shape) - 1,)))
    return program


def _is_worth_cutting(
    program: Program, launch: Launch, rows: Rows, strides: Mapping[int, Shape]
) -> bool:
    if rows.count > _FEW_ROWS or rows.length < _LONG_ROW:
        return False
    first, *later = passes(launch.kernel)
    return (
        {node.op for node in first.reductions} == {"row_sum"}
        and not (first.before or first.outputs or any(step.roots for step in later))
        and all(node.op != "index" for node in launch.kernel.nodes)
        and walk_of(program, launch, launch.kernel, strides).along
    )


@functools.lru_cache(maxsize=64)
def cut(kernel: Kernel) -> tuple[Kernel, Kernel]:
    """Split a kernel in two: the first writes partial sums, and the second goes on from them."""
    sums = {n: f"tiles.{i}" for i, n in enumerate(kernel.nodes) if n.op in ROW_REDUCTIONS}

    def from_tiles(node: Node) -> Node:
        if node not in sums:
            return node
        return node.with_args([make("input", node.dtype, attr=sums[node], level=Level.ELEMENT)])

    outputs = tuple(Output(slot, Level.GROUP, node) for node, slot in sums.items())
    return Kernel(outputs, over_rows=True), kernel.transformed(lambda x: rewrite(x, from_tiles))
