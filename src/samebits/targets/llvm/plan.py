"""Turns a program into the tables that the native runtime follows."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from samebits.arrays.library import Shape
from samebits.arrays.memory import pack_addresses
from samebits.graph.kernel import Kernel
from samebits.graph.lowering import lower
from samebits.targets.kinds import Gather, Product, Scatter
from samebits.targets.llvm import indexed, ir, items, symmetry
from samebits.targets.llvm.across import Across
from samebits.targets.llvm.along import Along, Segments
from samebits.targets.llvm.batching import batching
from samebits.targets.llvm.blocking import add_product
from samebits.targets.llvm.elementwise import element_stage
from samebits.targets.llvm.rowwise import Variant
from samebits.targets.llvm.stacks import stacked, with_stacks
from samebits.targets.llvm.stages import Columns, scalar_stage
from samebits.targets.llvm.tables import CHUNK, Called, Compiled, Tables
from samebits.targets.machine import Machine
from samebits.targets.program import Each, Launch, Program
from samebits.targets.walks import Axes, walk_of, with_segments


def lowered(kernel: Kernel, machine: Machine) -> Kernel:
    """The kernel as it is compiled for a machine."""
    return lower(
        kernel, compiled=True, hardware_flush=machine.hardware_flush, native=machine.native
    )


def kernel_source(kernel: Kernel, machine: Machine, variant: Variant | None = None) -> str:
    """The module for a lowered kernel. One over rows needs a variant."""
    elements: list[ir.Routine] = []
    if variant:
        writer = Across if variant.across else Segments if variant.in_segments else Along
        elements = [writer(kernel, machine, variant).write()]
    elif kernel.element_outputs:
        elements = element_stage(kernel, machine)
    return ir.module(scalar_stage(kernel), *elements)


@functools.lru_cache(maxsize=256)
def _compile(kernel: Kernel, machine: Machine, variant: Variant | None) -> Compiled:
    return Compiled.of(kernel_source(kernel, machine, variant), machine)


class Plan:
    """A program for arrays that are row-major, or share one memory order within each leaf.

    `strides` has the exceptions: inputs whose rows are contiguous but lie apart or repeat, and
    those that only views reach. Products are blocked for so many `threads`, but any number can run
    them. The plan's `words` hold no address, so they serve every call with these shapes, and may be
    copied anywhere.
    """

    def __init__(
        self,
        program: Program,
        machine: Machine,
        *,
        in_place: bool,
        strides: Mapping[int, Shape] | None = None,
        threads: int = 1,
        called: dict[Called, int] | None = None,
    ) -> None:
        program = with_stacks(with_segments(program, strides or {}))
        self._picks, self.called = program.picks, {} if called is None else called
        """The number of each function that the stages call. A plan within another shares them."""
        tables = Tables(
            program, machine, strides or {}, program.returned(in_place), threads, self.called
        )
        for launch in program.launches:
            tables.needed = getattr(launch, "needed", None)
            match launch:
                case Launch():
                    _add_kernel(tables, launch)
                case Product():
                    for part in symmetry.in_parts(launch):
                        add_product(tables, part)
                case Gather() | Scatter():
                    indexed.add_stages(tables, launch)
                case Each():
                    _add_each(tables, launch)
        self.words, self.memory = tables.finish()
        self.chunks, self.address = tables.chunks, int(self.words.ctypes.data)
        self.functions = pack_addresses([x.code.address(name) for x, name in self.called])

    def pack(self, numbers: Sequence[Any]) -> Sequence[bytes]:
        """A call's numbers as the two arrays that the runtime takes."""
        if not numbers:
            return b"", b""
        return [
            struct.pack(f"{len(picks)}{code}", *[numbers[i] for i in picks])
            for code, picks in zip("fd", self._picks.values(), strict=True)
        ]


def _add_kernel(tables: Tables, launch: Launch) -> None:
    kernel = lowered(launch.kernel, tables.machine)
    geometries, rows = [0] * len(launch.ranks), None
    if launch.rows:
        walk = stacked(walk_of(tables.program, launch, kernel, tables.strides), kernel, launch)
        rows = batching(kernel, walk, launch, CHUNK)
        axes = [_add_walk(tables, axes) for x in walk.tensors for axes in (x.outer, x.positions)]
        geometries = [tables.add([*rows.geometry, *axes])]
        tables.need_workspace(rows.workspace)
    code = _compile(kernel, tables.machine, rows.variant if rows else None)

    columns: list[Sequence[int]] = [
        [tables.reserve(8 * len(kernel.carried)) for _ in launch.ranks],
        launch.ranks,
        geometries,
        *([tables.entry(r) for r in launch.slots[node.attr]] for node in kernel.inputs),
    ]
    for output in kernel.outputs:
        for find in (tables.entry, tables.place):
            columns.append([find(register) for register in launch.slots[output.slot]])
    records, stride = tables.add(list(zip(*columns, strict=True))), 8 * Columns(kernel).width

    if kernel.scalar_nodes:
        tables.stage((code, "scalars"), [(records, len(launch.ranks))], len(launch.ranks))
    if rows:
        tables.stage((code, "elements"), [(records, rows.units)], rows.units_a_chunk)
    elif kernel.element_outputs:
        sizes = [tables.program.specs[leaf[0]].size for leaf in launch.tensors]
        leaves = [(records + i * stride, size) for i, size in enumerate(sizes)]
        tables.stage((code, "elements"), leaves, CHUNK)


def _add_walk(tables: Tables, axes: Axes) -> int:
    return tables.add([len(axes), *(x % 2**64 for axis in axes for x in axis)])


def _add_each(tables: Tables, each: Each) -> None:
    """Threads take whole items if that keeps them busy. If not, they share the stages of each."""
    views, count = list(each.views.values()), math.prod(each.items.values())
    inner = Program([tables.program.specs[view.register] for view in views])
    own = [view.without(each.items)._replace(register=i) for i, view in enumerate(views)]
    each.body(inner, dict(zip(each.views, own, strict=True)), None)
    strides = {i: tables.steps(view.register) for i, view in enumerate(views)}
    are_enough = 4 * count >= 3 * (count + -count % tables.threads)
    threads = 1 if are_enough else tables.threads
    plan = Plan(
        inner, tables.machine, in_place=True, strides=strides, threads=threads, called=tables.called
    )
    threads = min(threads, plan.chunks)
    axes = [
        (length, *(view.stride(name, strides[i]) for i, view in enumerate(views)))
        for name, length in reversed(list(each.items.items()))
    ]
    entries = tables.add([tables.place(view.register) for view in views])
    record = items.Record(tables.add(plan.words), entries, tables.add_axes(axes), threads)
    tables.need_workspace(plan.memory)
    tables.chunks = max(tables.chunks, threads)
    tables.stage_of(items.Items(len(views)), record, count, 1 if are_enough else count)
