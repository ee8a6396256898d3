"""A pass that drops the NaN check before a rounding to bfloat16, where it cannot matter.

Rounding adds to the low 16 bits of a float32, and a carry out of them could turn a NaN into a zero.
But a CPU gives a NaN either the payload of an operand or an empty one. So if those bits are zero
in every NaN that enters a computation, they are zero in every NaN that leaves it.
"""

from __future__ import annotations

import math

from samebits.arrays import dtypes
from samebits.graph.node import Level, Node, rewrite
from samebits.graph.value import Value, bits_of, is_nan, where

CHECK = "canonical_bits"
"""The composite that gives every NaN one pattern."""


def drop_idle_checks(roots: list[Node]) -> list[Node]:
    """The graph without the checks that cannot matter. Not for a GPU, whose NaN is all ones."""
    wild: set[Node] = set()

    def tamed(node: Node) -> Node:
        """Give a NaN the default payload where that is cheap: once for many elements."""
        if node.level is Level.ELEMENT or node.op == "const" or node.dtype not in dtypes.WIDE:
            return node
        return where(is_nan(Value(node)), math.nan, Value(node)).node

    def visit(node: Node) -> Node:
        if node.level is not Level.ELEMENT:
            return node
        node = node.with_args(map(tamed, node.args))
        if node.op == "call" and node.attr.name == CHECK and node.args[0] not in wild:
            return bits_of(Value(node.args[0])).node
        if node.dtype in dtypes.WIDE and (_has_any_payload(node) or wild.intersection(node.args)):
            wild.add(node)
        return node

    return rewrite(roots, visit)


def _has_any_payload(node: Node) -> bool:
    if node.op == "bitcast":
        source = node.args[0]
        return not (
            source.op == "shl" and source.args[1].attr >= 8 * dtypes.itemsize(node.dtype) - 16
        )
    return node.op in ("input", "call")
