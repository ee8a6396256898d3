"""The code for rows whose elements lie side by side.

Up to 16 rows go through each pass together, so that what is computed once a row, a logarithm for
one, fills a vector. They are few enough to stay in the cache from one pass to the next.
"""

from __future__ import annotations

from samebits.arrays import dtypes
from samebits.graph.kernel import Output
from samebits.graph.node import Level, Node
from samebits.graph.rows import LANE_STEPS, TILE, Pass
from samebits.targets.llvm.ir import Operand, Variable, element_of, literal
from samebits.targets.llvm.rowwise import LANES, Buffer, Geometry, RowWriter, dtype_of
from samebits.targets.llvm.stages import Stage
from samebits.targets.llvm.tiles import Halves


class Along(RowWriter):
    """A piece is a range of rows."""

    def write(self) -> Stage:
        f = self.f
        self._starts = {buffer: f.stack(8 * LANES) for buffer in self.tensors}
        self._values: dict[Node, Operand] = {}
        with f.loop(f.begin, f.end, self.batch) as first:
            count = f.intrinsic("smin", self.batch, f.op("sub", f.end, first))
            with f.loop(literal(0), count) as row:
                for buffer, starts in self._starts.items():
                    f.store(self._locate(buffer, f.op("add", first, row)), f.at(starts, row, 8))

            def place(buffer: Buffer) -> Operand:
                return f.at(self.pointers[buffer], first, dtypes.itemsize(dtype_of(buffer)))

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

    def _value(self, node: Node) -> Operand:
        """A value of each row of the batch."""
        return self._values[node] if node in self._values else self.shared(node)

    def _locate(self, buffer: Buffer, row: Operand) -> Operand:
        """Where a row begins. A table of strides is a count, then (length, stride), last first."""
        f, base = self.f, self.pointers[buffer]
        if isinstance(buffer, Output):
            return f.at(base, f.op("mul", row, self.length), dtypes.itemsize(dtype_of(buffer)))
        column = len(Geometry._fields) + self.kernel.streams.index(buffer)
        table = f.word(self.geometry, column, "ptr")
        axes, rest, offset = f.word(table, 0), f.variable(row), f.variable(literal(0))
        with f.loop(literal(1), axes) as axis:
            length, stride = (f.word(f.at(table, axis, 16), i) for i in (-1, 0))
            offset.set(
                f.op("add", offset.get(), f.op("mul", f.op("urem", rest.get(), length), stride))
            )
            rest.set(f.op("udiv", rest.get(), length))
        outermost = f.op("mul", rest.get(), f.word(f.at(table, axes, 16), 0))
        return f.at(base, f.op("add", offset.get(), outermost))

    def _pass(self, step: Pass, count: Operand) -> None:
        f = self.f
        wanted = [node for node in self.nodes_of(step)[0] if node.level is Level.GROUP]
        lanes = {node: f.stack(8 * LANES) for node in wanted + step.reductions}
        for node, pointer in lanes.items():
            f.store_array(self._value(node) if node in wanted else self.identity(node), pointer)

        with f.loop(literal(0), count) as row:
            own = {n: f.at(pointer, row, dtypes.itemsize(n.dtype)) for n, pointer in lanes.items()}
            given: dict[Node, Halves] = {
                n: (f.splat(f.load_array(own[n], element_of(n.dtype), 0), LANES),) * 2
                for n in wanted
            }
            for node, halves in zip(step.reductions, self._row(step, row, given), strict=True):
                f.store(self._fold(node, halves), own[node])
        for node in step.reductions:
            self._values[node] = f.load(lanes[node], element_of(node.dtype), LANES)

    def _row(self, step: Pass, row: Operand, given: dict[Node, Halves]) -> list[Halves]:
        """Walk along a row, and return each reduction's last tile."""
        f = self.f
        starts = {buffer: f.word(table, row, "ptr") for buffer, table in self._starts.items()}
        partials: dict[int, list[list[Variable]]] = {}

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

        def add_tile(tile: Operand) -> None:
            places = {
                b: f.at(p, tile, TILE * dtypes.itemsize(dtype_of(b))) for b, p in starts.items()
            }
            index = self.tiling.index(f, tile, 0), self.tiling.index(f, tile, 1)
            known = given | {n: index for n in self.kernel.element_nodes if n.op == "index"}
            number = f.op("add", f.op("mul", row, self.tiles), tile)
            self._prefetch(step, places)

            def body(count: Operand | None) -> None:
                terms = self.tile(step, known, places.__getitem__, number, count)
                if count is not None:
                    terms = [
                        self._real(n, x, count) for n, x in zip(step.reductions, terms, strict=True)
                    ]
                add(0, terms)

            self.whole_or_partial(f.op("sub", self.length, f.op("mul", tile, TILE)), body)

        return result(self.in_sixteens(step, begin, add_tile, lambda i: add(i, result(i - 1))))

    def _real(self, reduction: Node, halves: Halves, count: Operand) -> Halves:
        """A partial tile, padded with what leaves the reduction as it is."""
        f, padding = self.f, self.identity(reduction)
        a, b = (f.select(self.tiling.below(f, count, h), halves[h], padding) for h in (0, 1))
        return a, b

    def _prefetch(self, step: Pass, places: dict[Buffer, Operand]) -> None:
        """While the longest pass computes, memory brings what the others would wait for."""
        f, number = self.f, self.passes.index(step)
        work = [[*self.nodes_of(other)[0], *other.outputs] for other in self.passes]
        for buffer, place in places.items():
            first = next(i for i, items in enumerate(work) if buffer in items)
            dtype, longest = dtype_of(buffer), work.index(max(work, key=len))
            if number == longest == first:
                self.tiling.prefetch(f, place, dtype)
            elif number == longest:
                batch = f.op("mul", f.op("mul", self.batch, self.length), int(first < number))
                self.tiling.prefetch(f, f.at(place, batch, dtypes.itemsize(dtype)), dtype, far=True)

    def _fold(self, reduction: Node, halves: Halves) -> Operand:
        """Reduce the lanes of a tile."""
        f = self.f
        if not self.tiling.paired and reduction.op == "row_sum":
            halves = f.shuffle(*halves, range(0, TILE, 2)), f.shuffle(*halves, range(1, TILE, 2))
        x = self.combine(reduction, *halves)
        for distance in LANE_STEPS[1:]:
            width = distance // 2
            low, high = (f.shuffle(x, x, range(i, i + width)) for i in (0, width))
            x = self.combine(reduction, low, high)
        return f.let(x.element, 0, f"extractelement {x}, i32 0")
