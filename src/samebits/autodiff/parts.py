"""Cuts a call into shards. No sum is cut, so the shards give the bits of the whole call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from samebits.arrays.library import Shape
from samebits.autodiff.call import Call
from samebits.autodiff.trace import Port
from samebits.graph.node import Level, ordered
from samebits.graph.rows import Rows
from samebits.targets.views import Name


def axes_of(call: Call, port: Port, rank: int) -> list[Name]:
    """The axes of an operand or a result: numbers for those of the call's shape, then letters."""
    shape, reduced = call.rows
    shared = [i for i in range(len(shape)) if port.level is Level.ELEMENT or i not in reduced]
    axes = [*shared, *port.axes]
    return axes[len(axes) - rank :]


class Piece(NamedTuple):
    """The part of a call that computes those results that can be sharded along the same axes."""

    call: Call
    free: frozenset[Name]
    """The axes that can be sharded."""
    operands: Sequence[int]
    """The positions of its operands among those of the whole call."""
    results: Sequence[int]

    @property
    def axes(self) -> list[list[Name | None]]:
        """For each operand and then each result, its axes, with None for any that stays whole."""
        call = self.call
        arrays = [*zip(call.trace.operands, call.operands, strict=True), *call.returned]
        return [self._free_in(port, shape or ()) for port, shape in arrays]

    def _free_in(self, port: Port, shape: Shape) -> list[Name | None]:
        pairs = zip(axes_of(self.call, port, len(shape)), shape, strict=True)
        return [axis if axis in self.free and length != 1 else None for axis, length in pairs]

    def cut(self, shorten: Callable[[Name, Any], int]) -> Call:
        """The call for one shard. `shorten(axis, length)` gives a free axis's length in it."""

        def part(axes: Sequence[Name | None], shape: Any) -> Any:
            pairs = zip(axes, shape or (), strict=True)
            return shape and tuple(shorten(x, n) if x in self.free else n for x, n in pairs)

        call, count = self.call, len(self.operands)
        shapes = tuple(map(part, self.axes, [*call.operands, *call.results]))
        rows = Rows(part(range(len(call.rows.shape)), call.rows.shape), call.rows.axes)
        return dataclasses.replace(call, rows=rows, operands=shapes[:count], results=shapes[count:])


def pieces(call: Call) -> list[Piece]:
    """The calls that together yield an operation's results. Each takes only what it reads."""
    trace, letters = call.trace, tuple(call.trace.function.separable(call.trace))
    groups: dict[frozenset[Name], list[int]] = {}
    for i, (port, shape) in enumerate(zip(trace.results, call.results, strict=True)):
        pairs = zip(axes_of(call, port, len(shape)), shape, strict=True)
        free = frozenset(x for x, n in pairs if n != 1 and (isinstance(x, int) or x in letters))
        groups.setdefault(free, []).append(i)
    if not trace.steps:
        return [Piece(call, free, range(len(call.operands)), range(len(call.returned)))]
    return [_piece(call, free, results) for free, results in groups.items()]


def _piece(call: Call, free: frozenset[Name], results: list[int]) -> Piece:
    def picked(items: Sequence[Any], positions: list[int]) -> tuple[Any, ...]:
        return tuple(items[i] for i in positions)

    ports = picked(call.trace.results, results)
    read = set(ordered(port.node for port in ports))
    operands = [i for i, port in enumerate(call.trace.operands) if port.node in read] or [0]
    trace = dataclasses.replace(
        call.trace, operands=picked(call.trace.operands, operands), results=ports
    )
    shapes = picked(call.operands, operands), picked(call.results, results)
    return Piece(Call(trace, call.rows, *shapes, call.compiled), free, operands, results)
