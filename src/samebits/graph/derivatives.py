"""Reverse-mode derivatives of a graph, and the one order in which their terms are added.

The nodes are listed depth first from the results, operands from left to right, each where it is
first finished. Equal expressions are one node. The pass goes through that list backwards, and each
node hands a term to its operands, from left to right; `x * x` hands on a single term. A node adds
its terms in order of arrival, the results' own gradients first. A node with one value per row first
adds its per-element terms, then sums them along the row, and then adds its other terms.

A term keeps the condition of each `where` that it has passed, and is set to zero only when it meets
a term with another condition. After a sum along a row, the condition holds if it did for any
element. So a branch that is not taken gives 0, even if its slope is NaN.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from samebits.arrays import dtypes
from samebits.graph.node import ROW_REDUCTIONS, Level, Node, ordered
from samebits.graph.rows import row_max, row_sum
from samebits.graph.value import Value, apply, const, convert, sign, where

# Each takes the gradient, the result and the operands, and gives a term for each operand.
_TERMS: dict[str, Callable[..., Sequence[Value | None]]] = {
    "add": lambda g, y, a, b: [g, g],
    "sub": lambda g, y, a, b: [g, -g],
    "mul": lambda g, y, a, b: [(g + g) * a, None] if a.node is b.node else [g * b, g * a],
    "div": lambda g, y, a, b: [g / b, -(g / b * y)],
    "neg": lambda g, y, x: [-g],
    "abs": lambda g, y, x: [g * sign(x)],
    "sqrt": lambda g, y, x: [g / (y + y)],
    "copysign": lambda g, y, a, b: [g * sign(a) * apply("copysign", const(1, b.dtype), b), None],
    "convert": lambda g, y, x: [convert(g, x.dtype)],
    "at_least": lambda g, y, x: [g],
    "row_sum": lambda g, y, x: [g],
}


class _Term(NamedTuple):
    value: Value
    level: Level
    """The level of the node that the term comes from, even if `value` varies less often."""
    condition: Value | None = None

    def settled(self) -> Value:
        return self.value if self.condition is None else where(self.condition, self.value, 0)

    def only(self, condition: Value) -> _Term:
        both = condition if self.condition is None else self.condition & condition
        return self._replace(condition=both)


def gradients(seeds: Iterable[tuple[Node, Value, Level]], by: Sequence[Node]) -> list[Value | None]:
    """The gradient for each of some inputs, or None if no result depends on it.

    Args:
        seeds: Each result, its gradient, and the level at which the result is stored.
        by: The inputs.
    """
    terms: dict[Node, list[_Term]] = collections.defaultdict(list)
    for result, gradient, level in seeds:
        terms[result].append(_Term(gradient, level))
    nodes, moving = ordered(terms), set(by)
    moving.update(n for n in nodes if n.dtype in dtypes.WIDE and moving.intersection(n.args))
    totals = {}
    for node in reversed(nodes):
        if node in moving and terms[node]:
            totals[node] = _total(node, terms[node])
            for operand, term in _handed_on(node, totals[node]):
                terms[operand].append(term)
    return [totals[node].settled() if node in totals else None for node in by]


def may_be_linear(roots: Sequence[Node], inputs: Set[Node]) -> bool:
    """False if the graph compares a value derived from `inputs`, or adds an offset to one."""
    moving = set(inputs)

    def is_offset(node: Node) -> bool:
        return node not in moving and not (node.op == "const" and node.attr == 0)

    for node in ordered(roots):
        if moving.intersection(node.args):
            moving.add(node)
            summands = node.args[-2:] if node.op in ("add", "sub", "where") else ()
            if node.dtype == "bool" or any(map(is_offset, summands)):
                return False
    return not any(map(is_offset, roots))


def _total(node: Node, terms: list[_Term]) -> _Term:
    if node.level < Level.ELEMENT and (each := [t for t in terms if t.level is Level.ELEMENT]):
        along = _sum(each)
        taken = along.condition
        if taken is not None and taken.node.level is Level.ELEMENT:
            taken = row_max(where(taken, const(1, node.dtype), 0)) > 0
        first = _Term(row_sum(along.settled()), node.level, taken)
        terms = [first, *(term for term in terms if term.level < Level.ELEMENT)]
    return _sum(terms)._replace(level=Level.ELEMENT if node.op in ROW_REDUCTIONS else node.level)


def _sum(terms: list[_Term]) -> _Term:
    found = dict.fromkeys(None if t.condition is None else t.condition.node for t in terms)
    if len(found) == 1:
        return terms[0]._replace(value=functools.reduce(operator.add, (t.value for t in terms)))
    conditions = [Value(node) for node in found if node]
    either = None if None in found else functools.reduce(operator.or_, conditions)
    return _Term(functools.reduce(operator.add, map(_Term.settled, terms)), terms[0].level, either)


def _handed_on(node: Node, total: _Term) -> Iterator[tuple[Node, _Term]]:
    g, y, operands = total.value, Value(node), [Value(arg) for arg in node.args]
    if node.op == "where":
        yield node.args[1], total.only(operands[0])
        yield node.args[2], total.only(~operands[0])
    elif node.op == "row_max":  # Elements that tie share the gradient equally.
        is_largest = operands[0] == y
        share = g / row_sum(where(is_largest, 1, 0))
        yield node.args[0], total._replace(value=share).only(is_largest)
    elif node.args:
        if node.op == "call":
            values = [None if x is None else g * x for x in node.attr.slopes(y, *operands)]
        else:
            values = list(_TERMS[node.op](g, y, *operands))
        for operand, value in zip(node.args, values, strict=True):
            if value is not None:
                yield operand, total._replace(value=value)
