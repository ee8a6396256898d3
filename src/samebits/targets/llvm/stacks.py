"""Sums a weight's gradient in the launch that has the rows in its cache, not in a second one.

The tree of a sum over all rows begins by adding 16 rows that lie 32 apart, first to last. We call
those a stack. A thread takes whole stacks, and adds each one's terms to a row of a small array.
What is left of the tree is then the sum of that array's rows.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

from samebits.arrays import dtypes
from samebits.graph.kernel import Kernel, Output
from samebits.graph.node import Level, make, substitute
from samebits.graph.rows import RADIX, TILE, Rows
from samebits.graph.value import Value
from samebits.targets.program import Launch, Program
from samebits.targets.walks import Walk, cut

SPAN = TILE * RADIX
"""How many consecutive rows make up 32 interleaved stacks."""
_SMALL = 1 << 22
"""The stacks' sums may take so many bytes, or an eighth of what the largest tensor does."""


def with_stacks(whole: Program) -> Program:
    """The same program, with its first sum across rows fused into an earlier launch along them."""
    for first, second in _candidates(whole):
        assert first.rows
        fused, rest = _fuse(first.kernel, second.kernel, _needed(whole, first, second))
        shape = (-(-first.rows.count // SPAN) * TILE, first.rows.length)
        sums = [x for x in fused.outputs if x.slot not in first.slots]
        size = shape[0] * shape[1] * sum(dtypes.itemsize(x.node.dtype) for x in sums)
        tensors = [whole.specs[register] for register in first.tensors[0]]
        if size > max(_SMALL, *(x.size * dtypes.itemsize(x.dtype) // 8 for x in tensors)):
            continue
        program = whole.without_launches()
        stacks = {x.slot: [program.temporary(x.node.dtype, shape)] for x in sums}
        slots = {**first.slots, **second.slots, **stacks}
        for launch in whole.launches:
            if launch is first:
                launch = dataclasses.replace(first, kernel=fused, slots=slots, stacks=tuple(stacks))
            if launch is second:
                program.launch(rest, slots, rows=Rows(shape, (0,)))
            else:
                program.launches.append(launch)
        return program
    return whole


def _candidates(program: Program) -> Iterator[tuple[Launch, Launch]]:
    launches = [(x, x.rows) for x in program.kernels if x.rows and x.tensors[0]]
    if program.aliases or program.has_parts:  # Then values may share memory, or slots a name.
        return
    for i, (first, rows) in enumerate(launches):
        if rows.axes != (len(rows.shape) - 1,) or rows.count < SPAN or rows.length < TILE:
            continue
        for second, columns in launches[i + 1 :]:
            is_across = columns.shape == rows.shape and rows.axes[0] not in columns.axes
            if is_across and columns.length == rows.count:
                yield first, second


def _needed(program: Program, first: Launch, second: Launch) -> frozenset[str]:
    """The slots of the first launch that anything but the second reads."""
    others = [x for x in program.kernels if x is not first and x is not second]
    used = {r for x in others for column in x.slots.values() for r in column} | {*program.results}
    return frozenset(slot for slot, (register,) in first.slots.items() if register in used)


@functools.lru_cache(maxsize=64)
def _fuse(first: Kernel, second: Kernel, needed: frozenset[str]) -> tuple[Kernel, Kernel]:
    """`first` extended to add up the stacks of `second`'s sums, and the kernel that ends those.

    Both given kernels must name a register by the same slot.
    """
    sums, rest = cut(second)
    written = {output.slot: output.node for output in first.outputs}
    known = {node: written[node.attr] for node in sums.inputs if node.attr in written}
    outputs = [output for output in first.outputs if output.slot in needed]
    for output in sums.outputs:
        (term,) = substitute(output.node.args, known)
        old = make("input", term.dtype, (), output.slot, Level.ELEMENT)
        outputs.append(Output(output.slot, Level.ELEMENT, (Value(old) + Value(term)).node))
    return Kernel(tuple(outputs), over_rows=True), rest


def stacked(walk: Walk, kernel: Kernel, launch: Launch) -> Walk:
    """The walk, changed so that in the slots of `launch.stacks` a row addresses its stack's sum."""
    axes = [(TILE, walk.length), (RADIX, 0), (-(-walk.outer // SPAN), TILE * walk.length)]
    pairs = zip(walk.tensors, kernel.tensor_slots, strict=True)
    return walk._replace(
        tensors=[x._replace(outer=axes) if slot in launch.stacks else x for x, slot in pairs]
    )
