"""The maths of softmax and cross-entropy for one row, in the compute dtype.

Every function first subtracts the row's largest number, so no exponential exceeds 1 and an offset
that the whole row shares changes nothing. Where a result is the difference between a probability
and 1, it is taken from the sum of the other probabilities, and so keeps its digits near zero.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from samebits.graph.elementary import exp_nonpositive, log1p, minus_times_exp
from samebits.graph.rows import row_length, row_max, row_sum
from samebits.graph.value import Value, convert, where

INF = math.inf


def _scaled(x: Value, factor: Value | None) -> Value:
    return x if factor is None else x * factor


def _shift(x: Value) -> Value:
    """The largest number of a row. A row that is all -inf stays so."""
    largest = row_max(x)
    return where(largest == -INF, 0, largest)


def _nonzero(total: Value) -> Value:
    """A sum of exponentials, or 1 for that of a fully masked row, whose terms are all 0."""
    return where(total == 0, 1, total)


def softmax(x: Value, coldness: Value | None) -> Value:
    """The probabilities. `coldness` is the reciprocal of the temperature."""
    e = exp_nonpositive(_scaled(x - _shift(x), coldness))
    return e * (1 / _nonzero(row_sum(e)))


def _log_sum(d: Value) -> Value:
    """log(sum(exp(d))) for a row whose largest number is 0."""
    e = exp_nonpositive(d)
    ones, rest = row_sum(where(d == 0, e, 0)), row_sum(where(d == 0, 0, e))
    return log1p((_nonzero(ones) - 1) + rest)


def log_softmax(x: Value, coldness: Value | None) -> Value:
    """The logarithms of the probabilities."""
    d = _scaled(x - _shift(x), coldness)
    return d - _log_sum(d)


def logsumexp(x: Value, coldness: Value | None) -> Value:
    """The logarithm of the sum of the exponentials. It is infinite if the largest number is."""
    largest = row_max(x)
    infinity = where(abs(largest) == INF, largest, math.nan)
    d = where(x == infinity, 0, _scaled(x - largest, coldness))
    return _scaled(largest, coldness) + _log_sum(d)


def softmax_backward(y: Value, grad: Value, coldness: Value | None) -> Value:
    """The gradient, from the probabilities. One of 0 neither reads nor gets a gradient."""
    mean = row_sum(where(y == 0, 0, grad * y))
    return where(y == 0, 0, _scaled(y * (grad - mean), coldness))


def log_softmax_backward(y: Value, grad: Value, coldness: Value | None) -> Value:
    """The gradient, from the logarithms. One of -inf neither reads nor gets a gradient."""
    total = row_sum(where(y == -INF, 0, grad))
    return where(y == -INF, 0, _scaled(minus_times_exp(grad, total, y), coldness))


def logsumexp_backward(x: Value, grad: Value, coldness: Value | None) -> Value:
    """The gradient, from the input: a rounded result would give poor probabilities."""
    return where(x == -INF, 0, softmax(x, coldness) * _scaled(grad, coldness))


class Summary(NamedTuple):
    """All that the gradient of cross-entropy needs to know of a row as a whole."""

    shift: Value
    others: Value
    """The sum of the exponentials of the wrong classes."""
    picked: Value
    """The shifted logit of the right class."""


class Row(NamedTuple):
    """A row of logits, and how its loss is defined."""

    logits: Value
    is_label: Value
    counts: Value
    """False for an ignored row, whose logits may be anything."""
    smoothing: Value | None
    z_loss: Value | None

    def shifted(self, shift: Value) -> Value:
        """The logits less a shift."""
        return where(self.counts, self.logits - shift, 0)


def summarize(row: Row) -> Summary:
    """Two passes over the logits."""
    shift = where(row.counts, _shift(row.logits), 0)
    d = row.shifted(shift)
    others = row_sum(where(row.is_label, 0, exp_nonpositive(d)))
    return Summary(shift, others, row_sum(where(row.is_label, d, 0)))


def _total_and_log(summary: Summary) -> tuple[Value, Value]:
    """The sum of all exponentials, and its logarithm, or 0 for a fully masked row."""
    own = exp_nonpositive(summary.picked)
    total = summary.others + own
    return total, log1p(where(total == 0, 0, summary.others + (own - 1)))


def cross_entropy(row: Row, summary: Summary) -> Value:
    """The loss of a row."""
    _, log_total = _total_and_log(summary)
    target = summary.picked
    if row.smoothing is not None:
        mean = row_sum(row.shifted(summary.shift)) / convert(row_length(), target.dtype)
        # A logit of -inf that has no weight must not make a NaN.
        right, spread = where(row.smoothing == 1, 0, target), where(row.smoothing == 0, 0, mean)
        target = (1 - row.smoothing) * right + row.smoothing * spread
    loss = log_total - target
    if row.z_loss is not None:
        log_z = summary.shift + log_total
        loss = loss + row.z_loss * log_z * log_z
    return where(row.counts, loss, 0)


def cross_entropy_backward(row: Row, summary: Summary, grad: Value) -> Value:
    """The gradient of `grad` times the loss of a row."""
    total, log_total = _total_and_log(summary)
    grad = where(row.counts & (total != 0), grad, 0)
    unit = grad / _nonzero(total)
    right = -(summary.others * unit)
    if row.z_loss is not None:
        extra = 2 * row.z_loss * (summary.shift + log_total) * unit
        right, unit = right + extra * exp_nonpositive(summary.picked), unit + extra
    wrong = exp_nonpositive(row.shifted(summary.shift)) * unit
    if row.smoothing is not None:
        share = row.smoothing * grad / convert(row_length(), grad.dtype)
        right, wrong = right + (row.smoothing * grad - share), wrong - share
    return where(row.is_label, right + 0.0, wrong)
