"""The maths of softmax and its relatives for one row, and what they require of their arrays.

Every formula first subtracts the row's largest number, so no exponential exceeds 1 and an offset
that the whole row shares changes nothing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

from samebits.arrays.arguments import Interval
from samebits.arrays.library import differ
from samebits.autodiff import checks
from samebits.autodiff.call import Call
from samebits.autodiff.function import Function
from samebits.graph.elementary import exp_nonpositive, log1p, minus_times_exp
from samebits.graph.rows import Rows, position, row_length, row_max, row_sum
from samebits.graph.value import Value, convert, where
from samebits.targets.program import Spec, broadcasts

INF = math.inf
_LIMITS = {"temperature": Interval(0, 1e30, "(]")}  # So that 1 / temperature is normal.


def _scaled(x: Value, factor: Value | None) -> Value:
    return x if factor is None else x * factor


def shift_of(x: Value) -> Value:
    """The largest number of a row, or 0 if all are -inf, so that subtracting it makes no NaN."""
    largest = row_max(x)
    return where(largest == -INF, 0, largest)


def nonzero(total: Value) -> Value:
    """A sum of exponentials, or 1 for that of a fully masked row, whose terms are all 0."""
    return where(total == 0, 1, total)


def _softmax(x: Value, coldness: Value | None) -> Value:
    """The probabilities. `coldness` is the reciprocal of the temperature."""
    e = exp_nonpositive(_scaled(x - shift_of(x), coldness))
    return e * (1 / nonzero(row_sum(e)))


def ones_and_rest(d: Value) -> tuple[Value, Value]:
    """sum(exp(d)) for a row whose largest number is 0, as two sums: where d is 0, and elsewhere."""
    e = exp_nonpositive(d)
    return row_sum(where(d == 0, e, 0)), row_sum(where(d == 0, 0, e))


def log_sum(d: Value) -> Value:
    """log(sum(exp(d))) for a row whose largest number is 0. It is 0 for a fully masked row."""
    ones, rest = ones_and_rest(d)
    return log1p((nonzero(ones) - 1) + rest)


def _log_softmax(x: Value, coldness: Value | None) -> Value:
    """The logarithms of the probabilities."""
    d = _scaled(x - shift_of(x), coldness)
    return d - log_sum(d)


def _logsumexp(x: Value, coldness: Value | None) -> Value:
    """The logarithm of the sum of the exponentials. It is infinite if the largest number is."""
    largest = row_max(x)
    infinity = where(abs(largest) == INF, largest, math.nan)
    d = where(x == infinity, 0, _scaled(x - largest, coldness))
    return _scaled(largest, coldness) + log_sum(d)


def _softmax_backward(y: Value, grad: Value, coldness: Value | None) -> Value:
    """The gradient, from the probabilities. Where `y` is 0 it is 0, and `grad` is ignored."""
    mean = row_sum(where(y == 0, 0, grad * y))
    return where(y == 0, 0, _scaled(y * (grad - mean), coldness))


def _log_softmax_backward(y: Value, grad: Value, coldness: Value | None) -> Value:
    """The gradient, from the logarithms. Where `y` is -inf it is 0, and `grad` is ignored."""
    total = row_sum(where(y == -INF, 0, grad))
    return where(y == -INF, 0, _scaled(minus_times_exp(grad, total, y), coldness))


def _logsumexp_backward(x: Value, grad: Value, coldness: Value | None) -> Value:
    """The gradient, from the input: a rounded result would give poor probabilities."""
    return where(x == -INF, 0, _softmax(x, coldness) * _scaled(grad, coldness))


def _masked(x: Value, mask: Value | None, length: Value | None) -> tuple[Value, Value | bool]:
    """`x` with -inf where masked, and whether each position is kept. A bad length gives NaN."""
    keeps = [] if mask is None else [mask]
    if length is not None:
        valid = (length >= 0) & (length <= convert(row_length(), length.dtype))
        keeps.append(position() < where(valid, convert(length, "int32"), row_length()))
        x = where(valid, x, math.nan)
    keep = functools.reduce(Value.__and__, keeps) if keeps else True
    return where(keep, x, -INF), keep


def _coldness(temperature: Value | None) -> Value | None:
    return None if temperature is None else 1 / temperature


def _forward(
    x: Value, mask: Any = None, length: Any = None, *, name: str = "", temperature: Any = None
) -> Value:
    x, keep = _masked(-x if name == "softmin" else x, mask, length)
    coldness = _coldness(temperature)
    if name == "logsumexp":
        return _logsumexp(x, coldness)
    if name == "log_softmax":  # A NaN spreads over its row, but not to what is masked.
        return where(keep, _log_softmax(x, coldness), -INF)
    return where(keep, _softmax(x, coldness), 0)


def _from_output(y: Value, grad: Value, *, name: str = "", temperature: Any = None) -> Value:
    formula = _log_softmax_backward if name == "log_softmax" else _softmax_backward
    coldness = _coldness(temperature)
    return formula(y, -grad if name == "softmin" else grad, coldness)


def _from_input(
    x: Value, grad: Value, mask: Any = None, length: Any = None, *, temperature: Any = None
) -> Value:
    coldness = _coldness(temperature)
    return _logsumexp_backward(_masked(x, mask, length)[0], grad, coldness)


def _gradient(
    grad: Value, y: Value, x: Value, mask: Any, length: Any, *, name: str, temperature: Any
) -> tuple[Value, None, None]:
    if name == "logsumexp":
        return _from_input(x, grad, mask, length, temperature=temperature), None, None
    return _from_output(y, grad, name=name, temperature=temperature), None, None


class _OfRows(Function):
    indices = ("mask", "length")

    def check_specs(self, specs: Mapping[str, Spec], axes: tuple[int, ...]) -> None:
        (subject, (_, shape)), *_ = specs.items()
        rows = Rows(shape, (checks.axis_of(subject, shape, axes[0]),))
        if grad := specs.get("grad"):
            checks.require_float("grad", grad)
            if differ(grad.shape, wanted := rows.without_axes if "grad" in self.per_row else shape):
                raise ValueError(f"grad has shape {grad.shape}. Give it the result's, {wanted}.")
        if mask := specs.get("mask"):
            if mask.dtype != "bool":
                raise TypeError(
                    f"mask has dtype {mask.dtype}, but must be bool, with True for what to keep. "
                    "Compare it with 0, or if it is additive, add it to x."
                )
            _require_broadcast("mask", mask, shape, "the shape of x")
        if length := specs.get("length"):
            checks.require_integer("length", length)
            _require_broadcast("length", length, rows.without_axes, "that of x without the axis")

    def check_positions(self, positions: Any, call: Call) -> None:
        length = call.rows.length
        for extreme in (positions.min(), positions.max()) if positions.size else ():
            if not 0 <= int(extreme) <= length:
                raise ValueError(f"length must be from 0 to {length}, got {extreme}.")


def _require_broadcast(name: str, spec: Spec, shape: tuple[int, ...], what: str) -> None:
    if not broadcasts(spec.shape, shape):
        raise ValueError(
            f"{name} has shape {spec.shape}, which does not broadcast to {shape}, {what}."
        )


forward = _OfRows(_forward, _gradient, _LIMITS, per_row=["length"])
backward_from_output = _OfRows(_from_output, None, _LIMITS)
backward_from_input = _OfRows(_from_input, None, _LIMITS, per_row=["grad", "length"])


@Function
def unmasked(x: Value, *, name: str = "") -> Value:
    """Softmax or log-softmax as torch defines it: a row that is all -inf gives NaN."""
    return where(row_max(x) == -INF, math.nan, _forward(x, name=name))


@Function
def unmasked_log_gradient(y: Value, grad: Value) -> Value:
    """The gradient of `unmasked` log-softmax, where a `y` of -inf counts like any other."""
    return minus_times_exp(grad, row_sum(grad), y)
