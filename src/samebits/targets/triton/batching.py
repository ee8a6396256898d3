"""Decides how a launch over rows is cut into blocks, and which words describe its rows.

length, inner     as in `targets.walks.Walk`
rows              how many rows there are
count.I.rows.K    the length of the Kth axis, from the last, along which the rows of tensor I lie
stride.I.rows.K   its stride, in elements
                  Both are also there with `positions` for `rows`, for the axes along a row.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from samebits.graph.kernel import Kernel
from samebits.graph.rows import RADIX, depth
from samebits.targets.triton.stages import WARP
from samebits.targets.walks import SEGMENT, Walk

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
    """Whether the rows of a block lie side by side."""
    unit: int
    """Divides every length and stride. Above 1, every tensor begins at a multiple of 16 bytes."""
    axes: tuple[tuple[int, int], ...]
    """For each tensor, how many axes number its rows, and how many lie along a row."""
    lanes: tuple[int, ...]
    """For each tensor, its stride along a row if `packed`, and else from row to row."""
    in_segments: bool
    warps: int


class Batching(NamedTuple):
    """How some rows are run."""

    variant: Variant
    programs: int
    words: dict[str, int]


def batching(kernel: Kernel, walk: Walk, in_segments: bool, aligned: bool) -> Batching:
    """The batching for a lowered kernel. If `aligned`, tensors begin at multiples of 16 bytes."""
    outer, length, inner = walk.outer, SEGMENT if in_segments else walk.length, walk.inner
    across, packed = inner >= WARP, walk.along
    # A thread that holds as many elements as a sum has terms repeats no other thread's additions.
    a_thread = RADIX // (2 if any(n.dtype == "float64" for n in kernel.element_nodes) else 1)
    largest = a_thread * _MAX_THREADS
    width = 1 << (max(length, 1) - 1).bit_length()
    if width * (WARP if across else 1) > largest:
        width = largest // 2 // (WARP if across else 1)
    rows = max(WARP if across else 1, min(_MAX_ROWS, _SMALLEST_BLOCK // width))
    across = across and rows < 2 * inner

    words = {"rows": outer * inner, "length": walk.length, "inner": inner}
    counts, multiples = [], [walk.length if packed else inner]
    for i, tensor in enumerate(walk.tensors):
        side = [] if across or inner == 1 else [(inner, tensor.lane)]
        both = {"rows": side + tensor.outer, "positions": [] if packed else tensor.positions}
        counts.append((len(both["rows"]), len(both["positions"])))
        for kind, axes in both.items():
            for k, (count, stride) in enumerate(axes):
                words |= {f"count.{i}.{kind}.{k}": count, f"stride.{i}.{kind}.{k}": stride}
                multiples.append(stride * tensor.lane)
    unit = math.gcd(_VECTOR, *multiples) if aligned and (packed or across) else 1

    levels = depth(length) if length > width else 0
    warps = max(rows, rows * width // a_thread) // WARP
    lanes = tuple(tensor.lane for tensor in walk.tensors)
    variant = Variant(
        rows, width, levels, packed, across, unit, tuple(counts), lanes, in_segments, warps
    )
    programs = outer * -(-inner // rows) if across else -(-outer * inner // rows)
    return Batching(variant, programs, words)
