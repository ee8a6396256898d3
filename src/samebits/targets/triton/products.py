"""The code for a product. Each program takes one tile of the result through all the terms.

A dot of float32 with the precision "ieee" is a chain: it adds each term in turn to the sums that it
is given, with a fused multiply-add. Any other dot would run on tensor cores.
"""

from __future__ import annotations

import functools

from samebits.graph import chains
from samebits.targets.kinds import ADDEND, OUT, START, A, B
from samebits.targets.triton.lowering import lowered
from samebits.targets.triton.source import Routine, Source, multiple, pointer
from samebits.targets.triton.tiling import BATCH, COLUMNS, GROUPS_OF, ROWS, TERMS, Variant


@functools.lru_cache(maxsize=512)
def product_stage(variant: Variant) -> Source:
    """The kernel, which asks for the words that `tiling` lists."""
    return _Writer(variant).write()


class _Writer:
    def __init__(self, variant: Variant) -> None:
        self.variant, tile = variant, variant.tile
        self.f = f = Routine("product", tile.warps, tile.stages)
        self.accesses = {access.view: access for access in variant.accesses}
        self.shape = tile[ROWS if tile.batch == 1 else BATCH : TERMS]
        self.places: dict[int, str] = {}
        """The tile's positions in each group, counted from the first that the product takes."""
        program = f.let("tl.program_id(0).to(tl.int64)")
        for group in (COLUMNS, ROWS, BATCH):
            number = program
            if group != BATCH:
                count = f.let(f"({f.parameter(f'size.{group}')} - 1) // {tile[group]} + 1")
                number, program = f.let(f"{program} % {count}"), f.let(f"{program} // {count}")
            is_flat = group == BATCH and tile.batch == 1
            lanes = "0" if is_flat else self._lanes(tile[group], group)
            self.places[group] = f.let(f"{number} * {tile[group]} + {lanes}")

    def _lanes(self, count: int, along: int) -> str:
        axes = [":" if i == along else "None" for i in (BATCH, ROWS, COLUMNS)]
        return f"tl.arange(0, {count})[{', '.join(axes[-len(self.shape) :])}]"

    def write(self) -> Source:
        f, variant = self.f, self.variant
        sums = self._start()
        if A in self.accesses and variant.tile.terms == 1:
            self._term_by_term(sums)
        elif A in self.accesses:
            self._dots(sums)
            if variant.skips is not None:  # Skipping zeros matters only if a sum has become NaN.
                with f.block(f"if tl.reduce(({sums} != {sums}).to(tl.int32), None, larger) != 0"):
                    f.do(f"{sums} = {self._start()}")
                    self._term_by_term(sums)
        if ADDEND in self.accesses:  # Triton would fold it into a dot that was not in a loop.
            sums = f.let(f"{sums} + {self._read(ADDEND)}")
        stored = self.accesses[OUT].dtype
        result = f.inline(lowered(chains.narrowing(variant.dtype, stored, variant.finishes)), sums)
        if self.accesses.keys() & {START, ADDEND}:
            f.do("tl.debug_barrier()")  # Several threads may read a sum that one overwrites.
        place, mask = self._locate(OUT, self.places)
        f.store(place, result, stored, mask)
        return f.source()

    def _start(self) -> str:
        if START in self.accesses:
            return self.f.let(self._read(START))
        return self.f.let(f"tl.full({self.shape}, 0, tl.{self.variant.dtype})")

    def _dots(self, sums: str) -> None:
        f, step = self.f, self.variant.tile.terms
        with f.loop("0", f.parameter(f"size.{TERMS}"), step) as first:
            a = self._read(A, f.let(f"{first} + {self._lanes(step, COLUMNS)}"))
            b = self._read(B, f.let(f"{first} + {self._lanes(step, ROWS)}"))
            f.do(f'{sums} = dot({a}, {b}, {sums}, input_precision="ieee")')

    def _term_by_term(self, sums: str) -> None:
        f, skips = self.f, self.variant.skips
        with f.loop("0", f.parameter(f"size.{TERMS}"), 1) as term:
            x = {v: f.let(f"tl.broadcast_to({self._read(v, term)}, {self.shape})") for v in (A, B)}
            new = f"fused({x[A]}, {x[B]}, {sums})"
            new = new if skips is None else f"tl.where({x[skips]} == 0, {sums}, {new})"
            f.do(f"{sums} = {new}")

    def _read(self, view: int, terms: str = "") -> str:
        """A view's part of the tile, in the compute dtype. Past its edges it is zero."""
        place, mask = self._locate(view, self.places | {TERMS: terms})
        stored = self.accesses[view].dtype
        widening = lowered(chains.widening(stored, self.variant.dtype))
        return self.f.inline(widening, self.f.load(place, stored, mask))

    def _locate(self, view: int, places: dict[int, str]) -> tuple[str, str]:
        """Pointers to a view's elements at some positions, and a mask of those within bounds."""
        f, (_, dtype, lane, unit) = self.f, self.accesses[view]
        place, masks = pointer(f.parameter(f"view.{view}"), dtype, aligned=unit > 1), []
        for group in sorted(GROUPS_OF[view]):
            first, size = (
                multiple(f.parameter(f"{name}.{group}"), unit if group == lane else 1)
                for name in ("first", "size")
            )
            place += f" + {self._offset(view, group, f.let(f'{first} + {places[group]}'))}"
            if group != BATCH or self.variant.tile.batch > 1:
                masks.append(f"tl.where({places[group]} < {size}, True, False)")
        return f.let(place), f.let(" & ".join(masks))

    def _offset(self, view: int, group: int, number: str) -> str:
        """The offset in a view, in elements, of the position `number` of a group."""
        f, (_, _, lane, unit), index = self.f, self.accesses[view], self.variant.places
        parts, axes = [], self.variant.axes[group]
        for axis in range(axes):
            position, is_lane = number, group == lane and not axis
            if axis < axes - 1:
                count = f"{f.parameter(f'count.{group}.{axis}')}.to(tl.{index})"
                count = f.let(multiple(count, unit if is_lane else 1))
                whole = f.let(f"{number}.to(tl.{index})")
                position, number = f.let(f"{whole} % {count}"), f.let(f"{whole} // {count}")
            stride = 1 if is_lane else multiple(f.parameter(f"stride.{view}.{group}.{axis}"), unit)
            parts.append(f"{position}.to(tl.int64) * {stride}")
        return f.let(" + ".join(parts))
