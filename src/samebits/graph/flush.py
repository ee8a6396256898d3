"""The subnormal rule, as a pass over a graph.

No float in a graph is ever subnormal. A subnormal input reads as a zero of its sign. A result
is rounded as if the exponent had no lower bound, and becomes a zero of its sign if it is then below
the smallest normal number. That is what x86 does in its flush modes and what XLA does on any CPU.
The nodes written here give that result whether or not the hardware under them flushes.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from samebits.arrays import dtypes
from samebits.graph.node import COMPARISONS, ROW_REDUCTIONS, Node, ordered
from samebits.graph.value import Value, apply, const, where

_ARITHMETIC = ("add", "sub", "mul", "div", "sqrt", *COMPARISONS, *ROW_REDUCTIONS)
_MOVES = ("where", "neg", "abs")


class _Bound(NamedTuple):
    """A finite value is zero or at least 2^floor in magnitude, and a multiple of 2^grain."""

    floor: float
    grain: float = -math.inf


def flush_subnormals(roots: list[Node], *, hardware: bool) -> list[Node]:
    """The graph with each flush written out, except where a bound rules out a subnormal.

    With `hardware`, arithmetic and comparisons flush their own operands and results, and only a
    value that is bitcast or stored with no arithmetic on the way needs a flush: a product with 1.
    """
    raw: dict[Node, Node] = {}  # As the target computes it, perhaps subnormal.
    flushed: dict[Node, Node] = {}
    bounds: dict[Node, _Bound] = {}
    for node in ordered(roots):
        in_hardware = hardware and node.op in _ARITHMETIC
        source = raw if in_hardware or _absorbs_subnormals(node) else flushed
        if node.op == "at_least":
            raw[node] = flushed[node] = raw[node.args[0]]
        else:
            raw[node] = flushed[node] = node.with_args(source[arg] for arg in node.args)
        if node.dtype not in dtypes.WIDE:
            continue
        if hardware and node.op in _MOVES:
            raw[node] = node.with_args(raw[arg] for arg in node.args)
        (floor, grain), layout = _bound(node, bounds), dtypes.FORMATS[node.dtype]
        if floor < layout.min_exponent and not in_hardware:
            flushed[node] = (Value(raw[node]) * 1 if hardware else flushed_form(raw[node])).node
        floor = max(floor, layout.min_exponent)
        bounds[node] = _Bound(floor, max(grain, floor - layout.fraction_bits))
    return [flushed[root] for root in roots]


def flushed_form(node: Node) -> Value:
    """The value of `node`, with explicit operations that flush a subnormal result to zero."""
    result = Value(node)
    tiny = 2.0 ** dtypes.FORMATS[node.dtype].min_exponent
    if node.op not in ("mul", "div", "convert"):  # A subnormal sum is exact.
        return where(abs(result) < tiny, apply("copysign", const(0, node.dtype), result), result)
    # Gradual underflow rounds at the wrong digit, so decide on twice the result, which is normal.
    first = Value(node.args[0])
    twice = Value(node.with_args([(first + first).node, *node.args[1:]]))
    edge = apply("copysign", where(abs(twice) < 2 * tiny, 0, tiny), twice)
    return where(abs(twice) <= 2 * tiny, edge, result)


def _absorbs_subnormals(node: Node) -> bool:
    """Whether `node` adds a constant so large that a subnormal operand cannot change the sum."""
    if node.op not in ("add", "sub") or node.dtype not in dtypes.WIDE:
        return False
    layout = dtypes.FORMATS[node.dtype]
    large = 2.0 ** (layout.min_exponent + layout.fraction_bits + 3)
    return any(arg.op == "const" and abs(arg.attr) >= large for arg in node.args)


def _bound(node: Node, bounds: dict[Node, _Bound]) -> _Bound:
    """What is known of a node's value before it is flushed."""
    layout = dtypes.FORMATS[node.dtype]
    floors = [bounds[arg].floor for arg in node.args if arg in bounds]
    grains = [bounds[arg].grain for arg in node.args if arg in bounds]
    match node.op:
        case "const" if 0 < abs(node.attr) < math.inf:
            top, bottom = node.attr.as_integer_ratio()
            return _Bound(
                math.frexp(node.attr)[1] - 1, (top & -top).bit_length() - bottom.bit_length()
            )
        case "const":
            return _Bound(math.inf, math.inf)
        case "input" | "bitcast" | "div":
            return _Bound(-math.inf)
        case "at_least":
            return _Bound(node.attr)
        case "call" | "row_sum":  # What a target does by itself must not give a subnormal.
            return _Bound(layout.min_exponent)
        case "mul":
            return _Bound(sum(floors), sum(grains))
        case "add" | "sub" if _absorbs_subnormals(node):
            # To cancel most of the constant, the other operand must be at least half its size.
            constant = next(bounds[arg].floor for arg in node.args if arg.op == "const")
            grain = max(min(grains), constant - layout.fraction_bits - 1)
            return _Bound(grain, grain)
        case "add" | "sub":
            return _Bound(min(grains), min(grains))
        case "sqrt":
            return _Bound(floors[0] // 2 if floors[0] < math.inf else math.inf)
        case "convert":
            return _Bound(floors[0], grains[0]) if floors else _Bound(0, 0)
        case "copysign":
            return _Bound(floors[0], grains[0])
        case _:
            return _Bound(min(floors), min(grains))
