"""Operations on a whole leaf, which only a rule may use, and the shapes of its values.

Such an operation is a node that no target knows. `optim.whole` turns it into launches.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from samebits.arrays import dtypes
from samebits.arrays.library import Shape
from samebits.graph.node import Level, Node, make, ordered


class Whole(NamedTuple):
    """The `attr` of a node whose op is "whole"."""

    kind: str
    """One of "sum", "max", "min", "matmul", "transpose" and "reshape"."""
    shape: Shape
    """The shape of the result. A reduction keeps its axes, as ones."""
    axes: tuple[int, ...] = ()
    """The axes that are reduced, or for a transpose their new order."""


class NeedsShape(BaseException):
    """Ends the attempt to trace a rule once for leaves of all shapes. No rule should catch it."""


class Leaf:
    """The shapes in a rule's graph for one weight. Without a shape, asking raises `NeedsShape`."""

    def __init__(self, shape: Shape | None) -> None:
        self._shape, self.has_shape = shape, shape is not None
        self.slots: dict[str, Shape] = {}
        """The shapes of the moments that declare their own."""
        self._known: dict[Node, Shape] = {}

    @property
    def shape(self) -> Shape:
        """The shape of the weight."""
        if self._shape is None:
            raise NeedsShape
        return self._shape

    def shape_of(self, root: Node) -> Shape:
        """The shape of a value, by NumPy's rules for broadcasting."""
        known = self._known
        for node in ordered([root], stop=known.__contains__):
            if node.level <= Level.LEAF:
                known[node] = ()
            elif node.op == "whole":
                known[node] = node.attr.shape
            elif node.op in ("input", "index"):
                known[node] = self.slots.get(node.attr, self.shape)
            elif node not in known:
                known[node] = broadcast(*(known[arg] for arg in node.args))
        return known[root]

    def reduce(self, kind: str, x: Node, axis: int | Sequence[int] | None) -> Node:
        """A reduction along some axes, or along all."""
        shape = self.shape_of(x)
        axes = sorted(normalize_axis_tuple(range(len(shape)) if axis is None else axis, len(shape)))
        reduced = tuple(1 if i in axes else n for i, n in enumerate(shape))
        return x if reduced == shape else _node(Whole(kind, reduced, tuple(axes)), x)

    def count(self, x: Node, reduced: Node) -> Node:
        """How many terms a sum has. It is an input, so that a new count compiles no new kernel."""
        pairs = zip(self.shape_of(x), self.shape_of(reduced), strict=True)
        count = math.prod(before for before, after in pairs if before != after)
        return make("input", x.dtype, attr=count, level=Level.SHARED)

    def matmul(self, a: Node, b: Node) -> Node:
        """The product of matrices, or of batches of them."""
        left, right = self.shape_of(a), self.shape_of(b)
        if min(len(left), len(right)) < 2 or left[-1] != right[-2]:
            raise ValueError(f"@ needs [..., m, k] and [..., k, n], but got {left} and {right}")
        return _node(
            Whole("matmul", (*broadcast(left[:-2], right[:-2]), left[-2], right[-1])), a, b
        )

    def transpose(self, x: Node, order: Sequence[int]) -> Node:
        """The same values with their axes in another order."""
        shape = self.shape_of(x)
        if len(axes := normalize_axis_tuple(order, len(shape))) != len(shape):
            raise ValueError(f"{axes} is no order for the axes of {shape}")
        if list(axes) == sorted(axes):
            return x
        return _node(Whole("transpose", tuple(shape[i] for i in axes), axes), x)

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        """The same values in row-major order, in another shape. One length may be -1."""
        old = self.shape_of(x)
        new = np.broadcast_to(0, old).reshape(shape).shape
        return x if new == old else _node(Whole("reshape", new), x)


def broadcast(*shapes: Shape) -> Shape:
    """The shape that all of these can be repeated to fill."""
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def _node(what: Whole, *args: Node) -> Node:
    if any(arg.dtype not in dtypes.WIDE for arg in args):
        raise TypeError(f"{what.kind} takes numbers; make them with ops.where(condition, 1, 0)")
    return make("whole", args[0].dtype, args, what, Level.ELEMENT)


_leaf: contextvars.ContextVar[Leaf | None] = contextvars.ContextVar("leaf", default=None)


@contextlib.contextmanager
def tracing(leaf: Leaf) -> Iterator[None]:
    """The context in which a rule is traced."""
    token = _leaf.set(leaf)
    try:
        yield
    finally:
        _leaf.reset(token)


def current() -> Leaf:
    """The leaf of the rule that is being traced."""
    if (leaf := _leaf.get()) is None:
        raise AttributeError(
            "only a rule's values have a shape; in a function, ops.sum, mean, max and min reduce "
            "the last axis"
        )
    return leaf
