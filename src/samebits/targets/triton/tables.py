"""The code that gathers the rows of a table, and that adds rows back into it.

For a scatter the indices are sorted, as keys: an index in the high half of an int64, and its
position in the low half. The kernels ask for these words:

    table, indices, rows   the addresses of the launch's registers
    height, count, width   how many rows the table has, how many indices, and a row's length
    keys, merged           the addresses of the keys, and of where they go
    run                    the length of the runs of keys that are sorted already
    chain                  the most terms in a chain
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from samebits.arrays import dtypes
from samebits.graph import chains
from samebits.targets.triton.lowering import lowered
from samebits.targets.triton.source import VECTOR_BYTES, Routine, Source, multiple, pointer

WAYS, KEYS = 16, 32
"""How many runs are merged into one, and how many keys a program places."""
_WARPS, _ELEMENTS = 4, 1024
_AT_ONCE = 8
"""How many terms of a sum are loaded before the first is needed."""


class Patch(NamedTuple):
    """The part of an array of rows that a program writes."""

    rows: int
    width: int
    unit: int
    """Divides a row's length. Above 1, the table and the rows begin at a multiple of 16 bytes."""

    @staticmethod
    def of(width: int, dtype: str, aligned: bool) -> Patch:
        """The patch for rows of `width` elements. `dtype` is the narrower of the two arrays'."""
        lanes, unit = 8 if width <= 16 else 128, VECTOR_BYTES // dtypes.itemsize(dtype)
        return Patch(_ELEMENTS // lanes, lanes, unit if aligned and not width % unit else 1)

    def programs(self, rows: int, width: int) -> int:
        """How many patches cover an array."""
        return -(-rows // self.rows) * -(-width // self.width)


class _Mover(Routine):
    """A kernel that writes a patch of an array, whose number of rows is the word `rows`."""

    def __init__(self, name: str, patch: Patch, rows: str) -> None:
        super().__init__(name, _WARPS)
        self._aligned = patch.unit > 1
        self._width = width = self.let(multiple(self.parameter("width"), patch.unit))
        program = self.let("tl.program_id(0).to(tl.int64)")
        strips = self.let(f"({width} - 1) // {patch.width} + 1")
        down, across = (
            f"tl.arange(0, {patch.rows})[:, None]",
            f"tl.arange(0, {patch.width})[None, :]",
        )
        self.row = self.let(f"{program} // {strips} * {patch.rows} + {down}")
        self._column = self.let(f"{program} % {strips} * {patch.width} + {across}")
        self.live = self.let(f"{self.row} < {self.parameter(rows)}")

    def locate(self, array: str, dtype: str, row: str, live: str) -> tuple[str, str]:
        """Pointers to the patch's columns in some rows of an array, and which of them are real."""
        first = pointer(self.parameter(array), dtype, aligned=self._aligned)
        place = f"{first} + {row}.to(tl.int64) * {self._width} + {self._column}"
        return place, f"({live}) & ({self._column} < {self._width})"


@functools.lru_cache(maxsize=64)
def gather_stage(patch: Patch, dtype: str) -> Source:
    """Copies the bits of each index's row."""
    f, bits = _Mover("gather", patch, "count"), dtypes.FORMATS[dtype].integer
    index = f.load(f"{pointer(f.parameter('indices'), 'int32')} + {f.row}", "int32", f.live)
    place, mask = f.locate("table", bits, index, f"{f.live} & ({index} >= 0)")
    found = f.let(f"tl.load({place}, {mask}, -1)")
    place, mask = f.locate("rows", bits, f.row, f.live)
    f.store(place, found, bits, mask)
    return f.source()


def runs(count: int) -> list[int]:
    """The length of the runs before each merge that so many indices need."""
    return [WAYS**i for i in range(8) if WAYS**i < max(2, count)]


@functools.cache
def merge_stage(is_first: bool) -> Source:
    """One round of a merge sort, which joins `WAYS` runs. The first round makes the keys."""
    f = Routine("merge", _WARPS)
    count, run = f.parameter("count"), f.parameter("run")
    own = f.let(f"tl.program_id(0).to(tl.int64) * {KEYS} + tl.arange(0, {KEYS})[:, None]")
    live, start = f.let(f"{own} < {count}"), f.let(f"{own} - {own} % ({run} * {WAYS})")
    begin = f.let(f"tl.minimum({start} + tl.arange(0, {WAYS})[None, :] * {run}, {count})")
    key = _key(f, own, live, is_first)
    end = _bisect(f, key, begin, f"tl.minimum({begin} + {run}, {count})", run, is_first)
    smaller = f.let(f"tl.reduce({end} - {begin}, 1, plus, keep_dims=True)")
    f.store(f"{pointer(f.parameter('merged'), 'int64')} + {start} + {smaller}", key, "int64", live)
    return f.source()


@functools.lru_cache(maxsize=64)
def scatter_stage(patch: Patch, terms: str, wide: str, stored: str) -> Source:
    """Adds up the rows that the sorted keys list for each row of the table."""
    f = _Mover("scatter", patch, "height")
    count, zeros = f.parameter("count"), f"tl.full({patch[:2]}, 0, tl.{wide})"
    none = f.let(f"tl.full(({patch.rows}, 1), 0, tl.int64)")
    begin, end = (
        _bisect(f, f.let(f"({f.row} + {i}) << 32"), none, f"{none} + {count}", count)
        for i in (0, 1)
    )
    most, total = f.let(f"tl.reduce({end} - {begin}, None, larger)"), f.let(zeros)
    done = f.let("tl.full((), 0, tl.int64)")
    with f.block(f"while {done} < {most}"):
        stop, running = f.let(f"tl.minimum({done} + {f.parameter('chain')}, {most})"), f.let(zeros)
        last = f.let(f"tl.minimum({begin} + {stop}, {end})")
        with f.loop("0", f"{stop} - {done}", _AT_ONCE) as step:
            loaded = []
            for i in range(_AT_ONCE):
                at = f.let(f"{begin} + {done} + {step} + {i}")
                live = f.let(f"{at} < {last}")
                place, mask = f.locate("rows", terms, f"{_key(f, at, live)}.to(tl.int32)", live)
                loaded.append(f.load(place, terms, mask))
            for x in loaded:
                f.do(
                    f"{running} = {running} + {f.inline(lowered(chains.widening(terms, wide)), x)}"
                )
        f.do(f"{total} = {total} + {running}")
        f.do(f"{done} = {stop}")
    place, mask = f.locate("table", stored, f.row, f.live)
    f.store(place, f.inline(lowered(chains.narrowing(wide, stored, True)), total), stored, mask)
    return f.source()


def _key(f: Routine, at: str, live: str, from_indices: bool = False) -> str:
    if not from_indices:
        return f.load(f"{pointer(f.parameter('keys'), 'int64')} + {at}", "int64", live)
    index = f.load(f"{pointer(f.parameter('indices'), 'int32')} + {at}", "int32", live)
    return f.let(f"{index}.to(tl.int64) << 32 | {at}")


def _bisect(
    f: Routine, key: str, begin: str, end: str, most: str, from_indices: bool = False
) -> str:
    """The first position in each sorted run whose key is not below `key`. Runs are up to `most`."""
    low, high, left = f.let(begin), f.let(end), f.let(most)
    with f.block(f"while {left} > 0"):
        middle, is_open = f.let(f"({low} + {high}) >> 1"), f.let(f"{low} < {high}")
        is_smaller = f.let(f"{is_open} & ({_key(f, middle, is_open, from_indices)} < {key})")
        f.do(f"{low} = tl.where({is_smaller}, {middle} + 1, {low})")
        f.do(f"{high} = tl.where({is_smaller}, {high}, {middle})")
        f.do(f"{left} = {left} >> 1")
    return low
