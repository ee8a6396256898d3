"""The one node type of a graph, and the rules that every node obeys."""

from __future__ import annotations

import dataclasses
import enum
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from samebits.arrays import dtypes

BLOCK = 32
"""Elements in a block: that many neighbours in the row-major order of a whole tensor."""


class Level(enum.IntEnum):
    """How often a value changes."""

    SHARED = 0
    """Once a call."""
    LEAF = 1
    """Once a tensor."""
    GROUP = 2
    """Once a block, or once a row in a kernel over rows."""
    ELEMENT = 3


_FLOAT = dtypes.WIDE
_INTEGER = ("int32", "int64")
_NUMBER = _FLOAT + _INTEGER
COMPARISONS = ("lt", "le", "eq", "ne")
ROW_REDUCTIONS = ("row_sum", "row_max")
GROUP_REDUCTIONS = ("block_max", *ROW_REDUCTIONS)
CALL_REDUCTIONS = ("peak", "total")

# The operations whose operands share one dtype, with the dtypes that they accept. The others:
#   input    a slot of the kernel, named by `attr`
#   const    the number `attr`
#   index    the element's position in row-major order, modulo 2^32; over rows, within its row
#   row_length  how many elements a row has
#   rank     the leaf's rank, which the launch supplies
#   where    picks its second or third operand by the first
#   convert  changes the dtype and keeps the value: to nearest, or toward zero into an integer
#   bitcast  changes the dtype and keeps the bits
#   word     the low (`attr` 0) or high (1) int32 of an input that holds two
#   at_least its operand, which is zero or at least 2^`attr` in magnitude wherever it is used
#   call     the `Composite` in `attr`
#   whole    an operation of `graph.tensors`, which is gone before a target sees the graph
# Integers wrap. `shr` shifts in zeros and `sar` the sign, always by a constant.
# `floordiv` divides a number that is not negative by a positive constant. Half floats and
# narrow integers are storage only: nothing computes on them.
OPERANDS = {
    **dict.fromkeys(("add", "sub", "mul", *COMPARISONS), _NUMBER),
    **dict.fromkeys(("div", "sqrt", "neg", "abs", "copysign", *ROW_REDUCTIONS), _FLOAT),
    **dict.fromkeys(("and", "or", "xor"), ("bool", *_INTEGER)),
    **dict.fromkeys(("shl", "shr", "sar", "floordiv"), _INTEGER),
    # These reductions take integers that are not negative, so that their order cannot matter.
    "block_max": ("int32",),
    "peak": ("int32",),  # The largest value in all tensors of a call.
    "total": ("int32",),  # The exact sum, as two words, of values below 2^24 in all tensors.
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operation and its operands. Make one with `make`: equal nodes are the same object."""

    op: str
    dtype: str
    args: tuple[Node, ...]
    attr: Any
    level: Level

    def with_args(self, args: Iterable[Node]) -> Node:
        """The same operation on other operands."""
        args = tuple(args)
        return self if args == self.args else make(self.op, self.dtype, args, self.attr)

    def __repr__(self) -> str:
        return f"<{self.dtype} {self.op}{'' if self.attr is None else f' {self.attr}'}>"


_nodes: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # A thread that holds the lock does not survive a fork.
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def make(
    op: str, dtype: str, args: tuple[Node, ...] = (), attr: Any = None, level: Level | None = None
) -> Node:
    """The node for an operation, checked against the table above."""
    if op in OPERANDS:
        found = {arg.dtype for arg in args}
        if len(found) != 1 or not found <= set(OPERANDS[op]):
            raise TypeError(f"{op} is not defined on {' and '.join(a.dtype for a in args)} values")
    if op == "where" and (args[0].dtype != "bool" or args[1].dtype != args[2].dtype):
        raise TypeError("where takes a condition and two values of one dtype")
    if op in GROUP_REDUCTIONS:
        level = Level.GROUP
    elif level is None:
        level = max((arg.level for arg in args), default=Level.SHARED)
    # repr tells 0.0 from -0.0, and makes NaN equal to itself.
    key = (op, dtype, args, repr(attr) if op == "const" else attr, level)
    with _lock:
        return _nodes.setdefault(key, Node(op, dtype, args, attr, level))


def ordered(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """All that `roots` depend on, each node after its operands, not looking below `stop` nodes."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded or (stop is not None and stop(node)):
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return list(done)


def substitute(roots: Iterable[Node], given: Mapping[Node, Node]) -> list[Node]:
    """Rebuild a graph with some of its nodes replaced."""
    roots, new = list(roots), dict(given)
    for node in ordered(roots, stop=given.__contains__):
        if node not in given:
            new[node] = node.with_args(new[arg] for arg in node.args)
    return [new[root] for root in roots]


def rewrite(roots: Iterable[Node], rule: Callable[[Node], Node]) -> list[Node]:
    """Rebuild a graph from its inputs up, passing each rebuilt node through `rule`."""
    roots = list(roots)
    new: dict[Node, Node] = {}
    for node in ordered(roots):
        new[node] = rule(node.with_args(new[arg] for arg in node.args))
    return [new[root] for root in roots]
