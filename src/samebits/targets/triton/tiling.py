"""Decides how a product is cut into tiles, and which words describe where its elements lie.

first.G, size.G   the first position that it takes in the group of axes G, and how many
count.G.K         the length of the group's Kth axis, from the last
stride.V.G.K      that axis's stride in the view V, in elements
view.V            the address from which those strides count
"""

from __future__ import annotations

import math
from typing import NamedTuple

from samebits.arrays import dtypes
from samebits.targets.kinds import ADDEND, OUT, START, A, B, Group
from samebits.targets.triton.source import VECTOR_BYTES

BATCH, ROWS, COLUMNS, TERMS = range(4)
GROUPS_OF = {A: (TERMS, ROWS, BATCH), B: (COLUMNS, TERMS, BATCH)}
GROUPS_OF |= dict.fromkeys((OUT, START, ADDEND), (COLUMNS, ROWS, BATCH))
"""The groups along which each view varies."""


class Operand(NamedTuple):
    """The memory under a view."""

    dtype: str
    base: int
    """The number of the call's base address from which `offset` counts."""
    offset: int
    """In bytes."""
    aligned: bool
    """Whether the register under the view begins at a multiple of 16 bytes."""


class Contraction(NamedTuple):
    """A `Product` with its views resolved to addresses and strides."""

    operands: dict[int, Operand]
    groups: tuple[Group, ...]
    spans: tuple[range, ...]
    """The positions that it takes in each group."""
    dtype: str
    finishes: bool = False
    skips: int | None = None
    """The factor whose zeros leave a term out."""

    def transposed(self) -> Contraction:
        """The same chains, with the factors exchanged, and so the rows and the columns."""
        other, order = (B, A, OUT, START, ADDEND), (BATCH, COLUMNS, ROWS, TERMS)
        return self._replace(
            operands={other[view]: x for view, x in self.operands.items()},
            groups=tuple(
                tuple(
                    x._replace(strides=tuple(x.strides[v] for v in other)) for x in self.groups[i]
                )
                for i in order
            ),
            spans=tuple(self.spans[i] for i in order),
            skips=None if self.skips is None else other[self.skips],
        )

    def lane(self, view: int) -> int | None:
        """The group along which a view's elements lie side by side."""
        return next((i for i in GROUPS_OF[view] if self.groups[i][0].strides[view] == 1), None)


class Tile(NamedTuple):
    """The block that a program works on at a time. With several terms it is a dot, of batch 1."""

    batch: int
    rows: int
    columns: int
    terms: int
    warps: int
    stages: int = 1
    """How many steps' loads are under way at once."""


_SQUARES = Tile(1, 128, 128, 16, 8, 3), Tile(1, 64, 64, 16, 4, 3), Tile(1, 32, 32, 32, 4, 3)
_STRIPS = Tile(1, 1, 32, 64, 1, 4), Tile(1, 4, 32, 64, 1, 4), Tile(1, 16, 32, 64, 4, 4)
FEW_ROWS = _STRIPS[-1].rows
_PROGRAMS = 256
"""A tile is too large if it gives fewer programs than this."""
_FEW_TERMS, _SMALL_MATRIX, _MANY_MATRICES = 16, 64, 4096
_ELEMENTS = 1024


class Access(NamedTuple):
    """How a view is read or written."""

    view: int
    dtype: str
    lane: int | None
    unit: int
    """How many elements along the lane go as one vector."""


class Variant(NamedTuple):
    """What code is specialised for. Lengths and strides themselves are read when it runs."""

    tile: Tile
    accesses: tuple[Access, ...]
    axes: tuple[int, ...]
    """How many axes each group has."""
    places: str
    """The integer dtype in which a position in a group is split into an index for each axis."""
    dtype: str
    finishes: bool
    skips: int | None


def tile_for(product: Contraction) -> Tile:
    """The tile for a product, which `arranged` has turned so that any short side is the rows."""
    batch, rows, columns, terms = map(len, product.spans)
    if (
        product.dtype == "float64"  # Its dot would run on tensor cores.
        or terms < (_FEW_TERMS if rows <= FEW_ROWS else 1)
        or (rows * columns <= _SMALL_MATRIX and batch >= _MANY_MATRICES)
    ):
        high = _covering(rows, 8 if terms else 16)
        wide = _covering(columns, 256 if terms else _ELEMENTS // high)
        return Tile(_covering(batch, max(1, _ELEMENTS // (high * wide))), high, wide, 1, 4)
    if rows <= FEW_ROWS:
        return next(tile for tile in _STRIPS if rows <= tile.rows)
    fitting = (
        tile
        for tile in _SQUARES
        if 2 * min(rows, columns) > tile.rows and _programs(product, tile) >= _PROGRAMS
    )
    return next(fitting, _SQUARES[-1])


def _covering(length: int, most: int) -> int:
    """The least power of four that is no less than `length`, or else `most`."""
    return min(most, 4 ** (((length - 1).bit_length() + 1) // 2))


def _programs(product: Contraction, tile: Tile) -> int:
    return math.prod(-(-len(product.spans[i]) // tile[i]) for i in (BATCH, ROWS, COLUMNS))


class Tiling(NamedTuple):
    """How a product is run."""

    variant: Variant
    programs: int
    words: dict[str, int]


def tiling(product: Contraction) -> Tiling:
    """The tiling for a product that has elements."""
    tile, words = tile_for(product), dict[str, int]()
    for i, (group, span) in enumerate(zip(product.groups, product.spans, strict=True)):
        words |= {f"first.{i}": span.start, f"size.{i}": len(span)}
        for k, (count, strides) in enumerate(group):
            words[f"count.{i}.{k}"] = count
            words |= {f"stride.{view}.{i}.{k}": x for view, x in enumerate(strides)}
    accesses = tuple(_access(product, view) for view in sorted(product.operands))
    axes = tuple(map(len, product.groups))
    ends = (x.stop + _ELEMENTS for x, count in zip(product.spans, axes, strict=True) if count > 1)
    places = "int32" if max(ends, default=0) < 2**31 else "int64"
    variant = Variant(tile, accesses, axes, places, product.dtype, product.finishes, product.skips)
    return Tiling(variant, _programs(product, tile), words)


def _access(product: Contraction, view: int) -> Access:
    (dtype, _, offset, aligned), lane = product.operands[view], product.lane(view)
    if lane is None or not aligned or offset % VECTOR_BYTES:
        return Access(view, dtype, lane, 1)
    (first, *rest), span = product.groups[lane], product.spans[lane]
    others = [run for i in GROUPS_OF[view] if i != lane for run in product.groups[i]]
    numbers = [span.start, span.stop, *(run.strides[view] for run in rest + others)]
    numbers += [first.length] if rest else []
    unit = VECTOR_BYTES // dtypes.itemsize(dtype)
    return Access(view, dtype, lane, 1 if any(x % unit for x in numbers) else unit)
