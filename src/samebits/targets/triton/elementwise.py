"""The code for a kernel's pass over the elements of its leaves.

Each program takes one chunk of one leaf. Beside the words of any stage, it asks for:

    size    how many elements the leaf has
    first   the number of the leaf's first program
    chunk   how many elements a program takes, a multiple of `TILE` and at most `MAX_CHUNK`
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from samebits.graph.kernel import Kernel, Output
from samebits.graph.node import BLOCK, CALL_REDUCTIONS, Level, Node
from samebits.targets.triton.source import Source, Values, multiple, pointer
from samebits.targets.triton.stages import WARP, Stage

WARPS = 4
TILE = 8 * WARP * WARPS
"""Elements that a program works on at a time: eight a thread, which are 128 bits of a half."""
MAX_CHUNK = 16 * TILE
"""The most elements for a program: so few that no thread's share of a `total` overflows int32."""
_RAGGED_TILE = TILE // 2
_SPANS = {Level.ELEMENT: 1, Level.GROUP: BLOCK}


class _Tile(NamedTuple):
    """Some elements of a leaf. A kernel with blocks sees each block as a row."""

    shape: tuple[int, ...]
    start: str
    """The position of the first element in the leaf, as an int64."""
    lanes: dict[Level, str]
    """The positions of the elements and blocks in the tile."""
    masks: dict[Level, str]
    """Which elements and blocks lie within the leaf. Empty if all do."""

    def place(self, address: str, level: Level, dtype: str) -> str:
        """Pointers to its part of an array."""
        base = pointer(address, dtype, aligned=level is Level.ELEMENT and not self.masks)
        start = self.start if level is Level.ELEMENT else f"{self.start} // {BLOCK}"
        return f"{base} + ({start} + {self.lanes[level]})"

    def real(self, x: str) -> str:
        """`x`, an integer for each element, with 0 past the end of the leaf."""
        return f"tl.where({self.masks[Level.ELEMENT]}, {x}, 0)" if self.masks else x


@functools.lru_cache(maxsize=512)
def element_stage(kernel: Kernel, many: bool, moves: bool) -> Source:
    """The stage for a lowered kernel. If it `moves`, an output's new place is not its old one."""
    return _Writer(kernel, many, moves).write()


