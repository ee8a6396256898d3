"""Decides how a product is oriented, packed and cut into work. None of it changes a bit."""

from __future__ import annotations

import itertools
import math
import operator
from typing import NamedTuple

from samebits.arrays import dtypes
from samebits.targets.kinds import ADDEND, OUT, START, A, B, Group, Layout, Product, Run, size_of
from samebits.targets.llvm.chains import BAND, Tile
from samebits.targets.llvm.panels import Job, Mover, Way, lanes_of
from samebits.targets.llvm.products import SLACK, TABLES, Driver, Record
from samebits.targets.llvm.stages import NOWHERE
from samebits.targets.llvm.streams import Stream
from samebits.targets.llvm.tables import Tables
from samebits.targets.machine import Machine

_CYCLES_A_CHUNK = 50_000
"""Less work than this is not worth waking another thread."""
_MOST_ROWS = 22 * BAND
_TERMS = 384
_RIGHT = 176 << 10
"""Floats in a panel of the right factor: most of a large L2 cache. Less means more packing."""
_STREAMED, _STREAM_SUMS = 1 << 12, 1 << 15
"""The most terms, and the most sums, in one block of a stream."""


def add_product(tables: Tables, product: Product) -> None:
    """Add a launch to a plan."""
    program, wide, terms = tables.program, product.dtype, len(product.terms)
    layout = product.layout(lambda register: program.strides(register, tables.strides))
    if not all(map(size_of, layout[1:4])):
        return
    plain, turned = (_Ways(x, terms, wide, tables.machine) for x in (layout, _transposed(layout)))
    how, (a, b, *sums) = min(plain, turned, key=lambda x: x.cycles), product.views
    views, side = ([a, b, *sums], "left") if how is plain else ([b, a, *sums], "right")
    stored = [view and program.specs[view.register].dtype for view in views]

    tile = Tile(how.rows, 1, wide, how.pitch, side * product.skips)
    jobs = Job.LOAD, Job.LOAD, Job.FINISH if product.finishes else Job.STORE, Job.LOAD, Job.ADD
    movers = [(NOWHERE, 0)] * len(views)
    for i, (view, dtype) in enumerate(zip(views, stored, strict=True)):
        if view and dtype:
            mover = Mover(jobs[i], how.ways[i], dtype, wide)
            part = Stream(mover, tile) if how.streams and i == B else mover
            movers[i] = tables.start(view), tables.number(part)
    widest = min(how.vectors, -(-size_of(how.layout.columns) // how.size))
    widths = range(1, widest + 1) if terms and not how.streams else ()
    tiles = [tables.number(tile._replace(vectors=width)) for width in widths]
    sizes = [dtypes.itemsize(dtype or wide) for dtype in stored]
    axes = [
        tables.add_axes([(n, *map(operator.mul, strides, sizes)) for n, strides in group])
        for group in how.layout[1:]
    ]

    blocks = _blocks(how, tables.machine, tables.threads)
    places, workspace = _places(how, blocks, dtypes.itemsize(wide))
    counts = *map(size_of, how.layout[1:4]), product.terms.start, terms
    shape = how.rows, how.vectors, how.pitch, how.streams
    record = [tables.add(movers), tables.add(tiles), *axes, *counts, *blocks, *shape, *places]
    units = math.prod(-(-count // block) for count, block in zip(counts[:3], blocks, strict=False))
    tables.need_workspace(workspace)
    chunk = max(1, int(_CYCLES_A_CHUNK * units // (counts[0] * how.cycles)))
    tables.stage_of(Driver(wide), Record._make(record), units, chunk)


class _Blocks(NamedTuple):
    batch: int
    rows: int
    columns: int
    terms: int


def _blocks(how: _Ways, machine: Machine, threads: int) -> _Blocks:
    batch, rows, columns = map(size_of, how.layout[1:4])
    if how.streams:
        depth = _even(how.terms, _STREAMED, 16)
        width = _even(columns, _STREAM_SUMS // how.rows, how.size)
    else:
        depth = _even(how.terms, _TERMS, 16)
        most = _RIGHT // max(depth, 128) * how.size
        width = _even(columns, most // machine.lanes, how.size * how.vectors)
    threads = min(threads, max(1, int(batch * how.cycles // _CYCLES_A_CHUNK)))

    def smaller(whole: int, block: int, unit: int) -> list[int]:
        counts = range(-(-whole // block), -(-whole // block) + threads)
        return [min(block, _up(-(-whole // count), unit)) for count in counts]

    def cycles(block: tuple[int, int]) -> float:
        """The estimated cost. Smaller blocks balance threads better, but need more packing."""
        units = batch * -(-rows // block[0]) * -(-columns // block[1])
        return -(-units // threads) * (math.prod(block) / 2 + 12 * sum(block))

    heights = smaller(rows, _even(rows, _MOST_ROWS, BAND), 8)
    widths = smaller(columns, width, how.size * (1 if how.streams else how.vectors))
    height, width = min(itertools.product(heights, widths), key=cycles)
    items = int(_CYCLES_A_CHUNK // how.cycles) if (height, width) == (rows, columns) else 1
    return _Blocks(max(1, min(batch, 256, items)), height, width, depth)


def _places(how: _Ways, blocks: _Blocks, itemsize: int) -> tuple[list[int], int]:
    """The last fields of a `Record`, which lay out the workspace, and the workspace's size.

    It has room to spare, since a mover may write a vector, or a square of them, too far.
    """
    groups, vector = -(-blocks.columns // how.size), how.size * itemsize
    height = how.rows if how.streams else BAND
    table_size = 8 * _up(max(blocks) + SLACK, 8)
    group_step = 0 if how.streams else (blocks.terms + how.size | 1) * vector
    band = (groups * height + how.size) * vector
    left = table_size * len(TABLES)
    floats = (
        BAND * _TERMS if how.pitch == 1 else (height + how.size * (not how.streams)) * how.pitch
    )
    right = left + _up(floats * itemsize, 64)
    sums, band_step = right + _up(groups * group_step, 64), band * (how.terms > blocks.terms)
    end = sums + band + band_step * ((blocks.rows - 1) // BAND)
    return [table_size, left, right, group_step, sums, height * vector, band_step], end


class _Ways:
    """The tile and the movers for a layout, and the estimated cycles for one item of the batch."""

    def __init__(self, layout: Layout, terms: int, wide: str, machine: Machine) -> None:
        self.terms, self.size = terms, (size := lanes_of(machine, wide))
        self.layout, rows, columns = layout, size_of(layout.rows), size_of(layout.columns)
        tallest, self.vectors = (8, 3) if machine.registers == 32 else (4, 3)
        self.rows = min(tallest, 1 << (rows - 1).bit_length())
        right = _way(B, layout.terms, layout.columns, size)
        self.streams = rows <= tallest and right[1] is not Way.APART
        groups = -(-columns // size)
        tiles = -(-rows // self.rows) * -(-groups // self.vectors)
        steps = max(_up(rows, self.rows) * groups / 2, 4 * tiles)  # 4 cycles: an FMA's latency.
        # In a panel packed by terms, a low tile would use little of each cache line that it reads.
        is_low = tallest < 8 and not self.streams
        by_rows = _way(A, layout.rows, layout.terms, size, transposes=is_low)
        cycles, way = _way(A, layout.terms, layout.rows, size, transposes=False)
        by_terms = cycles + is_low * steps * size_of(layout.terms) / 12, way
        left = by_rows if self.streams or by_rows[0] <= by_terms[0] else by_terms
        self.pitch = (_STREAMED if self.streams else _TERMS) + 16 if left is by_rows else 1
        sums = [_way(view, layout.rows, layout.columns, size) for view in (OUT, START, ADDEND)]
        moves = [left, right, *sums]
        self.ways = [way for _, way in moves]
        packing = (moves[A][0] + moves[B][0]) * terms / max(1, size_of(layout.terms))
        self.cycles = 200 + steps * terms + packing + moves[OUT][0]


def _way(
    view: int, lines: Group, lanes: Group, size: int, transposes: bool = True
) -> tuple[float, Way]:
    """The estimated cycles of the fastest way to move a block, and that way."""

    def vectors(group: Group, spacing: int) -> float:
        run = 1
        for length, strides in group:
            if strides[view] != run * spacing:
                break
            run *= length
        return size_of(group) / run * (-(-run // size) + (run % size > 0 and run < size_of(group)))

    count, groups = size_of(lines), -(-size_of(lanes) // size)
    cycles = {
        Way.ALONG: (2 * count + 10) * vectors(lanes, 1),
        Way.ALTERNATE: (4 * count + 10) * vectors(lanes, 2),
        Way.APART: 1.5 * size * count * groups,
        **({Way.ACROSS: 6 * size * groups * vectors(lines, 1)} if transposes else {}),
    }
    way = min(cycles, key=cycles.__getitem__)
    return cycles[way], way


def _transposed(layout: Layout) -> Layout:
    def swapped(group: Group) -> Group:
        return tuple(Run(length, (b, a, *rest)) for length, (a, b, *rest) in group)

    (a, b, *rest), batch, rows, columns, terms = layout
    return Layout((b, a, *rest), *map(swapped, (batch, columns, rows, terms)))


def _even(whole: int, most: int, unit: int) -> int:
    """The size of blocks of about `most` that cut `whole` evenly."""
    return max(1, min(whole, _up(-(-whole // max(1, -(-whole // most))), unit)))


def _up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
