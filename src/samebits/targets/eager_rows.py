"""Kernels over rows, through the array API."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

from samebits.arrays import dtypes
from samebits.arrays.library import Array
from samebits.graph.kernel import Kernel, Tracer
from samebits.graph.node import ROW_REDUCTIONS, Level, Node
from samebits.graph.rows import IDENTITIES, LANE_STEPS, RADIX, TILE

if TYPE_CHECKING:
    from samebits.targets.eager import Interpreter


def run_rows(
    interpreter: Interpreter,
    kernel: Kernel,
    axis: int | None,
    carried: list[Array],
    streams: list[Array],
) -> list[Array]:
    """The values of a lowered kernel's outputs. Within it, the value of a row keeps its axis."""
    xp, given = interpreter.xp, dict(zip(kernel.carried, carried, strict=True))
    if axis is None:
        streams = [
            xp.reshape(x, (-1,)) if node.level is Level.ELEMENT else x
            for node, x in zip(kernel.streams, streams, strict=True)
        ]
    along = axis or 0
    for node, x in zip(kernel.streams, streams, strict=True):
        if node.level is Level.ELEMENT:
            given[node], shape = x, tuple(x.shape)
        else:
            given[node] = xp.expand_dims(x, axis=along)
    for node in kernel.element_nodes:
        if node.op == "index":
            given[node] = interpreter.index(
                shape[along : along + 1] + (1,) * (len(shape) - along - 1)
            )
        elif node.op == "row_length":
            given[node] = interpreter.array(shape[along], "int32")
    row = (*shape[:along], 1, *shape[along + 1 :])

    def compute(node: Node, operands: list[Array]) -> Array:
        if node.op not in ROW_REDUCTIONS:
            return interpreter.apply(node, operands)
        if 0 in shape:
            return xp.broadcast_to(interpreter.array(IDENTITIES[node.op], node.dtype), row)
        x = xp.broadcast_to(operands[0], shape)
        if node.op == "row_sum":
            return interpreter.row_sum(x, along)
        numbers = xp.where(x == x, x, interpreter.array(-math.inf, node.dtype))
        return xp.max(numbers, axis=along, keepdims=True)

    outputs = kernel.element_outputs
    values = interpreter.evaluate(kernel.element_nodes, given, [o.node for o in outputs], compute)
    return [
        xp.broadcast_to(x, shape)
        if output.level is Level.ELEMENT
        else xp.squeeze(xp.broadcast_to(x, row), axis=along)
        for output, x in zip(outputs, values, strict=True)
    ]


def tree_sum(interpreter: Interpreter, x: Array, axis: int) -> Array:
    """The sum along an axis, which is kept, in the order that `graph.rows` defines."""
    xp, dtype = interpreter.xp, dtypes.name_of(x.dtype)
    add = functools.partial(_add, interpreter, interpreter.lower(_sum_kernel(dtype)))

    def split(x: Array, size: int) -> Array:
        """The first axis as two, the second of this size, padded with zeros."""
        if missing := -x.shape[0] % size:
            zeros = xp.broadcast_to(interpreter.array(0, dtype), (missing, *x.shape[1:]))
            x = xp.concat([x, zeros])
        return xp.reshape(x, (-1, size, *x.shape[1:]))

    x = xp.moveaxis(x, axis, 0)
    x = split(x, min(TILE, 1 << (x.shape[0] - 1).bit_length()))
    while x.shape[0] > 1:
        x = interpreter.fold(add, xp.moveaxis(split(x, min(RADIX, x.shape[0])), 1, 0))
    x = x[0, ...]
    for distance in LANE_STEPS:
        if distance == 1 < x.shape[0]:
            x = add(x[::2, ...], x[1::2, ...])
        elif x.shape[0] == distance > 1:
            x = add(x[: distance // 2, ...], x[distance // 2 :, ...])
    return xp.moveaxis(x, 0, axis)


@functools.cache
def _sum_kernel(dtype: str) -> Kernel:
    t = Tracer()
    t.write("sum", t.read("a", dtype) + t.read("b", dtype))
    return t.kernel()


def _add(interpreter: Interpreter, kernel: Kernel, a: Array, b: Array) -> Array:
    """A sum with all that lowering adds to one: its flush, and any guards."""
    given = {node: a if node.attr == "a" else b for node in kernel.inputs}
    return interpreter.evaluate(kernel.nodes, given, kernel.roots, interpreter.apply)[0]
