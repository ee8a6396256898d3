"""The code for rows whose elements lie side by side.

Up to 16 rows go through each pass together, so that what is computed once a row, a logarithm for
one, fills a vector. They are few enough to stay in the cache from one pass to the next.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from samebits.arrays import dtypes
from samebits.graph.node import Level, Node
from samebits.graph.rows import LANE_STEPS, RADIX, TILE, Pass
from samebits.targets.llvm.ir import Cell, Local, element_of, literal, vector
from samebits.targets.llvm.rowwise import LANES, Buffer, RowWriter, Tile, dtype_of
from samebits.targets.llvm.stacks import SPAN
from samebits.targets.llvm.stages import Stage
from samebits.targets.llvm.tiles import Halves
from samebits.targets.walks import SEGMENT

_TOGETHER = {16: (4, 2, 1), 8: (3, 1), 4: (1,)}
"""How many tiles to interleave, keyed by the lanes of a register.

An exponential is one long dependency chain, too long for a CPU to look past it for other work.
"""


class Along(RowWriter):
    """Writes the stage. Its `begin` and `end` count rows."""

    def write(self) -> Stage:
        f = self.f
        self._starts = {buffer: f.stack(8 * LANES) for buffer in self.tensors}
        self._values: dict[Node, Local] = {}
        with self._each_batch() as (first, count):
            for buffer, starts in self._starts.items():
                self._locate(buffer, first, count, starts)

            def place(buffer: Buffer) -> Local:
                return self.moved(buffer, self.pointers[buffer], first)

            for step in self.passes:
                for node in step.before:
                    if node.op == "input":
                        value = f.load_array(place(node), element_of(node.dtype), LANES, count)
                        self._values[node] = value
                    elif node.args:
                        self._values[node] = f.compute(node, list(map(self._value, node.args)))
                if step.roots:
                    self._pass(step, count)
            for output in self.kernel.element_outputs:
                if output.level is Level.GROUP:
                    f.store_array(self._value(output.node), place(output), count)
        return f

    @contextlib.contextmanager
    def _each_batch(self) -> Iterator[tuple[Local, Local]]:
        """Loop over batches: the first row of each, and how many rows it has.

        In stacks, 16 consecutive batches lie 32 rows apart.
        """
        f = self.f
        with f.loop(f.begin, f.end, self.batch) as first:
            if self.variant.in_stacks:
                within = f.op("urem", first, SPAN)
                number = f.op("udiv", within, self.batch)
                lane = f.op("mul", f.op("udiv", number, RADIX), self.batch)
                row = f.op("add", f.op("mul", f.op("urem", number, RADIX), TILE), lane)
                first = f.op("add", f.op("sub", first, within), row)
            count = f.intrinsic("smin", self.batch, f.op("sub", self.outer, first))
            with f.when(f.op("icmp sgt", count, 0)):
                yield first, count

    def _value(self, node: Node) -> Local:
        """A value of each row of the batch."""
        return self._values[node] if node in self._values else self.shared(node)

    def _locate(self, buffer: Buffer, first: Local, count: Local, starts: Local) -> None:
        """Note the offset of each row of a batch."""
        f, axes = self.f, self.axes(buffer, positions=False)
        with f.either(f.op("icmp eq", f.word(axes, 0), 1)) as otherwise:
            rows = f.op("add", f.splat(first, LANES), vector(range(LANES), "i64"))
            f.store(f.op("mul", rows, f.splat(f.word(axes, 2), LANES)), starts)
            otherwise()
            with f.loop(literal(0), count) as row:
                f.store(self.offset(axes, f.op("add", first, row)), f.at(starts, row, 8))

    def _pass(self, step: Pass, count: Local) -> None:
        f = self.f
        wanted = {n: f.stack(8 * LANES) for n in self.nodes_of(step)[0] if n.level is Level.GROUP}
        for node, pointer in wanted.items():
            f.store_array(self._value(node), pointer)
        found = {n: f.stack(LANES * LANES * dtypes.itemsize(n.dtype)) for n in step.reductions}

        with f.loop(literal(0), count) as row:
            given: dict[Node, Halves] = {}
            for node, pointer in wanted.items():
                own = f.at(pointer, row, dtypes.itemsize(node.dtype))
                given[node] = (f.splat(f.load_array(own, element_of(node.dtype), 0), LANES),) * 2
            for node, halves in zip(step.reductions, self._row(step, row, given), strict=True):
                if not self.tiling.paired and node.op == "row_sum":
                    halves = (
                        f.shuffle(*halves, range(0, TILE, 2)),
                        f.shuffle(*halves, range(1, TILE, 2)),
                    )
                place = f.at(found[node], row, LANES * dtypes.itemsize(node.dtype))
                f.store(self.combine(node, *halves), place)
        for node, pointer in found.items():
            self._values[node] = self._fold(node, pointer)

    def _row(self, step: Pass, row: Local, given: dict[Node, Halves]) -> list[Halves]:
        """Walk along a row, and return each reduction's last tile."""
        f = self.f
        starts = {
            b: self.moved(b, self.pointers[b], f.word(table, row))
            for b, table in self._starts.items()
        }
        partials: dict[int, list[list[Cell]]] = {}

        def begin(level: int) -> None:
            partials[level] = [
                [f.variable(self.identity(n)) for _ in "ab"] for n in step.reductions
            ]

        def result(level: int) -> list[Halves]:
            return [(a.get(), b.get()) for a, b in partials[level]]

        def add(level: int, terms: list[Halves]) -> None:
            for node, variables, halves in zip(
                step.reductions, partials[level], terms, strict=True
            ):
                for variable, half in zip(variables, halves, strict=True):
                    variable.set(self.combine(node, variable.get(), half))

        def add_together(tiles: list[Local], count: Local | None = None) -> None:
            work = [self._tile(step, row, tile, starts, given) for tile in tiles]
            for terms in self.work(step, work, count):
                if count is not None:
                    terms = [
                        self._real(*x, count) for x in zip(step.reductions, terms, strict=True)
                    ]
                add(0, terms)

        def add_tiles(first: Local, end: Local) -> None:
            whole = f.intrinsic("smin", end, f.op("udiv", self.length, TILE))
            for together in (
                _TOGETHER[self.machine.lanes] if len(self.nodes_of(step)[0]) > 24 else [1]
            ):
                rest = f.op("urem", f.op("sub", whole, first), together)
                with f.loop(first, last := f.op("sub", whole, rest), together) as tile:
                    add_together([f.op("add", tile, i) for i in range(together)])
                first = last
            if self.variant.ragged:
                with f.when(f.op("icmp slt", whole, end)):
                    add_together([whole], f.op("urem", self.length, TILE))

        return result(self.in_sixteens(step, begin, add_tiles, lambda i: add(i, result(i - 1))))

    def _tile(
        self,
        step: Pass,
        row: Local,
        tile: Local,
        starts: dict[Buffer, Local],
        given: dict[Node, Halves],
    ) -> Tile:
        f = self.f
        places = {b: self.at_tile(b, p, tile) for b, p in starts.items()}
        index = self.tiling.index(f, tile, 0), self.tiling.index(f, tile, 1)
        self._prefetch(step, places)
        known = given | {node: index for node in self.kernel.element_nodes if node.op == "index"}
        return Tile(known, places, f.op("add", f.op("mul", row, self.tiles), tile))

    def _real(self, reduction: Node, halves: Halves, count: Local) -> Halves:
        """A partial tile, padded with what leaves the reduction as it is."""
        f, padding = self.f, self.identity(reduction)
        a, b = (f.select(self.tiling.below(f, count, h), halves[h], padding) for h in (0, 1))
        return a, b

    def _prefetch(self, step: Pass, places: dict[Buffer, Local]) -> None:
        """Prefetch, during the longest pass, the memory that the other passes would wait for.

        With only two passes, the first prefetches the outputs and the second the next inputs, so
        that reads and writes overlap.
        """
        f, number = self.f, self.passes.index(step)
        work = [[*self.nodes_of(other)[0], *other.outputs] for other in self.passes]
        longest = work.index(max(work, key=len))
        are_two = len(work) == 2 and bool(work[-1])
        for buffer, place in places.items():
            first = next(i for i, items in enumerate(work) if buffer in items)
            bringer = longest if not are_two else 0 if first else len(work) - 1
            dtype = dtype_of(buffer)
            if self.cached[buffer]:
                continue
            if number == bringer == first:
                self.tiling.prefetch(f, place, dtype)
            elif number == bringer:
                rows = literal(TILE) if self.variant.in_stacks else self.batch
                batch = f.op("mul", f.op("mul", rows, self.length), int(first < number))
                later = f.at(place, batch, dtypes.itemsize(dtype))
                self.tiling.prefetch(f, later, dtype, ahead=0, cache=1 if are_two else 2)

    def _fold(self, reduction: Node, vectors: Local) -> Local:
        """Reduce 16 vectors, one for each row, to one vector with a lane for each row."""
        f, size = self.f, LANES * dtypes.itemsize(reduction.dtype)
        loaded = (
            f.load(f.at(vectors, i * size), element_of(reduction.dtype), LANES)
            for i in range(LANES)
        )
        rest = [f.let(x.element, LANES, f"freeze {x}") for x in loaded]  # Some are uninitialised.
        for distance in LANE_STEPS[1:]:
            near = [i for i in range(TILE) if i % distance < distance // 2]
            far = [i + distance // 2 for i in near]
            pairs = zip(rest[::2], rest[1::2], strict=True)
            rest = [self.combine(reduction, f.shuffle(*p, near), f.shuffle(*p, far)) for p in pairs]
        return rest[0]


class Segments(Along):
    """Writes a stage whose `begin` and `end` count segments. Each gives a tile of every sum."""

    def write(self) -> Stage:
        f, whole, step = self.f, self.length, self.passes[0]
        count = f.op("udiv", f.op("add", whole, SEGMENT - 1), SEGMENT)
        self._starts = {buffer: f.stack(8 * LANES) for buffer in self.tensors}
        with f.loop(f.begin, f.end) as segment:
            for buffer, starts in self._starts.items():
                self._locate(buffer, segment, literal(1), starts)
            rest = f.op("sub", whole, f.op("mul", f.op("urem", segment, count), SEGMENT))
            self.length = f.intrinsic("smin", rest, literal(SEGMENT))
            self.tiles = f.op("udiv", f.op("add", self.length, TILE - 1), TILE)
            sums = dict(zip(step.reductions, self._row(step, literal(0), {}), strict=True))
            for output in self.kernel.outputs:
                place = self.at_tile(output, self.pointers[output], segment)
                self.tiling.store(f, sums[output.node], place, output.node.dtype)
        return f
