"""Calls a formula on symbolic values, and so makes its trace."""

from __future__ import annotations

import contextlib
import linecache
import math
import pathlib
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from samebits.arrays import dtypes
from samebits.arrays.arguments import Interval
from samebits.autodiff.parameters import NUMBER, Signature
from samebits.autodiff.trace import Port, Trace
from samebits.graph.choices import computing_in
from samebits.graph.node import ROW_REDUCTIONS, Level, make, ordered
from samebits.graph.rows import row_sum
from samebits.graph.value import Value, where

_PACKAGE = str(pathlib.Path(__file__).parents[1])
_ADVICE = {
    r"\bValue\b": "A formula has symbolic values. Use Python's operators and samebits.ops on them.",
    "cannot be combined with a traced": "An array must be one of the formula's arguments.",
    "not defined on.*bool": "To compute with a bool, write ops.where(it, 1, 0).",
    "where takes a condition": "The condition must be a bool, such as `mask != 0`.",
    "cannot steer|not defined on.*int": "A keyword that static= names arrives as Python's number.",
    r"(row_\w+|largest|smallest)\(\)": "A reduction takes one value, and reduces its last axis.",
    "positional argument": "A gradient takes (grad, result), and then what the formula takes.",
}
"""The advice to append to an error, by a regular expression that its message matches."""


def trace_formula(function: Any, signature: Signature) -> Trace:
    """The trace of a `Function`."""
    stored = [signature.dtype] if isinstance(signature.dtype, str) else list(signature.dtype)
    wide = dtypes.compute_dtype(*stored, *(dtype for _, dtype, _ in signature.arrays))
    ports = operands_of(signature, wide)
    given = {port.name: Value(port.node) for port in ports}
    arrays = [given.get(name) for name in function.parameters.arrays]
    options = signature.constants()
    for name in (port.name for port in ports if port.is_number):
        options[name] = _within(given[name], function.limits.get(name))

    with _pointing_at(function.formula, ports), computing_in(wide):
        returned = function.formula(*arrays, **options)
    is_tuple = isinstance(returned, tuple)
    values = _floats(function.formula, returned if is_tuple else (returned,), wide)
    if isinstance(signature.dtype, tuple) and len(stored) != len(values):
        raise ValueError(f"dtype must be one dtype, or one for each of {len(values)} results.")
    results = tuple(
        Port("result", x.node, stored[i % len(stored)], _level(x)) for i, x in enumerate(values)
    )

    def gradient(grads: list[Value], kept: list[Value]) -> list[Value | None]:
        first = (tuple(grads), tuple(kept)) if is_tuple else (grads[0], kept[0])
        with _pointing_at(function.gradient, ports), computing_in(wide):
            found = function.gradient(*first, *arrays, **options)
        by_name = _by_array(function, found if isinstance(found, tuple | list) else (found,), wide)
        return [_summed_for(port, by_name.get(port.name), values) for port in ports]

    own = gradient if function.gradient else None
    return Trace(function, signature, (), tuple(ports), results, own, is_tuple=is_tuple)


def operands_of(signature: Signature, wide: str) -> list[Port]:
    """The arrays, and then the numbers."""
    return [_array(*array, wide) for array in signature.arrays] + [
        Port(name, make("input", wide, (), name, Level.GROUP), wide, Level.GROUP, True)
        for name, option in signature.flags
        if option == NUMBER
    ]


def _array(name: str, dtype: str, per_row: bool, wide: str) -> Port:
    level = Level.GROUP if per_row else Level.ELEMENT
    computed = wide if dtype in dtypes.FLOATS else "int64" if "int64" in dtype else "int32"
    return Port(
        name, make("input", "bool" if dtype == "bool" else computed, (), name, level), dtype, level
    )


def _level(x: Value) -> Level:
    return Level.GROUP if x.node.level is Level.GROUP else Level.ELEMENT


def _within(x: Value, limits: Interval | None) -> Value:
    """`x`, or NaN if it is outside `limits`. Only a number that Python could not check can be."""
    if limits is None:
        return x
    above = x >= limits.low if limits.ends[0] == "[" else x > limits.low
    is_open = limits.ends[1] == ")" and limits.high < math.inf
    return where(above & (x < limits.high if is_open else x <= limits.high), x, math.nan)


def _floats(formula: Callable[..., Any], values: Any, wide: str) -> list[Value]:
    for x in values or [None]:
        if not isinstance(x, Value) or x.dtype != wide:
            found = f"{x.dtype} value" if isinstance(x, Value) else type(x).__name__
            raise TypeError(
                f"{formula.__name__} returned a {found}. It must return a floating-point value "
                f"that it computes from its arguments, or a tuple of them.{_line(formula, None)}"
            )
    return list(values)


def _by_array(function: Any, found: Any, wide: str) -> Mapping[str, Value]:
    arrays = function.parameters.arrays
    if len(found) != len(arrays):
        raise TypeError(
            f"{function.gradient.__name__} must return a gradient, or None, for each of "
            f"{', '.join(arrays)}.{_line(function.gradient, None)}"
        )
    given = {name: x for name, x in zip(arrays, found, strict=True) if x is not None}
    if given:
        _floats(function.gradient, given.values(), wide)
    return given


def _summed_for(port: Port, gradient: Value | None, results: list[Value]) -> Value | None:
    """A per-row or 0-d array's gradient: per-element terms are summed along the row."""
    if gradient is None or port.level is Level.ELEMENT:
        return gradient
    if gradient.node.level is Level.ELEMENT:
        return row_sum(gradient)
    reached = {port.node}
    reached.update(n for n in ordered(x.node for x in results) if reached.intersection(n.args))
    if any(node.level is Level.ELEMENT or node.op in ROW_REDUCTIONS for node in reached):
        raise TypeError(
            f"{port.name} has no axes and is used at each element, but its gradient is one value "
            "for a whole row. Return each element's term: they are summed for you."
        )
    return gradient


@contextlib.contextmanager
def _pointing_at(formula: Callable[..., Any], ports: list[Port]) -> Iterator[None]:
    """Adds to an error's message the line of the formula, which a compiler's traceback may lose."""
    try:
        yield
    except Exception as error:
        advice = [text for sign, text in _ADVICE.items() if re.search(sign, str(error))]
        advice += [
            f"{port.name} has dtype {port.dtype}. To compute with it, convert it to a float."
            for port in ports
            if port.dtype not in dtypes.FLOATS and port.node.dtype in str(error)
        ]
        line = _line(formula, error)
        error.args = ("\n".join([str(error), *(advice if line else advice[-1:])]) + line,)
        raise


def _line(formula: Callable[..., Any], error: Exception | None) -> str:
    frames = traceback.extract_tb(error.__traceback__) if error else []
    places = [
        (x.filename, x.lineno or 0) for x in frames if x.filename == formula.__code__.co_filename
    ]
    file, number = (places or [(formula.__code__.co_filename, formula.__code__.co_firstlineno)])[-1]
    if file.startswith(_PACKAGE):
        return ""
    return f'\n  File "{file}", line {number}\n    {linecache.getline(file, number).strip()}'
