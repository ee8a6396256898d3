"""Views, products, gathers and scatters, through the array API.

Floats are moved as integers, since XLA on a CPU may flush a subnormal float that it only moves.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from samebits.arrays import dtypes
from samebits.arrays.library import Array
from samebits.graph import chains
from samebits.targets.evaluator import Evaluator
from samebits.targets.kinds import ADDEND, START, A, B, Group, size_of
from samebits.targets.views import Name, View, row_major

_Apart = Sequence[Array]
"""Digits and exponents, as `graph.chains` has them."""


def read_view(evaluator: Evaluator, array: Array, view: View, names: Sequence[Name]) -> Array:
    """A view's elements, with an axis for each name."""
    xp, strides = evaluator.xp, row_major(tuple(array.shape))
    index = xp.asarray(view.offset(strides), device=evaluator.device)
    for name in names:
        steps = xp.arange(view.length(name), device=evaluator.device) * view.stride(name, strides)
        index = index[..., None] + steps
    return _as(evaluator, xp.reshape(evaluator.library.bits(array), (-1,))[index], array)


def write_view(
    evaluator: Evaluator, array: Array, view: View, names: Sequence[Name], values: Array
) -> Array:
    """A copy of `array` with `values`, which have an axis for each name, written to the view."""
    xp, axes = evaluator.xp, sorted(view.axes.items(), key=lambda x: (x[1].source, -x[1].step))
    own = [name for name in names if name in view.axes]
    bits = xp.reshape(evaluator.library.bits(values), tuple(map(view.length, own)))
    bits = xp.permute_dims(bits, tuple(own.index(name) for name, _ in axes))
    shape, slices = [], []
    for source, start in enumerate(view.starts):
        parts = [axis for _, axis in axes if axis.source == source]
        step = parts[-1].step if parts else 1
        shape.append(math.prod(axis.length for axis in parts))
        slices.append(slice(start, start + (shape[-1] - 1) * step + 1, step))
    bits = xp.reshape(bits, tuple(shape))
    if bits.shape != array.shape:
        bits = evaluator.library.with_part(evaluator.library.bits(array), tuple(slices), bits)
    return _as(evaluator, bits, array)


class Chains(NamedTuple):
    """The static part of a product: its layout, number of terms, dtypes and flags."""

    groups: tuple[Group, ...]
    count: int  # type: ignore[assignment]
    dtype: str
    stored: str
    finishes: bool
    skips: bool


def run_chains(
    evaluator: Evaluator, how: Chains, arrays: Sequence[Array], offsets: Sequence[int], first: int
) -> Array:
    """A product's results by batch, row and column, from the arrays under its views."""
    xp, (*outer, terms), wide = evaluator.xp, how.groups, how.dtype
    shape = tuple(map(size_of, outer))

    def places(view: int, group: Group, index: Array) -> Array:
        found = xp.zeros_like(index)
        for length, strides in group:
            found, index = found + index % length * strides[view], index // length
        return found

    def spread(view: int, lacks: int | None = None) -> Array:
        found = xp.asarray(offsets[view], device=evaluator.device)
        for i, group in enumerate(outer):
            index = xp.arange(1 if i == lacks else shape[i], device=evaluator.device)
            found = found[..., None] + places(view, group, index)
        return found

    parts = [() if x is None else _unpack(evaluator, xp.reshape(x, (-1,)), wide) for x in arrays]

    def take(view: int, index: Array) -> _Apart:
        return [x[index] for x in parts[view]]

    sums = take(START, spread(START)) if parts[START] else _full(evaluator, shape, 0, wide)
    if how.count:
        index = xp.arange(how.count, device=evaluator.device) + first
        left, right = spread(A, lacks=2), spread(B, lacks=1)

        def step(sums: _Apart, a: Array, b: Array) -> tuple[_Apart, _Apart]:
            return _step(evaluator, take(A, left + a), take(B, right + b), sums, how.skips), ()

        sums = evaluator.scan(step, sums, [places(x, terms, index) for x in (A, B)], arrays)[0]
    if parts[ADDEND]:
        sums = _plus(evaluator, take(ADDEND, spread(ADDEND)), sums)
    return _store(evaluator, sums, how.stored, how.finishes)


def gather(evaluator: Evaluator, table: Array, indices: Array) -> Array:
    """The rows of a 2-D table that 1-D indices name. The index -1 gives a row of NaN."""
    xp, bits = evaluator.xp, evaluator.library.bits(table)
    ones = xp.full((1, table.shape[1]), -1, dtype=bits.dtype, device=evaluator.device)
    return _as(evaluator, xp.take(xp.concat([ones, bits]), indices + 1, axis=0), table)


