"""From a traced kernel to one that a target can run operation by operation."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection

from samebits.arrays import dtypes
from samebits.graph import nans
from samebits.graph.elementary import exp, log
from samebits.graph.flush import flush_subnormals
from samebits.graph.kernel import Kernel, Tracer
from samebits.graph.node import Level, Node, make, ordered, rewrite
from samebits.graph.numerics import Numerics
from samebits.graph.value import Value, where

LOOSE = "loose"
"""The `attr` of a product or sum that the target may fuse into a multiply-add."""


@functools.lru_cache(maxsize=512)
def lower(
    kernel: Kernel,
    *,
    compiled: bool,
    hardware_flush: bool = False,
    native: Collection[str] = (),
) -> Kernel:
    """Expand composites and spell out the subnormal rule.

    Args:
        kernel: As traced.
        compiled: Whether the target takes the shortcuts that the kernel's `Numerics` allow.
        hardware_flush: Whether the target treats subnormals and NaNs as x86 in its flush modes.
        native: Names of the composites that the target runs by itself.
    """

    def passes(roots: list[Node]) -> list[Node]:
        if compiled:
            roots = rewrite(roots, functools.partial(_take_shortcut, kernel.numerics))
        if not kernel.flushes:
            return rewrite(_expand(roots, native), _without_promise)
        if hardware_flush:
            roots = _expand(roots, [*native, nans.CHECK])
            if any(node.op == "call" and node.attr.name == nans.CHECK for node in ordered(roots)):
                roots = nans.drop_idle_checks(roots)
        return flush_subnormals(_expand(roots, native), hardware=hardware_flush)

    return kernel.transformed(passes)


@functools.cache
def flush_kernel(dtype: str) -> Kernel:
    """A copy that lowers to just a flush. A target applies it to the partial sums of a row."""
    t = Tracer()
    t.write("flushed", t.read("sum", dtype))
    return t.kernel()


def _without_promise(node: Node) -> Node:
    return node.args[0] if node.op == "at_least" else node


def _expand(roots: list[Node], kept: Collection[str]) -> list[Node]:
    def expand(node: Node) -> Node:
        if node.op != "call" or node.attr.name in kept:
            return node
        return _expand([node.attr.definition(*map(Value, node.args)).node], kept)[0]

    return rewrite(roots, expand)


def _take_shortcut(numerics: Numerics, node: Node) -> Node:
    """Apply what `numerics` allows. Composites are not yet expanded, so they stay exact inside."""
    if node.op == "call":
        if node.attr.name == "precision_cast" and not numerics.emulate_precision_casts:
            return node.args[0]
        if node.attr.name == "bias_correction" and not numerics.pow_precision:
            beta, step = map(Value, node.args)
            return (1 - exp(where(beta == 0, -math.inf, step * log(beta)))).node
    elif node.level is Level.ELEMENT and node.dtype in dtypes.WIDE:
        if node.op == "div" and not numerics.division_rounding:
            return (Value(node.args[0]) * (1 / Value(node.args[1]))).node
        if node.op in ("add", "sub", "mul") and not numerics.emulate_precision_casts:
            return make(node.op, node.dtype, node.args, LOOSE)
    return node
