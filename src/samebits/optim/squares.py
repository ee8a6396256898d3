"""Checks a rule's `squares`. In int8, small values of an undeclared square would round to zero."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from samebits.arrays import arguments
from samebits.graph.node import Level, Node, ordered
from samebits.graph.tensors import Leaf, NeedsShape
from samebits.graph.value import Value, const
from samebits.optim.rule import Rule

_TRIALS = 256


def check(
    rule: Rule,
    hyper: Mapping[str, Any],
    trace: Callable[[Mapping[str, Any]], tuple[Value, dict[str, Value]]],
    read: Callable[[str], Value],
    leaf: Leaf,
) -> None:
    """Raise ValueError if `squares` names an unknown moment, or omits one that is under a root.

    `trace` runs the rule for some hyperparameters, on the moments that `read` returns.
    """
    change, moments = trace(hyper)
    # A moment may be optional, so try each flag. Strings, statics and shapes cannot be tried.
    has_words = rule.static or any(isinstance(x, str) for x in rule.defaults.values())
    unknown = set() if has_words or leaf.has_shape else set(rule.squares) - moments.keys()
    for switches in itertools.islice(_switches(rule, hyper), _TRIALS):
        if unknown:
            with contextlib.suppress(
                Exception, NeedsShape
            ):  # A rule need not take every combination.
                unknown -= trace(switches)[1].keys()
    for name in sorted(unknown):
        hint = arguments.suggestion(name, moments) if moments else "It has none."
        raise ValueError(f"squares names {name!r}, which is no moment of {rule.name}. {hint}")
    roots = [node.args[0] for node in ordered([change.node]) if node.op == "sqrt"]
    terms = _terms(roots)
    for name in moments.keys() - rule.squares - leaf.slots.keys():
        if read(name).node in terms:
            raise ValueError(
                f"{rule.name} takes the root of the moment {name!r}, which int8 would round to "
                f"zero. Declare it with samebits.rule(squares={name!r})."
            )


def _switches(rule: Rule, hyper: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The hyperparameters with each setting of those on which the formula may branch."""

    def choices(name: str, default: Any) -> list[Any]:
        if isinstance(default, bool):
            return [True, False]
        return [const(1, hyper["lr"].dtype), None] if default is None else [hyper[name]]

    for values in itertools.product(*itertools.starmap(choices, rule.defaults.items())):
        yield dict(zip(rule.defaults, values, strict=True))


def _terms(sums: Iterable[Node]) -> set[Node]:
    """The nodes from which `sums` are computed by adding, scaling and `where` alone."""

    def parts(node: Node) -> tuple[Node, ...]:
        varying = tuple(arg for arg in node.args if arg.level > Level.LEAF)
        if node.op == "where" and all(arg.level > Level.LEAF for arg in node.args[1:]):
            return node.args[1:]
        is_linear = node.op in ("add", "sub") or (node.op in ("mul", "div") and len(varying) == 1)
        return varying if is_linear else ()

    found, waiting = set[Node](), list(sums)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += parts(node)
    return found