def scatter(evaluator: Evaluator, how: Chains, rows: Array, indices: Array) -> Array:
    """A table of `how.count` rows, each the sum of the 2-D `rows` that 1-D `indices` send to it."""
    xp, wide, count = evaluator.xp, how.dtype, rows.shape[0]
    zeros = _full(evaluator, (rows.shape[1],), 0, wide)
    if not count:
        nothing = _full(evaluator, (how.count, rows.shape[1]), 0, wide)
        return _store(evaluator, nothing, how.stored, True)
    order = xp.argsort(indices, stable=True)
    named = xp.take(indices, order)
    before = xp.arange(count, device=evaluator.device) - xp.searchsorted(named, named)
    terms = [xp.take(x, order, axis=0) for x in _unpack(evaluator, rows, wide)]

    def unless(condition: Array, x: _Apart) -> _Apart:
        return [xp.where(condition, zero, part) for zero, part in zip(zeros, x, strict=True)]

    def step(state: _Apart, before: Array, *term: Array) -> tuple[_Apart, _Apart]:
        """The state is the sum of the present chain, of the earlier ones, and of all."""
        is_first = before % chains.CHAIN == 0
        running = _plus(evaluator, term, unless(is_first, state[:2]))
        if count <= chains.CHAIN:
            return running, running
        pairs = zip(unless(before == 0, state[4:]), state[2:4], strict=True)
        earlier = [xp.where(is_first, *pair) for pair in pairs]
        total = _plus(evaluator, running, earlier)
        return [*running, *earlier, *total], total

    state = [*zeros] * (1 if count <= chains.CHAIN else 3)
    sums = evaluator.scan(step, state, [before, *terms], [rows, indices])[1]
    stored = _store(evaluator, sums, how.stored, True)
    each = xp.arange(how.count, dtype=named.dtype, device=evaluator.device)
    begin, end = (xp.searchsorted(named, each, side=side) for side in ("left", "right"))
    found = xp.take(stored, xp.where(end > begin, end - 1, xp.zeros_like(end)), axis=0)
    return xp.where((end > begin)[:, None], found, xp.zeros_like(found))


def multiply_add(evaluator: Evaluator, a: Array, b: Array, c: Array) -> Array:
    """`a * b + c`, rounded once."""
    a, b, c = (_unpack(evaluator, x, dtypes.name_of(c.dtype)) for x in (a, b, c))
    return _pack(evaluator, _step(evaluator, a, b, c))


def _unpack(evaluator: Evaluator, x: Array, wide: str) -> _Apart:
    return evaluator.call(chains.unpacking(dtypes.name_of(x.dtype), wide), {"x": x})


def _pack(evaluator: Evaluator, x: _Apart) -> Array:
    packing = chains.packing(dtypes.name_of(x[0].dtype))
    return evaluator.call(packing, dict(zip(_SLOTS[4:], x, strict=True)))[0]


def _full(evaluator: Evaluator, shape: Sequence[int], digit: int, wide: str) -> _Apart:
    parts = (digit, wide), (0 if digit else chains.NO_EXPONENT, "int32")
    return [evaluator.xp.broadcast_to(evaluator.array(*part), tuple(shape)) for part in parts]


def _step(evaluator: Evaluator, a: _Apart, b: _Apart, c: _Apart, skips: bool = False) -> _Apart:
    given = dict(zip(_SLOTS, [*a, *b, *c], strict=True))
    return evaluator.call(chains.stepping(dtypes.name_of(c[0].dtype), skips), given)


def _plus(evaluator: Evaluator, a: _Apart, c: _Apart) -> _Apart:
    return _step(evaluator, a, _full(evaluator, (), 1, dtypes.name_of(c[0].dtype)), c)


def _store(evaluator: Evaluator, sums: _Apart, stored: str, finishes: bool) -> Array:
    narrowing = chains.narrowing(dtypes.name_of(sums[0].dtype), stored, finishes)
    return evaluator.call(narrowing, {"x": _pack(evaluator, sums)})[0]


_SLOTS = [name + part for name in "abc" for part in ("", ".exponent")]


def _as(evaluator: Evaluator, bits: Array, like: Array) -> Array:
    dtype = dtypes.name_of(like.dtype)
    return evaluator.library.bitcast(bits, dtype) if dtype in dtypes.FORMATS else bits
