"""Decides how a product is turned, packed and cut into work. None of it changes a bit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from samebits.arrays import dtypes
from samebits.targets.kinds import OUT, A, B, Group, Layout, Product, Run, size_of
from samebits.targets.llvm.chains import BAND, DEPTH, PITCH, Tile
from samebits.targets.llvm.panels import Job, Mover, Way, lanes_of
from samebits.targets.llvm.products import SLACK, TABLES, Record
from samebits.targets.llvm.streams import Stream
from samebits.targets.machine import Machine

_CYCLES_A_CHUNK = 100_000
"""Less work than this is not worth waking another thread."""
_MOST_ROWS = 22 * BAND
_TERMS = 256
_RIGHT = 1 << 19
_STREAMED = 1 << 12


class Blocking(NamedTuple):
    """How a product is run."""

    order: Sequence[int]
    """Which of its views is each of those of `layout`, where the factors may have changed sides."""
    layout: Layout
    movers: Sequence[Mover | Stream | None]
    tiles: Sequence[Tile]
    record: Record[int]
    """Without the offsets of its tables."""
    units: int
    units_a_chunk: int
    workspace: int


def blocking(
    product: Product, layout: Layout, stored: Sequence[str | None], machine: Machine, threads: int
) -> Blocking:
    """The blocking for a product whose views have these dtypes."""
    wide, terms = product.dtype, len(product.terms)
    size, itemsize = lanes_of(machine, wide), dtypes.itemsize(wide)
    ways = [_Ways(x, terms, size, machine) for x in (layout, _transposed(layout))]
    is_turned = ways[1].cycles < ways[0].cycles
    how, order = ways[is_turned], (B, A, 2, 3, 4) if is_turned else (A, B, 2, 3, 4)
    batch, rows, columns = map(size_of, how.layout[1:4])

    jobs = Job.LOAD, Job.LOAD, Job.FINISH if product.finishes else Job.STORE, Job.LOAD, Job.ADD
    movers: list[Mover | Stream | None] = [
        Mover(job, way, dtype, wide) if (dtype := stored[view]) else None
        for job, way, view in zip(jobs, how.ways, order, strict=True)
    ]
    skips = ("right" if is_turned else "left") * product.skips
    widths = range(1, min(how.vectors, -(-columns // size)) + 1)
    tiles = [Tile(how.rows, width, wide, how.by_rows, skips) for width in widths]

    if how.streams and isinstance(right_mover := movers[B], Mover):
        movers[B] = Stream(right_mover, tiles[0])
        most = size if right_mover.way is Way.ACROSS else _STREAMED
        term_block, column_block = _even(terms, DEPTH, 16), _even(columns, most, size)
    else:
        term_block = _even(terms, _TERMS, 16)
        most = _RIGHT * machine.lanes // 16 // (max(term_block, 128) * itemsize)
        column_block = _even(columns, most, size * how.vectors)
    tiles, height = ([], how.rows) if how.streams else (tiles * bool(terms), BAND)
    row_block = _even(rows, _MOST_ROWS, BAND)
    wanted = min(threads, max(1, int(batch * how.cycles // _CYCLES_A_CHUNK)))
    row_block, column_block = _shared(batch, rows, row_block, columns, column_block, wanted, size)
    blocks = -(-rows // row_block) * -(-columns // column_block)
    batch_block = min(batch, 256, max(1, int(_CYCLES_A_CHUNK * blocks // how.cycles)))
    units = blocks * -(-batch // batch_block)
    units_a_chunk = max(1, int(_CYCLES_A_CHUNK * units // (batch * how.cycles)))

    groups, vector = -(-column_block // size), size * itemsize
    table_size = 8 * _up(max(batch_block, row_block, column_block, term_block) + SLACK, 8)
    group_step, band = (
        (term_block + size | 1) * vector * (not how.streams),
        (groups * height + size) * vector,
    )
    left = table_size * len(TABLES)
    right = left + _up((BAND + size) * PITCH * itemsize, 64)
    sums, band_step = right + _up(groups * group_step, 64), band * (terms > term_block)
    record = Record(
        *[0] * 6,
        *(batch, rows, columns, product.terms.start, terms),
        *(batch_block, row_block, column_block, term_block, how.rows, how.vectors, how.by_rows),
        *(how.streams, table_size, left, right, group_step, sums, height * vector, band_step),
    )
    workspace = _up(sums + band + band_step * (-(-row_block // BAND) - 1), 64)
    chunk = units if wanted == 1 else units_a_chunk
    return Blocking(order, how.layout, movers, tiles, record, units, chunk, workspace)


class _Ways:
    """The tile and the movers for a layout, with a guess at the cycles that an item takes."""

    def __init__(self, layout: Layout, terms: int, size: int, machine: Machine) -> None:
        self.layout, rows, columns = layout, size_of(layout.rows), size_of(layout.columns)
        tallest, self.vectors = (8, 3) if machine.registers == 32 else (4, 3)
        self.rows = min(tallest, 1 << (rows - 1).bit_length())
        by_rows = _way(A, layout.rows, layout.terms, size, transposes=False)
        by_terms = _way(A, layout.terms, layout.rows, size, transposes=False)
        self.by_rows = by_rows[0] <= by_terms[0]
        moves = [by_rows if self.by_rows else by_terms, _way(B, layout.terms, layout.columns, size)]
        moves += [_way(view, layout.rows, layout.columns, size) for view in (OUT, 3, 4)]
        self.ways = [way for _, way in moves]
        self.streams = rows <= tallest and self.ways[B] is not Way.APART
        groups = -(-columns // size)
        tiles = -(-rows // self.rows) * -(-groups // self.vectors)
        steps = max(_up(rows, self.rows) * groups / 2, 4 * tiles)  # Each waits for the one before.
        packing = (moves[A][0] + moves[B][0]) * terms / max(1, size_of(layout.terms))
        self.cycles = 200 + steps * terms + packing + moves[OUT][0]


def _way(
    view: int, lines: Group, lanes: Group, size: int, transposes: bool = True
) -> tuple[float, Way]:
    """The best way to move a block, and its cycles."""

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


def _shared(
    batch: int, rows: int, row_block: int, columns: int, column_block: int, threads: int, size: int
) -> tuple[int, int]:
    """Smaller blocks, if those leave threads idle for less long than their packing takes."""

    def cycles(blocks: tuple[int, int]) -> float:
        height, width = blocks
        units = batch * -(-rows // height) * -(-columns // width)
        return -(-units // threads) * (height * width / 2 + 12 * (height + width))

    def smaller(whole: int, block: int, unit: int) -> list[int]:
        count = -(-whole // block)
        return [
            block,
            *(min(block, _up(-(-whole // (count + i)), unit)) for i in range(1, threads)),
        ]

    heights, widths = smaller(rows, row_block, 8), smaller(columns, column_block, size)
    return min(((height, width) for height in heights for width in widths), key=cycles)


def _even(whole: int, most: int, unit: int) -> int:
    """The size of blocks of about `most` that cut `whole` evenly."""
    return max(1, min(whole, _up(-(-whole // max(1, -(-whole // most))), unit)))


def _up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
