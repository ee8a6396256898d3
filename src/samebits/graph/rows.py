"""Reductions along a row, and the one order in which a row is summed.

A row is cut into tiles of 32 elements, the last one padded with zeros. Up to 16 neighbouring tiles
are added lane by lane, first to last, and so are up to 16 such sums, until one tile is left. Its
lanes are then added in five rounds, each of which adds to a lane the one that lies 1, 16, 8, 4 and
2 places further on. Zeros at the end of a row therefore never change its sum.
"""

from __future__ import annotations

import collections
import functools
import math
from typing import NamedTuple

from samebits.arrays.library import Shape
from samebits.graph.kernel import Kernel, Output, Tracer
from samebits.graph.node import ROW_REDUCTIONS, Level, Node, make, ordered
from samebits.graph.value import Value, apply, convert, where

TILE = 32
RADIX = 16
LANE_STEPS = (1, 16, 8, 4, 2)
IDENTITIES = {"row_sum": 0.0, "row_max": -math.inf}


def row_sum(x: Value) -> Value:
    """The sum along the last axis. A sum of zero is +0."""
    return apply("row_sum", x) + 0.0


def row_max(x: Value) -> Value:
    """The largest number of a row, ignoring NaN, or -inf if there is none. A zero is +0."""
    return apply("row_max", x) + 0.0


def row_mean(x: Value) -> Value:
    """The sum along the last axis, divided by its length."""
    return row_sum(x) / convert(row_length(), x.dtype)


def largest(x: Value) -> Value:
    """The largest value along the last axis, or NaN if any is. Ties share the gradient equally."""
    return where(row_max(where(x == x, 0, 1)) > 0, math.nan, row_max(x))


def smallest(x: Value) -> Value:
    """The smallest value along the last axis, or NaN if any is. Ties share the gradient equally."""
    return 0 - largest(-x)


def row_length() -> Value:
    """How many elements a row has."""
    return Value(make("row_length", "int32", level=Level.GROUP))


position = Tracer.index


def depth(length: int) -> int:
    """How many levels of 16-way sums reduce a row of this length to one tile. At least 1."""
    levels = 1
    while TILE * RADIX**levels < length:
        levels += 1
    return levels


class Rows(NamedTuple):
    """A shape, and the axes that are reduced. Several axes form one row, in row-major order."""

    shape: Shape
    axes: tuple[int, ...]

    @property
    def length(self) -> int:
        """How many elements a row has."""
        return math.prod([self.shape[i] for i in self.axes])

    @property
    def count(self) -> int:  # type: ignore[override]
        """How many rows there are."""
        return math.prod(self.without_axes)

    @property
    def without_axes(self) -> Shape:
        """The shape of an array with a value for each row."""
        return tuple([n for i, n in enumerate(self.shape) if i not in self.axes])

    @property
    def with_ones(self) -> Shape:
        """The shape with each reduced axis kept as 1, so that it broadcasts along the rows."""
        return tuple([1 if i in self.axes else n for i, n in enumerate(self.shape)])


def in_turn(rows: Rows) -> list[Rows]:
    """The steps of a sum over any axes: first over the trailing axes, then over the rest."""
    shape, axes = rows
    rest = tuple(axis for i, axis in enumerate(axes) if axis != len(shape) - len(axes) + i)
    if not 0 < len(rest) < len(axes):
        return [rows]
    return [Rows(shape, axes[len(rest) :]), Rows(shape[: axes[len(rest)]], rest)]


class Pass(NamedTuple):
    """One walk along a row."""

    before: list[Node]
    """The per-row values that become known once the earlier passes have ended."""
    reductions: list[Node]
    outputs: list[Output]

    @property
    def roots(self) -> list[Node]:
        """The elements that the walk computes."""
        return [node.args[0] for node in self.reductions] + [o.node for o in self.outputs]


def passes(kernel: Kernel) -> list[Pass]:
    """The fewest passes that run a kernel over rows. The last may have no work per element."""
    ready: dict[Node, int] = collections.defaultdict(int)
    for node in kernel.element_nodes:
        if node.level > Level.LEAF:
            ready[node] = max((ready[a] for a in node.args), default=0) + (
                node.op in ROW_REDUCTIONS
            )
    found = [Pass([], [], []) for _ in range(max(ready.values(), default=0) + 1)]
    for node in kernel.element_nodes:
        if node.op in ROW_REDUCTIONS:
            found[ready[node] - 1].reductions.append(node)
        elif node.level is Level.GROUP:
            found[ready[node]].before.append(node)
    for output in kernel.element_outputs:
        if output.level is Level.ELEMENT:
            found[ready[output.node]].outputs.append(output)
    return found


def walk(roots: list[Node], known: tuple[Node, ...] = ()) -> list[Node]:
    """The nodes that compute `roots`, down to and including `known` nodes and per-row values."""
    return ordered(roots, stop=lambda node: node.level < Level.ELEMENT or node in known)


@functools.lru_cache(maxsize=64)
def worth_keeping(kernel: Kernel) -> tuple[Node, ...]:
    """The per-element nodes that cost more to compute again in a later pass than to store."""
    earlier: set[Node] = set()
    kept: dict[Node, None] = {}
    for step in passes(kernel):
        nodes = walk(step.roots, tuple(earlier))
        kept |= dict.fromkeys(n for n in nodes if n in earlier and len(walk([n])) > 32)
        earlier.update(node for node in nodes if node.level is Level.ELEMENT)
    return tuple(kept)
