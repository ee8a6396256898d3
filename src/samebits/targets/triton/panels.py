"""Transposes a product so that it suits a dot, or copies a factor first if that is not enough.

Triton keeps a factor in shared memory in the order in which it was read. The threads of a warp take
different columns, so there are bank conflicts unless the second factor's columns lie side by side.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from samebits.arrays import dtypes
from samebits.targets.kinds import OUT, START, VIEWS, B, Group, Run, size_of
from samebits.targets.triton.tiling import (
    BATCH,
    COLUMNS,
    FEW_ROWS,
    ROWS,
    TERMS,
    Contraction,
    Operand,
)

_WORTH_A_COPY = 1 << 26
"""Multiply-adds that take about as long as a launch."""
_PITCH = 32


def arranged(product: Contraction, room: Callable[[int], tuple[int, int]]) -> list[Contraction]:
    """The launches for a product. `room(size)` lends that many bytes until its next call."""
    if B not in product.operands:
        return [product]
    by_size = sorted([product, product.transposed()], key=lambda x: len(x.spans[ROWS]))
    if len(by_size[0].spans[ROWS]) <= FEW_ROWS:
        return by_size[:1]
    for turned in (product, product.transposed()):
        if turned.lane(B) == COLUMNS:
            return [turned]
    if math.prod(map(len, product.spans)) < _WORTH_A_COPY:
        return [product]
    return _with_panel(by_size[-1], room)


def _with_panel(product: Contraction, room: Callable[[int], tuple[int, int]]) -> list[Contraction]:
    """Two launches: copy the second factor, widened and with contiguous columns; then multiply."""
    groups, spans, itemsize = product.groups, product.spans, dtypes.itemsize(product.dtype)
    pitch = -(-size_of(groups[COLUMNS]) // _PITCH) * _PITCH
    steps = {BATCH: len(spans[TERMS]) * pitch, ROWS: 0, COLUMNS: 1, TERMS: pitch}
    base, offset = room(len(spans[BATCH]) * steps[BATCH] * itemsize)
    panel = Operand(product.dtype, base, offset - spans[TERMS].start * pitch * itemsize, True)
    new = tuple(_packed(group, steps[i]) for i, group in enumerate(groups))

    def moving(i: int) -> Group:
        pairs = zip(groups[i], new[i], strict=True)
        found = [(a.length, {START: a.strides[B], OUT: b.strides[B]}) for a, b in pairs]
        return tuple(Run(n, tuple(x.get(view, 0) for view in VIEWS)) for n, x in found)

    copy = Contraction(
        {START: product.operands[B], OUT: panel},
        (moving(BATCH), moving(TERMS), moving(COLUMNS), (Run(1, (0,) * len(VIEWS)),)),
        (spans[BATCH], spans[TERMS], spans[COLUMNS], range(0)),
        product.dtype,
    )
    return [copy, product._replace(operands=product.operands | {B: panel}, groups=new)]


def _packed(group: Group, step: int) -> Group:
    """A group whose positions lie `step` elements apart in the second factor."""
    return tuple(
        Run(length, (*strides[:B], step * size_of(group[:k]), *strides[B + 1 :]))
        for k, (length, strides) in enumerate(group)
    )
