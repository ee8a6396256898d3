"""Kernels over rows, through the array API."""

from __future__ import annotations

import functools

from samebits.arrays import dtypes
from samebits.arrays.library import Array
from samebits.graph.kernel import Kernel, Tracer
from samebits.graph.node import ROW_REDUCTIONS, Level, Node
from samebits.graph.rows import IDENTITIES, LANE_STEPS, RADIX, TILE, Rows
from samebits.targets.evaluator import Evaluator


def run_rows(
    evaluator: Evaluator, kernel: Kernel, rows: Rows, carried: list[Array], streams: list[Array]
) -> list[Array]:
    """The values of a lowered kernel's outputs. Reduced axes are kept, with length 1."""
    xp, (shape, axes) = evaluator.xp, rows
    given = dict(zip(kernel.carried, carried, strict=True))
    for node, x in zip(kernel.streams, streams, strict=True):
        aligned = (1,) * (len(shape) - x.ndim) + tuple(x.shape)
        given[node] = xp.reshape(x, aligned if node.level is Level.ELEMENT else rows.with_ones)
    for node in kernel.element_nodes:
        if node.op == "index":
            row = tuple(n if i in axes else 1 for i, n in enumerate(shape))
            given[node] = xp.reshape(evaluator.index((rows.length,)), row)
        elif node.op == "row_length":
            given[node] = evaluator.array(rows.length, "int32")

    def compute(node: Node, operands: list[Array]) -> Array:
        if node.op not in ROW_REDUCTIONS:
            return evaluator.apply(node, operands)
        if not isinstance(rows.length, int):
            raise TypeError(
                f"A row has the symbolic length {rows.length}, but the order of a sum depends on "
                "its length. Export with fixed lengths along the axes that are summed."
            )
        identity = evaluator.array(IDENTITIES[node.op], node.dtype)
        if 0 in shape:
            return xp.broadcast_to(identity, rows.with_ones)
        order = (*axes, *(i for i in range(len(shape)) if i not in axes))
        x = xp.permute_dims(xp.broadcast_to(operands[0], shape), order)
        x = xp.reshape(x, (rows.length, *rows.without_axes))
        if node.op == "row_sum":
            return xp.reshape(_tree_sum(evaluator, x), rows.with_ones)
        return xp.reshape(xp.max(xp.where(x == x, x, identity), axis=0), rows.with_ones)

    outputs = kernel.element_outputs
    values = evaluator.evaluate(kernel.element_nodes, given, [o.node for o in outputs], compute)
    return [
        xp.broadcast_to(x, shape if output.level is Level.ELEMENT else rows.with_ones)
        for output, x in zip(outputs, values, strict=True)
    ]


def _tree_sum(evaluator: Evaluator, x: Array) -> Array:
    """The sum along the first axis, in the order that `graph.rows` defines."""
    xp, dtype = evaluator.xp, dtypes.name_of(x.dtype)

    def add(a: Array, b: Array) -> Array:
        """`a + b` as it is lowered: with its flush, and any guards."""
        return evaluator.call(_sum_kernel(dtype), {"a": a, "b": b})[0]

    def split(x: Array, size: int) -> Array:
        """The first axis as two, the second of this size, padded with zeros."""
        if missing := -x.shape[0] % size:
            zeros = xp.broadcast_to(evaluator.array(0, dtype), (missing, *x.shape[1:]))
            x = xp.concat([x, zeros])
        return xp.reshape(x, (-1, size, *x.shape[1:]))

    x = split(x, min(TILE, 1 << (x.shape[0] - 1).bit_length()))
    while x.shape[0] > 1:
        x = evaluator.fold(add, xp.moveaxis(split(x, min(RADIX, x.shape[0])), 1, 0))
    x = x[0, ...]
    for distance in LANE_STEPS:
        if distance == 1 < x.shape[0]:
            x = add(x[::2, ...], x[1::2, ...])
        elif x.shape[0] == distance > 1:
            x = add(x[: distance // 2, ...], x[distance // 2 :, ...])
    return x


@functools.cache
def _sum_kernel(dtype: str) -> Kernel:
    t = Tracer()
    t.write("sum", t.read("a", dtype) + t.read("b", dtype))
    return t.kernel()