class _Writer:
    def __init__(self, kernel: Kernel, many: bool, moves: bool) -> None:
        self.kernel, self.moves = kernel, moves
        self.f = f = Stage("elements", kernel, WARPS, many=many)
        program = f.let("tl.program_id(0).to(tl.int64)")
        if many:
            self._find_leaf(program)
            program = f.let(f"{program} - {f.word('first')}")
        chunk = f.parameter("chunk")
        self.begin = f.let(f"{program} * {chunk}")
        self.end = f.let(f"tl.minimum({self.begin} + {chunk}, {f.word('size')})")
        self.stored = [o for o in kernel.element_outputs if not o.accumulates]
        self.addresses: dict[Node | Output, str] = {n: f.address(n) for n in kernel.streams}
        in_place = {} if moves else {node.attr: self.addresses[node] for node in kernel.streams}
        self.addresses |= {o: in_place.get(o.slot) or f.address(o) for o in self.stored}
        levels = [x.level for x in self.addresses] + [node.level for node in kernel.element_nodes]
        self.blocked = Level.GROUP in levels
        self.given = f.given()

    def _find_leaf(self, program: str) -> None:
        """Bisect for the last leaf that starts at or before a program. That leaf is not empty."""
        f = self.f
        low, high = f.let("tl.full((), 0, tl.int64)"), f.let(f.parameter("leaves"))
        with f.block(f"while {high} - {low} > 1"):
            f.leaf = f.let(f"({low} + {high}) >> 1")
            started = f.let(f"{f.word('first')} <= {program}")
            f.do(f"{low} = tl.where({started}, {f.leaf}, {low})")
            f.do(f"{high} = tl.where({started}, {high}, {f.leaf})")
        f.leaf = low

    def write(self) -> Source:
        f, guard = self.f, self.kernel.guard
        if guard is None:
            self._work()
            return f.finish()
        with f.block(f"if {self.given[guard]}"):
            self._work()
        if self.moves and self.stored:
            with f.block("else"):
                self._keep()
        return f.finish()

    def _work(self) -> None:
        """Whole tiles of aligned arrays go through vectors, and the rest element by element."""
        f = self.f
        bits = " | ".join({a: None for x, a in self.addresses.items() if x.level is Level.ELEMENT})
        middle = f.let(f"tl.where(({bits}) & 15 == 0, {multiple(self.end, TILE)}, {self.begin})")
        shares = [
            self._walk(self.begin, middle, whole=True),
            self._walk(middle, self.end, whole=False),
        ]
        for output in shares[0]:
            self._publish(output, *(share[output] for share in shares))

    def _shape(self, size: int) -> tuple[int, ...]:
        return (size // BLOCK, BLOCK) if self.blocked else (size,)

    def _tile(self, start: str, *, whole: bool) -> _Tile:
        f, size = self.f, TILE if whole else _RAGGED_TILE
        if self.blocked:
            blocks = f.let(f"tl.arange(0, {size // BLOCK})[:, None]")
            elements = f.let(f"{blocks} * {BLOCK} + tl.arange(0, {BLOCK})[None, :]")
            lanes = {Level.ELEMENT: elements, Level.GROUP: blocks}
        else:
            lanes = {Level.ELEMENT: f.let(f"tl.arange(0, {size})")}
        count = f"({self.end} - {start}).to(tl.int32)"
        masks = (
            {} if whole else {k: f.let(f"{x} * {_SPANS[k]} < {count}") for k, x in lanes.items()}
        )
        return _Tile(self._shape(size), start, lanes, masks)

    def _walk(self, begin: str, end: str, *, whole: bool) -> dict[Output, str]:
        """Handle a range of elements, and return its share of each reduction over the call."""
        f, size = self.f, TILE if whole else _RAGGED_TILE
        partials = {
            output: f.let(f"tl.full({self._shape(size)}, 0, tl.int32)")
            for output in self.kernel.element_outputs
            if output.accumulates
        }
        with f.loop(begin, end, size) as start:
            tile = self._tile(start, whole=whole)
            values = self._compute(tile)
            for output, partial in partials.items():
                x = tile.real(values[output.node.args[0]])
                combine = "tl.maximum" if output.node.op == "peak" else "tl.add"
                f.do(f"{partial} = {combine}({partial}, {x})")
            if self.blocked:  # Several threads read a value of a block that one of them overwrites.
                f.do("tl.debug_barrier()")
            for output in self.stored:
                level, dtype = output.level, output.node.dtype
                place = tile.place(self.addresses[output], level, dtype)
                f.store(place, values[output.node], dtype, tile.masks.get(level))
        return {
            output: f.let(
                f"tl.reduce({partial}, None, larger)"
                if output.node.op == "peak"
                else f"tl.reduce({partial}.to(tl.int64), None, plus)"
            )
            for output, partial in partials.items()
        }

    def _compute(self, tile: _Tile) -> Values:
        f, values = self.f, dict(self.given)
        for node in self.kernel.streams:  # All loads are under way before any is needed.
            place = tile.place(self.addresses[node], node.level, node.dtype)
            values[node] = f.load(place, node.dtype, tile.masks.get(node.level))
        for node in self.kernel.element_nodes:
            if node in values or node.op in CALL_REDUCTIONS:
                continue
            if node.op == "index":
                values[node] = f.let(f"{tile.start}.to(tl.int32) + {tile.lanes[Level.ELEMENT]}")
            elif node.op == "block_max":
                x = f"tl.broadcast_to({tile.real(values[node.args[0]])}, {tile.shape})"
                values[node] = f.let(f"tl.reduce({x}, 1, larger, keep_dims=True)")
            else:
                values[node] = f.compute(node, values)
        return values

    def _publish(self, output: Output, a: str, b: str) -> None:
        """Combine this program's shares with the slot. Integers commute, so any order will do."""
        f = self.f
        place = f.let(pointer(f.address(output), "int32"))
        if output.node.op == "peak":
            peak = f.let(f"tl.maximum({a}, {b})")
            f.do(f'tl.atomic_max({place}, {peak}, {peak} > 0, "relaxed")')
            return
        total = f.let(f"{a} + {b}")
        before = f.let(f'tl.atomic_add({place}, {total}.to(tl.int32), None, "relaxed")')
        high = f.let(f"(({before}.to(tl.uint32).to(tl.int64) + {total}) >> 32).to(tl.int32)")
        f.do(f'tl.atomic_add({place} + 1, {high}, {high} > 0, "relaxed")')

    def _keep(self) -> None:
        """Give each output what its slot held, or zeros if it held nothing."""
        f = self.f
        olds = [f.word(f"old.{output.slot}") for output in self.stored]
        with f.loop(self.begin, self.end, _RAGGED_TILE) as start:
            tile = self._tile(start, whole=False)
            for output, old in zip(self.stored, olds, strict=True):
                level, dtype, mask = output.level, output.node.dtype, tile.masks[output.level]
                held = f"tl.where({old} != 0, {mask}, False)"
                kept = f.load(tile.place(old, level, dtype), dtype, held)
                f.store(tile.place(self.addresses[output], level, dtype), kept, dtype, mask)
