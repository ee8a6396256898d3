"""Calls of graphs that have no formula: those that `reproducible` fuses from a jaxpr."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from samebits.arrays import dtypes
from samebits.arrays.library import Shape
from samebits.autodiff.call import Call
from samebits.autodiff.function import Function
from samebits.autodiff.parameters import Signature
from samebits.autodiff.trace import Port, Trace
from samebits.graph.node import Level, make
from samebits.graph.rows import Rows
from samebits.graph.value import Value


def _fused(x: Value) -> Value:
    return x


_FUSED = Function(_fused)
_FUSED.is_placed = True


def operand(position: int, dtype: str) -> Value:
    """An array of floats or bools, as a graph reads it."""
    wide = dtype if dtype == "bool" else dtypes.compute_dtype(dtype)
    return Value(make("input", wide, (), f"operand {position}", Level.ELEMENT))


def call_for(
    operands: Sequence[tuple[Value, str, Shape]],
    results: Sequence[tuple[Value, str]],
    shape: Shape,
    reduced: tuple[int, ...] | None,
) -> Call:
    """The call that computes `results`. With `reduced` axes, the last result is one per row."""
    levels = [Level.ELEMENT] * len(results)
    shapes = [shape] * len(results)
    rows = Rows(shape, tuple(range(len(shape)))[-1:] if reduced is None else reduced)
    if reduced is not None:
        levels[-1], shapes[-1] = Level.GROUP, rows.without_axes
    trace = _trace(
        tuple(Port(x.node.attr, x.node, dtype, Level.ELEMENT) for x, dtype, _ in operands),
        tuple(Port("result", x.node, d, at) for (x, d), at in zip(results, levels, strict=True)),
    )
    return Call(trace, rows, tuple(own for *_, own in operands), tuple(shapes), compiled=True)


@functools.lru_cache(maxsize=1024)
def _trace(operands: tuple[Port, ...], results: tuple[Port, ...]) -> Trace:
    """Cached, so that equal graphs share one trace and its compiled code."""
    arrays = tuple((port.name, port.dtype, False) for port in operands)
    signature = Signature(arrays, (), tuple(port.dtype for port in results))
    return Trace(_FUSED, signature, (), operands, results, is_tuple=True)
