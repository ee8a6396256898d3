"""The subnormal rule, as a pass over a graph.

No float in a graph is ever subnormal. An input that is reads as a zero of its sign. A result is
rounded as if the exponent had no lower bound, and becomes a zero of its sign if it is then below
the smallest normal number. That is what x86 does in its flush modes and what XLA does on any CPU.
The nodes written here give that result whether or not the hardware under them flushes.
"""

from __future__ import annotations

import math

from samebits.arrays import dtypes
from samebits.graph.node import Node, ordered
from samebits.graph.value import Value, apply, const, where

_ARITHMETIC = ("add", "sub", "mul", "div", "sqrt")


def flush_subnormals(roots: list[Node], *, hardware: bool) -> list[Node]:
    """The graph with each flush written out, except where a bound shows it to be idle.

    With `hardware`, arithmetic flushes its own operands and results, and only a value that
    reaches a comparison, a select or memory untouched needs a written flush.
    """
    raw: dict[Node, Node] = {}  # As the target computes it, perhaps subnormal.
    flushed: dict[Node, Node] = {}
    floors: dict[Node, float] = {}  # log2 of a lower bound on the magnitude, unless it is zero.
    for node in ordered(roots):
        in_hardware = hardware and node.op in _ARITHMETIC
        source = raw if in_hardware or _absorbs_subnormals(node) else flushed
        raw[node] = flushed[node] = node.with_args(source[arg] for arg in node.args)
        if node.dtype not in dtypes.WIDE:
            continue
        floor, lowest = _floor(node, floors), dtypes.FORMATS[node.dtype].min_exponent
        floors[node] = max(floor, lowest)
        if floor < lowest and not in_hardware:
            flushed[node] = _flush(raw[node]).node
    return [flushed[root] for root in roots]


def _flush(node: Node) -> Value:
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
    """Whether `node` adds a constant so large that a tiny second operand cannot show."""
    if node.op not in ("add", "sub") or node.dtype not in dtypes.WIDE:
        return False
    layout = dtypes.FORMATS[node.dtype]
    large = 2.0 ** (layout.min_exponent + layout.fraction_bits + 3)
    return any(arg.op == "const" and abs(arg.attr) >= large for arg in node.args)


def _floor(node: Node, floors: dict[Node, float]) -> float:
    """log2 of a bound that the node's magnitude reaches before flushing, unless it is zero."""
    digits = dtypes.FORMATS[node.dtype].fraction_bits + 1
    known = [floors[arg] for arg in node.args if arg in floors]
    constants = [floors[arg] for arg in node.args if arg.op == "const" and arg in floors]
    match node.op:
        case "const":
            return math.floor(math.log2(abs(node.attr))) if 0 < abs(node.attr) < math.inf else 2048
        case "input" | "bitcast" | "div":
            return -math.inf
        case "mul":
            return sum(known)
        case "add" | "sub":
            return min(constants if _absorbs_subnormals(node) else known) - digits
        case "sqrt":
            return known[0] / 2 - 1
        case "convert":
            return known[0] if known else 0
        case "call":  # A target's own instruction must not give a subnormal.
            return dtypes.FORMATS[node.dtype].min_exponent
        case _:
            return min(known)
