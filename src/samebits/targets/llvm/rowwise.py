"""What `along` and `across` share: the variants of a kernel over rows, and the work on a tile."""

from __future__ import annotations

import abc
import itertools
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from samebits.arrays import dtypes
from samebits.graph import rows
from samebits.graph.kernel import Kernel, Output
from samebits.graph.lowering import flush_kernel, lower
from samebits.graph.node import Level, Node
from samebits.graph.rows import IDENTITIES, RADIX, TILE, Pass
from samebits.graph.value import const
from samebits.targets.llvm.ir import Local, element_of, literal
from samebits.targets.llvm.stages import WORKSPACE, Columns, Stage, load_carried
from samebits.targets.llvm.tiles import Halves, Tiling
from samebits.targets.machine import Machine

LANES = TILE // 2
Buffer: TypeAlias = Node | Output


class Variant(NamedTuple):
    """What code is specialised for. Lengths themselves are read when it runs."""

    across: bool
    """Whether the rows lie side by side, so that a vector holds one element of many."""
    depth: int
    ragged: bool
    """Whether the last tile may be partial."""
    keeps: bool
    """Whether there is room to keep costly elements for a later pass."""
    lanes: tuple[int, ...]
    """For each tensor, its stride from lane to lane."""
    cached: tuple[bool, ...]
    """For each tensor, whether rows share its elements, so that it needs no prefetch."""
    in_segments: bool
    in_stacks: bool


class Geometry(NamedTuple):
    """The table that a leaf's record points to. Two tables of axes follow for each tensor."""

    length: int
    inner: int
    batch: int
    """How many rows go through each pass together. If `across`, how many tiles of rows."""
    outer: int


class Tile(NamedTuple):
    """A tile that is about to be worked on."""

    values: dict[Node, Halves]
    """The nodes computed so far. At first, the per-row values and the index."""
    places: dict[Buffer, Local]
    number: Local
    """Which of the tiles in the workspace is its own."""


def dtype_of(buffer: Buffer) -> str:
    """The dtype of an input or an output."""
    return buffer.dtype if isinstance(buffer, Node) else buffer.node.dtype


def kept_bytes(kernel: Kernel) -> int:
    """The room that one tile's kept elements take."""
    return sum(TILE * dtypes.itemsize(n.dtype) for n in rows.worth_keeping(kernel))


