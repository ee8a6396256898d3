"""The code for a kernel over rows. Each program takes some whole rows through every pass."""

from __future__ import annotations

import functools

from samebits.graph import rows
from samebits.graph.kernel import Kernel, Output
from samebits.graph.node import Level, Node
from samebits.graph.rows import IDENTITIES, RADIX, TILE, Pass
from samebits.graph.value import const
from samebits.targets.triton.batching import Variant
from samebits.targets.triton.source import Source, Values, multiple, pointer
from samebits.targets.triton.stages import Stage
from samebits.targets.triton.sums import Sums
from samebits.targets.walks import SEGMENT


@functools.lru_cache(maxsize=512)
def row_stage(kernel: Kernel, variant: Variant) -> Source:
    """The stage for a lowered kernel. It holds per-row values as tensors of shape `[rows, 1]`."""
    return _Writer(kernel, variant).write()


class _Writer:
    def __init__(self, kernel: Kernel, variant: Variant) -> None:
        self.kernel, self.variant = kernel, variant
        self.f = f = Stage("rows", kernel, variant.warps, many=False)
        self.sums = Sums(f, variant.rows, variant.width)
        self.shape = variant.rows, variant.width
        self.values = f.given()
        self.length = f.parameter("length")
        program, place = "tl.program_id(0).to(tl.int64)", f"tl.arange(0, {variant.rows})[:, None]"
        if variant.across:
            width = f.let(multiple(f.parameter("inner"), variant.unit))
            strips = f.let(f"({width} + {variant.rows - 1}) // {variant.rows}")
            outer = f.let(f"{program} // {strips}")
            inner = f.let(f"{program} % {strips} * {variant.rows} + {place}")
            self.row, self.live = f.let(f"{outer} * {width} + {inner}"), f.let(f"{inner} < {width}")
        else:
            outer = self.row = f.let(f"{program} * {variant.rows} + {place}")
            inner, self.live = "0", f.let(f"{self.row} < {f.parameter('rows')}")
        if variant.in_segments:  # Each program takes one segment.
            count = f"(({self.length} + {SEGMENT - 1}) // {SEGMENT})"
            self.length = f.let(
                f"tl.minimum({self.length} - {program} % {count} * {SEGMENT}, {SEGMENT})"
            )
        self.starts = {}
        for i, (slot, lane) in enumerate(zip(kernel.tensors, variant.lanes, strict=True)):
            first = self._pointer(slot, aligned=variant.unit * lane > 1)
            self.starts[slot] = f.let(
                f"{first} + {self._offset(i, 'rows', outer)} + {inner} * {lane}"
            )

    def _pointer(self, slot: Node | Output, *, aligned: bool = False) -> str:
        dtype = slot.dtype if isinstance(slot, Node) else slot.node.dtype
        return pointer(self.f.address(slot), dtype, aligned=aligned)

    def _offset(self, tensor: int, kind: str, number: str) -> str:
        """Where the row, or the position in a row, that has this number lies in a tensor."""
        f, lane, parts = self.f, self.variant.lanes[tensor], []
        axes = self.variant.axes[tensor][kind == "positions"]
        for axis in range(axes):
            position = number
            if axis < axes - 1:
                count = f.parameter(f"count.{tensor}.{kind}.{axis}")
                position, number = f.let(f"{number} % {count}"), f.let(f"{number} // {count}")
            stride = f.parameter(f"stride.{tensor}.{kind}.{axis}")
            parts.append(f"{position} * {multiple(stride, self.variant.unit if lane else 1)}")
        return f.let(" + ".join(parts) or f"{number} * {lane}")

    def _place(self, slot: Node | Output, position: str) -> str:
        offset = self._offset(self.kernel.tensors.index(slot), "positions", position)
        return f"{self.starts[slot]} + {offset}"

    def write(self) -> Source:
        f, values = self.f, self.values
        for step in rows.passes(self.kernel):
            for node in step.before:
                if node.op == "input":
                    place = f"{self._pointer(node)} + {self.row}"
                    values[node] = f.load(place, node.dtype, self.live)
                elif node.op == "row_length":
                    values[node] = f.let(f"{self.length}.to(tl.int32)")
                else:
                    values[node] = f.compute(node, values)
            if step.roots:
                self._pass(step)
        for output in self.kernel.element_outputs:
            if output.level is Level.GROUP:
                place = f"{self._pointer(output)} + {self.row}"
                if self.variant.in_segments:
                    lanes = f"tl.arange(0, {TILE})[None, :]"
                    place = f"{self._pointer(output)} + {self.row} * {TILE} + {lanes}"
                f.store(place, values[output.node], output.node.dtype, self.live)
        return f.finish()

    def _identities(self, reductions: list[Node], shape: tuple[int, int]) -> Values:
        return {
            node: self.f.let(f"tl.broadcast_to({self._identity(node)}, {shape})")
            for node in reductions
        }

    def _identity(self, reduction: Node) -> str:
        return self.f.constant(const(IDENTITIES[reduction.op], reduction.dtype).node)

    def _pass(self, step: Pass) -> None:
        f, sums = self.f, self.sums
        peaks = self._identities([n for n in step.reductions if n.op == "row_max"], self.shape)
        if self.variant.depth:
            has_sums = len(peaks) < len(step.reductions)
            top = self.variant.depth - 1 if has_sums else sums.level
            totals = self._visit(step, peaks, top, "0", self.length)
        else:
            terms = self._block(step, peaks, "0", self.values)
            totals = {node: sums.fold(parts, node.dtype) for node, parts in terms.items()}
        for node, peak in peaks.items():
            self.values[node] = f.let(f"tl.reduce({peak}, 1, larger, keep_dims=True)")
        for node, total in totals.items():
            is_done = self.variant.in_segments
            self.values[node] = total if is_done else sums.across_lanes(total, node.dtype)

    def _visit(self, step: Pass, peaks: Values, level: int, begin: str, end: str) -> Values:
        """Walk the part of the rows that makes one sum of a level, and return those sums."""
        f, sums = self.f, self.sums
        reductions = [node for node in step.reductions if node not in peaks]
        totals = self._identities(reductions, (self.variant.rows, sums.lanes))
        span = self.variant.width if level == sums.level else TILE * RADIX**level
        with f.loop(begin, end, span) as start:
            if level == sums.level:
                terms = self._block(step, peaks, start, dict(self.values))
            else:
                stop = f.let(f"tl.minimum({start} + {span}, {end})")
                below = self._visit(step, peaks, level - 1, start, stop)
                terms = {node: [total] for node, total in below.items()}
            for node, total in totals.items():
                f.do(f"{total} = {sums.fold([total, *terms[node]], node.dtype)}")
        return totals

    def _block(
        self, step: Pass, peaks: Values, start: str, values: Values
    ) -> dict[Node, list[str]]:
        """Do a pass's work on one block, and return the tiles that it adds to each sum."""
        f, (_, width) = self.f, self.shape
        lanes = f.let(f"tl.arange(0, {width})[None, :]")
        count = f"tl.minimum({self.length} - {start}, {width}).to(tl.int32)"
        real = f.let(
            f"{lanes} < {multiple(count, self.variant.unit if self.variant.packed else 1)}"
        )
        mask = f.let(f"{self.live} & {real}")
        position = f.let(f"{start} + {lanes}.to(tl.int64)")
        for node in rows.walk(step.roots):
            if node in values:
                continue
            if node.op == "input":
                values[node] = f.load(self._place(node, position), node.dtype, mask)
            elif node.op == "index":
                values[node] = f.let(f"{position}.to(tl.int32)")
            else:
                values[node] = f.compute(node, values)
        for output in step.outputs:
            place = self._place(output, position)
            f.store(place, values[output.node], output.node.dtype, mask)
        terms = {}
        for node in step.reductions:
            x = f.let(f"tl.where({real}, {values[node.args[0]]}, {self._identity(node)})")
            if node in peaks:  # A NaN is never larger.
                f.do(f"{peaks[node]} = tl.where({x} > {peaks[node]}, {x}, {peaks[node]})")
            else:
                terms[node] = self.sums.terms(f"tl.broadcast_to({x}, {self.shape})", node.dtype)
        return terms
