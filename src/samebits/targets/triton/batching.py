"""Decides how a launch over rows is cut into blocks, and which words describe its rows.

length, inner   as in `graph.rows.Rows`
rows            how many rows there are
count.I.K       the length of the Kth axis, from the last, along which the rows of tensor I lie
stride.I.K      its stride, in elements
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from samebits.graph.kernel import Kernel, Output
from samebits.graph.node import Level, Node
from samebits.graph.rows import RADIX, Rows, depth
from samebits.targets.triton.stages import WARP

_SMALLEST_BLOCK = 1024
_MAX_ROWS = 128
_MAX_THREADS = 512
_VECTOR = 8
"""Elements in 128 bits of a half."""


class Variant(NamedTuple):
    """What code is specialised for. Lengths themselves are read when it runs."""

    rows: int
    width: int
    """A program works on a block of `rows` by `width` elements at a time."""
    depth: int
    """As `graph.rows.depth`, or 0 if rows fit a block and so stay in registers between passes."""
    packed: bool
    """Whether the elements of a row lie side by side."""
    across: bool
    """Whether the rows of a block do."""
    unit: int
    """Divides every length and stride. Above 1, every tensor begins at a multiple of 16 bytes."""
    axes: tuple[int, ...]
    """For each tensor, how many axes its rows lie along."""
    warps: int


class Batching(NamedTuple):
    """How some rows are run."""

    variant: Variant
    programs: int
    words: dict[str, int]


def tensors_of(kernel: Kernel) -> list[Node | Output]:
    """The inputs and outputs that have a value for each element."""
    slots: list[Node | Output] = [*kernel.streams, *kernel.element_outputs]
    return [slot for slot in slots if slot.level is Level.ELEMENT]


def batching(
    kernel: Kernel, shape: Rows, layouts: Sequence[list[tuple[int, int]] | None], aligned: bool
) -> Batching:
    """The batching for a lowered kernel.

    Args:
        kernel: As lowered.
        shape: Its rows.
        layouts: For each tensor that is not row-major, the (count, stride) of its rows' axes.
        aligned: Whether every tensor begins at a multiple of 16 bytes.
    """
    outer, length, inner = shape
    across, packed = inner >= WARP, inner == 1
    # A thread that holds as many elements as a sum has terms repeats no other thread's additions.
    a_thread = RADIX // (2 if any(n.dtype == "float64" for n in kernel.element_nodes) else 1)
    largest = a_thread * _MAX_THREADS
    width = 1 << (max(length, 1) - 1).bit_length()
    if width * (WARP if across else 1) > largest:
        width = largest // 2 // (WARP if across else 1)
    rows = max(WARP if across else 1, min(_MAX_ROWS, _SMALLEST_BLOCK // width))
    across = across and rows < 2 * inner

    dense = [(outer, length)] if packed else [(inner, 1), (outer, length * inner)]
    axes = [layout or dense for layout in layouts]
    words = {"rows": outer * inner, "length": length, "inner": inner}
    for i, layout in enumerate(axes):
        for k, (count, stride) in enumerate(layout):
            words |= {f"count.{i}.{k}": count, f"stride.{i}.{k}": stride}
    unit = 1
    if aligned and packed:
        unit = math.gcd(_VECTOR, length, *(stride for layout in axes for _, stride in layout))
    elif aligned and across:
        unit = math.gcd(_VECTOR, inner)

    levels = depth(length) if length > width else 0
    warps = max(rows, rows * width // a_thread) // WARP
    variant = Variant(rows, width, levels, packed, across, unit, tuple(map(len, axes)), warps)
    programs = outer * -(-inner // rows) if across else -(-outer * inner // rows)
    return Batching(variant, programs, words)
