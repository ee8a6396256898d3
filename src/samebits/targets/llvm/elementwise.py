"""The code for a kernel's pass over the elements of a leaf."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import NamedTuple

from samebits.arrays import dtypes
from samebits.graph.kernel import Kernel, Output
from samebits.graph.node import BLOCK, CALL_REDUCTIONS, Level, Node
from samebits.targets.llvm.ir import Cell, Local, Routine, element_of, literal
from samebits.targets.llvm.stages import Columns, Stage, load_carried
from samebits.targets.llvm.tiles import Halves, Tiling
from samebits.targets.machine import Machine


class _Buffer(NamedTuple):
    """An array that the loop reads or writes."""

    column: int
    level: Level
    dtype: str
    written: bool

    def size(self, f: Routine, elements: Local) -> Local:
        """The bytes that it holds for the first `elements` elements of the leaf."""
        if self.level is Level.GROUP:
            elements = f.op("udiv", f.op("add", elements, BLOCK - 1), BLOCK)
        return f.op("mul", elements, dtypes.itemsize(self.dtype))


def element_stage(kernel: Kernel, machine: Machine) -> list[Routine]:
    """A stage named "elements" that handles a range of one leaf, and the loop that it calls."""
    blocked = any(node.level is Level.GROUP for node in kernel.element_nodes)
    gains = any(node.op == "index" or node.dtype == "bfloat16" for node in kernel.element_nodes)
    # An activation of halves is one long chain of operations. Four at once keep the CPU busy.
    has_halves = any(node.dtype in dtypes.HALVES for node in kernel.streams)
    is_chain = (
        has_halves and not kernel.guard and len(kernel.element_nodes) > 16 * len(kernel.tensors)
    )
    tiling = Tiling(
        BLOCK // 2 if blocked else machine.lanes * (1 + is_chain),
        gains and sys.byteorder == "little",
    )
    columns = Columns(kernel)
    buffers = [_Buffer(columns.of_input(n), n.level, n.dtype, False) for n in kernel.streams]
    buffers += [
        _Buffer(columns.of_output(o), o.level, o.node.dtype, True) for o in kernel.element_outputs
    ]
    return [_driver(kernel, tiling, buffers), _tile_loop(kernel, tiling, buffers, machine)]


def _driver(kernel: Kernel, tiling: Tiling, buffers: list[_Buffer]) -> Routine:
    f = Stage("elements", kernel)
    scratch, table = f.scratch(), f.stack(8 * len(buffers))
    pointers = [f.pointer(buffer.column) for buffer in buffers]
    arrays = [i for i, buffer in enumerate(buffers) if buffer.level > Level.LEAF]
    active = load_carried(f, kernel, scratch)[kernel.guard] if kernel.guard else literal(1, "i1")

    with f.when(f.op("xor", active, 1)):
        for i in arrays:
            if buffers[i].written:
                _keep(f, buffers[i], pointers[i])

    with f.when(active):
        for i, pointer in enumerate(pointers):
            f.store(pointer, f.at(table, i, 8))
        first, last = (f.op("udiv", x, tiling.size) for x in (f.begin, f.end))
        f.do(f"call void @tiles({table}, {scratch}, {first}, {last}, {literal(tiling.size)})")

        # A last, partial tile goes through the stack, so no vector reaches past an array.
        whole = f.op("mul", last, tiling.size)
        rest = f.op("sub", f.end, whole)
        with f.when(f.op("icmp ne", rest, 0)):
            copies = []
            for i in arrays:
                room = tiling.size * dtypes.itemsize(buffers[i].dtype)
                spare, offset = f.stack(room), buffers[i].size(f, whole)
                place, size = f.at(pointers[i], offset), buffers[i].size(f, rest)
                f.store(f.at(spare, f.op("sub", literal(0), offset)), f.at(table, i, 8))
                if buffers[i].written:
                    copies.append((place, spare, size))
                else:
                    f.clear(spare, literal(room))
                    f.copy(spare, place, size)
            f.do(f"call void @tiles({table}, {scratch}, {last}, {f.op('add', last, 1)}, {rest})")
            for copy in copies:
                f.copy(*copy)
    return f


def _keep(f: Stage, buffer: _Buffer, new: Local) -> None:
    """Give an output what its slot held, or zeros if it held nothing."""
    old, offset = f.pointer(buffer.column - 1), buffer.size(f, f.begin)
    size = f.op("sub", buffer.size(f, f.end), offset)
    fresh = f.op("icmp eq", old, Local("ptr", 0, "null"))
    with f.when(fresh):
        f.clear(f.at(new, offset), size)
    with f.when(f.op("and", f.op("xor", fresh, 1), f.op("icmp ne", old, new))):
        f.copy(f.at(new, offset), f.at(old, offset), size)


def _tile_loop(kernel: Kernel, tiling: Tiling, buffers: list[_Buffer], machine: Machine) -> Routine:
    """Handles tiles `first` to `last`. Only the first `valid` elements of each are real."""
    types = {"table": "ptr", "scratch": "ptr", "first": "i64", "last": "i64", "valid": "i64"}
    f, lanes = Routine("tiles", types, internal=True), tiling.lanes
    table, scratch, first, last, valid = f.parameters
    pointers = [f.word(table, i, "ptr") for i in range(len(buffers))]
    sources = dict(zip(kernel.streams, pointers, strict=False))
    targets = dict(zip(kernel.element_outputs, pointers[len(sources) :], strict=True))
    scalars = load_carried(f, kernel, scratch)
    vectors: dict[Node, Halves] = {}
    sums = {o: f.variable(literal(0, "i32", lanes)) for o in targets if o.accumulates}
    totals = {o: f.variable(literal(0, "i64", lanes)) for o in sums if o.node.op == "total"}

    def scalar(node: Node) -> Local:
        return f.constant(node, 0) if node.op == "const" else scalars[node]

    def halves(node: Node) -> Halves:
        if node not in vectors:
            x = f.constant(node, lanes) if node.op == "const" else f.splat(scalar(node), lanes)
            vectors[node] = x, x
        return vectors[node]

    def real_halves(node: Node) -> list[Local]:
        zero = literal(0, "i32", lanes)
        return [f.select(tiling.below(f, valid, h), halves(node)[h], zero) for h in (0, 1)]

    with _each_tile(f, first, last, [(sums[o], totals[o]) for o in totals]) as tile:

        def place(pointer: Local, level: Level, dtype: str) -> Local:
            count = tiling.size if level is Level.ELEMENT else 1
            return f.at(pointer, tile, count * dtypes.itemsize(dtype))

        for node in kernel.element_nodes:
            if node.level <= Level.LEAF or node.op in CALL_REDUCTIONS:
                continue
            if node.op == "input" and node.level is Level.ELEMENT:
                pointer = place(sources[node], node.level, node.dtype)
                tiling.prefetch(f, pointer, node.dtype, ahead=_ahead(machine, len(sources)))
                vectors[node] = tiling.load(f, pointer, node.dtype)
            elif node.op == "input":
                pointer = place(sources[node], node.level, node.dtype)
                scalars[node] = f.load(pointer, element_of(node.dtype))
            elif node.op == "index":
                vectors[node] = tiling.index(f, tile, 0), tiling.index(f, tile, 1)
            elif node.op == "block_max":
                larger = f.intrinsic("smax", *real_halves(node.args[0]))
                scalars[node] = f.intrinsic("vector.reduce.smax", larger, lanes=0)
            elif node.level is Level.GROUP:
                scalars[node] = f.compute(node, [scalar(arg) for arg in node.args])
            else:
                even, odd = (f.compute(node, [halves(a)[h] for a in node.args]) for h in (0, 1))
                vectors[node] = even, odd

        for output, pointer in targets.items():  # All reads come first: an output may be an input.
            node = output.node
            if node.op == "peak":
                larger = f.intrinsic("smax", *real_halves(node.args[0]))
                sums[output].set(f.intrinsic("smax", sums[output].get(), larger))
            elif node.op == "total":
                sums[output].set(
                    f.op("add", sums[output].get(), f.op("add", *real_halves(node.args[0])))
                )
            elif output.level is Level.GROUP:
                f.store(scalar(node), place(pointer, output.level, node.dtype))
            else:
                tiling.store(f, halves(node), place(pointer, output.level, node.dtype), node.dtype)

    for output, partial in (sums | totals).items():
        _publish(f, output, partial, targets[output])
    return f


def _ahead(machine: Machine, streams: int) -> int:
    """How many bytes ahead to prefetch. Zen 3 loses up to a sixth of its speed by looking far."""
    few, many = (512, 1024) if machine.cpu == "znver3" else (4096, 2048)
    return few if streams < 3 else many


@contextlib.contextmanager
def _each_tile(
    f: Routine, first: Local, last: Local, sums: list[tuple[Cell, Cell]]
) -> Iterator[Local]:
    """A loop over tiles. It adds each 32-bit sum to its 64-bit total before it can wrap."""
    run = 2**32 // (2 * 2**24) if sums else 2**62
    with f.loop(first, last, run) as start:
        with f.loop(start, f.intrinsic("smin", f.op("add", start, run), last)) as tile:
            yield tile
        for narrow, wide in sums:
            wide.set(f.op("add", wide.get(), f.cast("zext", narrow.get(), "i64")))
            narrow.set(narrow.like)


def _publish(f: Routine, output: Output, partial: Cell, target: Local) -> None:
    """Add this thread's share of a reduction to its slot, atomically. Integers need no order."""
    if output.node.op == "peak":
        peak = f.intrinsic("vector.reduce.smax", partial.get(), lanes=0)
        f.let("i32", 0, f"atomicrmw max {target}, {peak} monotonic")
        return
    total = f.intrinsic("vector.reduce.add", partial.get(), lanes=0)
    low, high = f.cast("trunc", total, "i32"), f.cast("trunc", f.op("lshr", total, 32), "i32")
    before = f.let("i32", 0, f"atomicrmw add {target}, {low} monotonic")
    carry = f.cast("zext", f.op("icmp ult", f.op("add", before, low), low), "i32")
    f.let("i32", 0, f"atomicrmw add {f.at(target, 4)}, {f.op('add', high, carry)} monotonic")