class RowWriter(abc.ABC):
    """Writes a stage named "elements" for a kernel over rows."""

    def __init__(self, kernel: Kernel, machine: Machine, variant: Variant) -> None:
        self.machine = machine
        self.kernel, self.variant, self.passes = kernel, variant, rows.passes(kernel)
        self.f = f = Stage("elements", kernel)
        buffers: list[Buffer] = [*kernel.streams, *kernel.element_outputs]
        self.pointers = {
            b: f.pointer(f.columns.of_input(b) if isinstance(b, Node) else f.columns.of_output(b))
            for b in buffers
        }
        self.tensors = kernel.tensors
        self.cached = dict(zip(self.tensors, variant.cached, strict=True))
        self.lanes = dict(zip(self.tensors, variant.lanes, strict=True))
        paired = sys.byteorder == "little" and "bfloat16" in map(dtype_of, self.tensors)
        self.tiling = Tiling(LANES, paired)
        self.kept = rows.worth_keeping(kernel) if variant.keeps else ()
        self.geometry = f.table(f.word(f.record, Columns.GEOMETRY))
        self.length, self.inner, self.batch, self.outer = (
            f.word(self.geometry, i) for i in range(4)
        )
        self.tiles = f.op("udiv", f.op("add", self.length, TILE - 1), TILE)
        room = f.word(f.addresses, WORKSPACE + 1)
        self.workspace = f.at(f.word(f.addresses, WORKSPACE, "ptr"), f.op("mul", room, f.thread))
        carried = load_carried(f, kernel, f.scratch())
        self._carried = {node: f.splat(x, LANES) for node, x in carried.items()}

    @abc.abstractmethod
    def write(self) -> Stage:
        """The function."""

    def axes(self, buffer: Buffer, *, positions: bool) -> Local:
        """The table of a tensor's outer axes, or of those along a row."""
        column = len(Geometry._fields) + 2 * self.tensors.index(buffer) + positions
        return self.f.table(self.f.word(self.geometry, column))

    def offset(self, axes: Local, number: Local) -> Local:
        """The offset, in elements, of the position `number` along a table's flattened axes."""
        f = self.f
        count, rest, total = f.word(axes, 0), f.variable(number), f.variable(literal(0))
        with f.loop(literal(1), count) as axis:
            length, stride = (f.word(f.at(axes, axis, 16), i) for i in (-1, 0))
            total.set(
                f.op("add", total.get(), f.op("mul", f.op("urem", rest.get(), length), stride))
            )
            rest.set(f.op("udiv", rest.get(), length))
        return f.op("add", total.get(), f.op("mul", rest.get(), f.word(f.at(axes, count, 16), 0)))

    def moved(self, buffer: Buffer, place: Local, elements: Local) -> Local:
        """An address some elements further on."""
        return self.f.at(place, elements, dtypes.itemsize(dtype_of(buffer)))

    def at_tile(self, buffer: Buffer, place: Local, tile: Local) -> Local:
        """An address some tiles further on, in the direction of the lanes."""
        return self.moved(buffer, place, self.f.op("mul", tile, TILE * self.lanes.get(buffer, 1)))

    def shared(self, node: Node) -> Local:
        """A value that all rows have in common, in every lane."""
        if node.op == "row_length":
            return self.f.splat(self.f.cast("trunc", self.length, "i32"), LANES)
        return self.f.constant(node, LANES) if node.op == "const" else self._carried[node]

    def identity(self, reduction: Node) -> Local:
        """What a reduction starts from."""
        return self.shared(const(IDENTITIES[reduction.op], reduction.dtype).node)

    def combine(self, reduction: Node, a: Local, b: Local) -> Local:
        """One step of a reduction. Only `b` may be a NaN that a maximum must pass over."""
        if reduction.op == "row_sum":
            return self._flushed(self.f.op("fadd", a, b), reduction.dtype)
        return self.f.select(self.f.op("fcmp ogt", b, a), b, a)

    def _flushed(self, total: Local, dtype: str) -> Local:
        if self.machine.hardware_flush:
            return total
        return self.f.inline(lower(flush_kernel(dtype), compiled=True), total)

    def nodes_of(self, step: Pass) -> tuple[list[Node], tuple[Node, ...]]:
        """The nodes that a pass computes or reads, and those that an earlier pass has kept."""
        earlier = self.passes[: self.passes.index(step)]
        seen = rows.walk([root for other in earlier for root in other.roots])
        found = tuple(node for node in self.kept if node in seen)
        return rows.walk(step.roots, found), found

    def work(self, step: Pass, tiles: list[Tile], count: Local | None) -> list[list[Halves]]:
        """Do a pass's work on some tiles, and return what each adds to each reduction.

        `count` is how many elements of a tile are real, if not all.
        """
        f, (nodes, found) = self.f, self.nodes_of(step)
        offsets = itertools.accumulate(
            (TILE * dtypes.itemsize(n.dtype) for n in self.kept), initial=0
        )
        kept = dict(zip(self.kept, offsets, strict=False))
        for node, (values, places, number) in itertools.product(nodes, tiles):
            if node in values:
                continue
            if node.level <= Level.LEAF:
                values[node] = (self.shared(node),) * 2
            elif node.op == "input" and not self.lanes[node]:
                one = f.load_array(places[node], element_of(node.dtype), 0)
                values[node] = (f.splat(one, LANES),) * 2
            elif node.op == "input":
                values[node] = self.tiling.load(f, places[node], node.dtype, count)
            elif node not in kept:
                values[node] = self.compute(node, values)
            else:
                spot = f.at(f.at(self.workspace, number, kept_bytes(self.kernel)), kept[node])
                if node in found:
                    values[node] = self.recall(spot, node.dtype)
                else:
                    values[node] = self.compute(node, values)
                    self.keep(values[node], spot, node.dtype)
        for output, (values, places, _) in itertools.product(step.outputs, tiles):
            self.tiling.store(f, values[output.node], places[output], output.node.dtype, count)
        return [[tile.values[node.args[0]] for node in step.reductions] for tile in tiles]

    def compute(self, node: Node, values: Mapping[Node, Halves]) -> Halves:
        """An operation on both vectors of a tile."""
        a, b = (self.f.compute(node, [values[arg][h] for arg in node.args]) for h in (0, 1))
        return a, b

    def keep(self, halves: Halves, pointer: Local, dtype: str) -> None:
        """Store two vectors as they are."""
        for i, half in enumerate(halves):
            self.f.store_array(half, self.f.at(pointer, i * LANES * dtypes.itemsize(dtype)))

    def recall(self, pointer: Local, dtype: str) -> Halves:
        """Load what `keep` stored."""
        places = (self.f.at(pointer, i * LANES * dtypes.itemsize(dtype)) for i in (0, 1))
        a, b = (self.f.load_array(place, element_of(dtype), LANES) for place in places)
        return a, b

    def in_sixteens(
        self,
        step: Pass,
        begin: Callable[[int], None],
        add_tiles: Callable[[Local, Local], None],
        merge: Callable[[int], None],
    ) -> int:
        """Visit a row's tiles in the order of its sum. Returns the level that holds the result.

        Each level has partial results, which `begin` clears. `add_tiles` adds a range to those of
        level 0, and `merge` adds those of the level below to a level's.
        """
        f = self.f
        ordered = any(reduction.op == "row_sum" for reduction in step.reductions)
        top = self.variant.depth - 1 if ordered else 0

        def visit(level: int, first: Local, end: Local) -> None:
            begin(level)
            if level == 0:
                add_tiles(first, end)
                return
            with f.loop(first, end, RADIX**level) as tile:
                visit(level - 1, tile, f.intrinsic("smin", f.op("add", tile, RADIX**level), end))
                merge(level)

        visit(top, literal(0), self.tiles)
        return top
