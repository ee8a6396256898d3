"""Lowers kernels for a GPU. Most of this is about flushing subnormal results cheaply.

NVIDIA's `.ftz` instructions are not documented to flush the same results as x86, so flushes are
written out. The portable form allows for hardware that flushes too early. A GPU without `.ftz`
underflows gradually, and there shorter forms give the same bits.
"""

from __future__ import annotations

import functools

from samebits.arrays import dtypes
from samebits.graph import flush
from samebits.graph.kernel import Kernel
from samebits.graph.lowering import LOOSE, lower
from samebits.graph.node import Level, Node, make, rewrite
from samebits.graph.value import Value, where

NATIVE = ("from_float16", "to_float16")
"""The composites that are one instruction. Triton's interpreter gets those of bfloat16 wrong."""


@functools.lru_cache(maxsize=512)
def lowered(kernel: Kernel) -> Kernel:
    """The kernel as it is compiled."""
    kernel = lower(kernel, compiled=True, native=NATIVE).transformed(
        lambda roots: rewrite(roots, _shorten_flush)
    )
    if kernel.numerics.division_rounding:
        return kernel
    return kernel.transformed(lambda roots: rewrite(roots, _loosen_reciprocal))


def _shorten_flush(node: Node) -> Node:
    if node.op != "where" or node.dtype not in dtypes.WIDE:
        return node
    result = node.args[2]
    if flush.flushed_form(result).node is not node:
        return node
    if result.op == "mul" and result.attr == LOOSE:  # A flush would stand between it and its sum.
        return result
    return (Value(result) * where(_underflows(result), 0, 1)).node


def _underflows(node: Node) -> Value:
    """Whether a result, rounded as if the exponent had no lower bound, is less than normal."""
    tiny = 2.0 ** dtypes.FORMATS[node.dtype].min_exponent
    if node.op == "div":  # No quotient of two floats rounds up to a power of two.
        return abs(Value(node.args[0])) < tiny * abs(Value(node.args[1]))
    if node.op in ("mul", "convert"):  # The operand that varies least is the cheapest to double.
        first, *rest = sorted(node.args, key=lambda arg: arg.level)
        return abs(Value(node.with_args([(Value(first) * 2).node, *rest]))) < 2 * tiny
    return abs(Value(node)) < tiny


def _loosen_reciprocal(node: Node) -> Node:
    """Lowering has made each division that may be approximate a product with a reciprocal."""
    if node.op == "div" and node.level is Level.ELEMENT:
        dividend = node.args[0]
        if dividend.op == "const" and dividend.attr == 1:
            return make("div", node.dtype, node.args, LOOSE)
    return node
