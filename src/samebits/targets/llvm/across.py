"""The code for rows that lie side by side, as those along any axis but the last do.

A vector holds one element of each of 16 rows. Memory is walked in its own order, a strip of a few
tiles wide, so each lane of the sum's tree has its own partial result in memory.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from samebits.arrays import dtypes
from samebits.graph import rows
from samebits.graph.kernel import Kernel
from samebits.graph.node import Level, Node
from samebits.graph.rows import LANE_STEPS, TILE, Pass
from samebits.targets.llvm.ir import Local, literal
from samebits.targets.llvm.rowwise import LANES, Buffer, RowWriter, Tile, Variant, dtype_of
from samebits.targets.llvm.stages import Stage
from samebits.targets.llvm.tiles import Halves
from samebits.targets.machine import Machine

STRIP = 4
"""The most tiles in a strip."""
_AHEAD = 8  # How many positions along the rows to prefetch ahead.


def partial_bytes(kernel: Kernel, depth: int) -> int:
    """The bytes that the partial results of any one pass may need."""
    widths = [sum(dtypes.itemsize(n.dtype) for n in p.reductions) for p in rows.passes(kernel)]
    return max(widths) * depth * TILE * STRIP * TILE


class Across(RowWriter):
    """Writes the stage. Its `begin` and `end` count strips."""

    def __init__(self, kernel: Kernel, machine: Machine, variant: Variant) -> None:
        super().__init__(kernel, machine, variant)
        self._partials = self.workspace
        self.workspace = self.f.at(self.workspace, partial_bytes(kernel, variant.depth))
        self._stored = {
            node: self.f.stack(STRIP * TILE * dtypes.itemsize(node.dtype))
            for node in kernel.element_nodes
            if node.level is Level.GROUP
        }

    def write(self) -> Stage:
        f = self.f
        width = f.op("mul", self.batch, TILE)
        strips = f.op("udiv", f.op("add", self.inner, f.op("sub", width, 1)), width)
        with f.loop(f.begin, f.end) as strip:
            outer, left = (
                f.op("udiv", strip, strips),
                f.op("mul", f.op("urem", strip, strips), width),
            )
            self._width = f.intrinsic("smin", width, f.op("sub", self.inner, left))
            self._first_row = f.op("add", f.op("mul", outer, self.inner), left)
            self._starts = {}
            for buffer in self.tensors:
                offset = self.offset(self.axes(buffer, positions=False), outer)
                offset = f.op("add", offset, f.op("mul", left, self.lanes[buffer]))
                self._starts[buffer] = self.moved(buffer, self.pointers[buffer], offset)
            for step in self.passes:
                self._per_row(step)
                if step.roots:
                    self._pass(step)
        return f

    @contextlib.contextmanager
    def _each_tile(self) -> Iterator[Local]:
        f = self.f
        with f.loop(literal(0), f.op("udiv", f.op("add", self._width, TILE - 1), TILE)) as tile:
            yield tile

    def _place(self, buffer: Buffer, tile: Local) -> Local:
        """Where the values of a tile's rows lie."""
        return self.at_tile(
            buffer, self.moved(buffer, self.pointers[buffer], self._first_row), tile
        )

    def _spot(self, node: Node, tile: Local) -> Local:
        return self.f.at(self._stored[node], tile, TILE * dtypes.itemsize(node.dtype))

    def _value(self, node: Node, tile: Local) -> Halves:
        if node.level is Level.GROUP and node.op != "row_length":
            return self.recall(self._spot(node, tile), node.dtype)
        return (self.shared(node),) * 2

    def _per_row(self, step: Pass) -> None:
        """Compute the per-row values that a pass needs. Before the last, store per-row outputs."""
        f = self.f
        outputs = [o for o in self.kernel.element_outputs if o.level is Level.GROUP]
        with self._each_tile() as tile:
            rest = f.op("sub", self._width, f.op("mul", tile, TILE))
            for node in step.before:
                if node.op == "input":
                    place = self._place(node, tile)
                    value = self.tiling.load(f, place, node.dtype, rest)
                elif node.args:
                    value = self.compute(node, {arg: self._value(arg, tile) for arg in node.args})
                else:
                    continue
                self.keep(value, self._spot(node, tile), node.dtype)
            for output in outputs if step is self.passes[-1] else ():
                value, place = (self._value(output.node, tile), self._place(output, tile))
                self.tiling.store(f, value, place, output.node.dtype, rest)

    def _partial(self, step: Pass, node: Node, level: int, lane: Local, tile: Local) -> Local:
        """The address of a partial result. A maximum, whose order is free, needs only one lane."""
        f, size = self.f, TILE * dtypes.itemsize(node.dtype)
        earlier = sum(
            dtypes.itemsize(n.dtype) for n in step.reductions[: step.reductions.index(node)]
        )
        start = TILE * STRIP * (earlier * TILE * self.variant.depth + level * size)
        lane = f.op("mul", lane, STRIP * (node.op == "row_sum"))
        return f.at(f.at(self._partials, start), f.op("add", lane, tile), size)

    def _add(self, node: Node, pointer: Local, terms: Halves) -> None:
        old = self.recall(pointer, node.dtype)
        new = self.combine(node, old[0], terms[0]), self.combine(node, old[1], terms[1])
        self.keep(new, pointer, node.dtype)

    def _pass(self, step: Pass) -> None:
        f, zero = self.f, literal(0)
        used = [b for b in self.tensors if b in self.nodes_of(step)[0] or b in step.outputs]
        lanes = f.intrinsic("smin", f.intrinsic("smax", self.length, literal(1)), literal(TILE))

        def begin(level: int) -> None:
            with f.loop(zero, lanes) as lane, self._each_tile() as tile:
                for node in step.reductions:
                    pointer = self._partial(step, node, level, lane, tile)
                    self.keep((self.identity(node),) * 2, pointer, node.dtype)

        def merge(level: int) -> None:
            with f.loop(zero, lanes) as lane, self._each_tile() as tile:
                for node in step.reductions:
                    low, high = (
                        self._partial(step, node, i, lane, tile) for i in (level - 1, level)
                    )
                    self._add(node, high, self.recall(low, node.dtype))

        def add_tiles(first: Local, end: Local) -> None:
            end = f.intrinsic("smin", f.op("mul", end, TILE), self.length)
            with f.loop(f.op("mul", first, TILE), end) as position:
                starts, strides = {}, {}
                for buffer in used:
                    axes = self.axes(buffer, positions=True)
                    starts[buffer] = self.moved(
                        buffer, self._starts[buffer], self.offset(axes, position)
                    )
                    strides[buffer] = f.word(axes, 2)
                with self._each_tile() as tile:
                    places = {b: self.at_tile(b, start, tile) for b, start in starts.items()}
                    for b in (b for b in used if not self.cached[b]):
                        later = self.moved(b, places[b], f.op("mul", strides[b], _AHEAD))
                        self.tiling.prefetch(f, later, dtype_of(b), ahead=0, cache=2)
                    self._visit(step, position, tile, places)

        top = self.in_sixteens(step, begin, add_tiles, merge)
        for node in step.reductions:
            for distance in LANE_STEPS if node.op == "row_sum" else ():
                end = f.intrinsic(
                    "smin",
                    f.op("sub", lanes, distance),
                    literal(distance if distance > 1 else TILE),
                )
                with f.loop(zero, end, 2) as lane, self._each_tile() as tile:
                    pair = lane, f.op("add", lane, distance)
                    near, far = (self._partial(step, node, top, i, tile) for i in pair)
                    self._add(node, near, self.recall(far, node.dtype))
            with self._each_tile() as tile:
                total = self.recall(self._partial(step, node, top, zero, tile), node.dtype)
                self.keep(total, self._spot(node, tile), node.dtype)

    def _visit(self, step: Pass, position: Local, tile: Local, places: dict[Buffer, Local]) -> None:
        """Handle the elements at one position of a tile's rows."""
        f, nodes = self.f, self.nodes_of(step)[0]
        lane = f.op("urem", position, TILE)
        given = {node: self._value(node, tile) for node in nodes if node.level is Level.GROUP}
        index = f.splat(f.cast("trunc", position, "i32"), LANES)
        given |= {node: (index, index) for node in nodes if node.op == "index"}
        number = f.op("add", f.op("mul", position, self.batch), tile)

        def body(count: Local | None) -> None:
            (terms,) = self.work(step, [Tile(dict(given), places, number)], count)
            for node, halves in zip(step.reductions, terms, strict=True):
                self._add(node, self._partial(step, node, 0, lane, tile), halves)

        rest = f.op("sub", self._width, f.op("mul", tile, TILE))
        if not self.variant.ragged:
            body(None)
            return
        with f.either(f.op("icmp sge", rest, TILE)) as otherwise:
            body(None)
            otherwise()
            body(rest)
