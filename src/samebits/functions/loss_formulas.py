"""The maths of cross-entropy, and what it requires of its arrays.

Where a result is the difference between a probability and 1, it is taken from the sum of the other
probabilities, and so keeps its digits near zero.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from samebits.arrays import arguments
from samebits.arrays.library import Shape, differ
from samebits.autodiff import checks
from samebits.autodiff.call import Call
from samebits.autodiff.function import Function
from samebits.functions.loss_targets import Target
from samebits.functions.softmax_formulas import nonzero, shift_of
from samebits.graph.elementary import exp_nonpositive, log1p
from samebits.graph.rows import position, row_length, row_sum
from samebits.graph.value import Value, const, convert, stop_gradient, where
from samebits.targets.program import Spec

_LABELS = "Pass the number of each row's class, or an array of probabilities in the logits' shape."


class _Summary(NamedTuple):
    """All that the gradient of cross-entropy needs to know of a row as a whole."""

    shift: Value
    others: Value
    """The sum of the exponentials of the wrong classes."""
    picked: Value
    """The shifted logit of the right class."""


class _Row(NamedTuple):
    """A row of logits, and how its loss is defined."""

    logits: Value
    is_label: Value
    counts: Value
    """False for an ignored row, whose logits may be anything."""
    is_valid: Value
    """False for a label out of range, which gets here only if Python could not read it."""
    smoothing: Value | None
    z_loss: Value | None

    def shifted(self, shift: Value) -> Value:
        """The logits less a shift."""
        return where(self.counts, self.logits - shift, 0)

    def loss(self) -> Value:
        """The row's loss: `Target.loss` for an unweighted integer label, with less work."""
        summary = _summarize(self)
        total, log_total = _total_and_log(summary)
        target = summary.picked
        if self.smoothing is not None:
            mean = row_sum(self.shifted(summary.shift)) / convert(row_length(), target.dtype)
            # A logit of -inf that has no weight must not make a NaN.
            right = where(self.smoothing == 1, 0, target)
            spread = where(self.smoothing == 0, 0, mean)
            target = (1 - self.smoothing) * right + self.smoothing * spread
        loss = log_total - target
        if self.z_loss is not None:
            log_z = summary.shift + log_total
            loss = loss + self.z_loss * log_z * log_z
        return where(self.counts, where(total == 0, stop_gradient(loss), loss), 0)

    def gradients(self, grad: Value) -> tuple[Value, None, None]:
        """As `Target.gradients`, but only the logits have one."""
        summary = _summarize(self)
        total, log_total = _total_and_log(summary)
        grad = where(self.counts & (total != 0), grad, 0)
        unit = grad / nonzero(total)
        right = -(summary.others * unit)
        if self.z_loss is not None:
            extra = 2 * self.z_loss * (summary.shift + log_total) * unit
            right, unit = right + extra * exp_nonpositive(summary.picked), unit + extra
        wrong = exp_nonpositive(self.shifted(summary.shift)) * unit
        if self.smoothing is not None:
            share = self.smoothing * grad / convert(row_length(), grad.dtype)
            right, wrong = right + (self.smoothing * grad - share), wrong - share
        return where(self.is_label, right + 0.0, wrong), None, None


def _summarize(row: _Row) -> _Summary:
    """Two passes over the logits."""
    shift = where(row.counts, shift_of(row.logits), 0)
    d = row.shifted(shift)
    others = row_sum(where(row.is_label, 0, exp_nonpositive(d)))
    return _Summary(
        shift, where(row.is_valid, others, math.nan), row_sum(where(row.is_label, d, 0))
    )


def _total_and_log(summary: _Summary) -> tuple[Value, Value]:
    """The sum of all exponentials, and its logarithm, or 0 for a fully masked row."""
    own = exp_nonpositive(summary.picked)
    total = summary.others + own
    return total, log1p(where(total == 0, 0, summary.others + (own - 1)))


def _counts(labels: Value, ignore_index: int) -> Value:
    return labels != arguments.integer("ignore_index", ignore_index, -(2**31))


def _is_label(labels: Value) -> Value:
    return position() == convert(labels, "int32")


def _row(
    logits: Value,
    labels: Any,
    weight: Any,
    soft_labels: Any,
    *,
    ignore_index: int,
    label_smoothing: Any,
    z_loss: Any,
) -> _Row | Target:
    if labels is None:
        return Target(logits, soft_labels, weight, True, label_smoothing, z_loss)
    counts = _counts(labels, ignore_index)
    is_valid = ~counts | ((labels >= 0) & (labels < convert(row_length(), labels.dtype)))
    if weight is None:
        return _Row(logits, _is_label(labels), counts, is_valid, label_smoothing, z_loss)
    shares = where(is_valid, where(_is_label(labels), const(1, logits.dtype), 0), math.nan)
    return Target(logits, shares, weight, counts, label_smoothing, z_loss)


def _losses(
    logits: Value,
    labels: Any = None,
    weight: Any = None,
    soft_labels: Any = None,
    *,
    ignore_index: int,
    label_smoothing: Any,
    z_loss: Any,
) -> Value:
    options = {"label_smoothing": label_smoothing, "z_loss": z_loss}
    return _row(logits, labels, weight, soft_labels, ignore_index=ignore_index, **options).loss()


def _gradient(grad: Value, _: Value, *arrays: Any, **options: Any) -> tuple[Value | None, ...]:
    of_logits, of_weight, of_soft_labels = _row(*arrays, **options).gradients(grad)
    return of_logits, None, of_weight, of_soft_labels


def _losses_and_gradient(
    logits: Value,
    labels: Any = None,
    weight: Any = None,
    soft_labels: Any = None,
    share: Any = None,
    *,
    ignore_index: int,
    label_smoothing: Any,
    z_loss: Any,
    denominator: Any = None,
) -> tuple[Value, Value]:
    options = {"label_smoothing": label_smoothing, "z_loss": z_loss}
    row = _row(logits, labels, weight, soft_labels, ignore_index=ignore_index, **options)
    if share is None:
        share = _divided(const(1, logits.dtype), None, None, ignore_index, denominator)
    return row.loss(), row.gradients(share)[0]


def _label_weights(weight: Value, labels: Value, *, ignore_index: int) -> Value:
    """What each row adds to the divisor of a mean."""
    return row_sum(where(_is_label(labels) & _counts(labels, ignore_index), weight, 0))


def _divided(x: Value, labels: Any, weights: Any, ignore_index: int, denominator: Any) -> Value:
    """`x` over the divisor of a mean, if there is one: the labels' count, or the rows' weights."""
    if labels is not None:  # With no label that counts, the loss is 0 whatever the denominator.
        count = row_sum(where(_counts(labels, ignore_index), const(1, x.dtype), 0))
        return x / where(count == 0, 1, count if denominator is None else denominator)
    divisor = denominator if weights is None else row_sum(weights)
    return x if divisor is None else x / nonzero(divisor)


def _total(
    losses: Value, labels: Any = None, weights: Any = None, *, ignore_index: int, denominator: Any
) -> Value:
    return _divided(row_sum(losses), labels, weights, ignore_index, denominator)


def _share(labels: Value, *, grad: Any = 1.0, ignore_index: int, denominator: Any) -> Value:
    """The gradient that each row's loss gets from the mean."""
    return _divided(grad, labels, None, ignore_index, denominator)


@Function
def weighted_share(weights: Value) -> Value:
    """As `_share`, for a mean that divides by the sum of the rows' weights."""
    return _divided(const(1, weights.dtype), None, weights, 0, None)


class _OfLabels(Function):
    indices = ("labels",)

    def check_specs(self, specs: Mapping[str, Spec], axes: tuple[int, ...]) -> None:
        logits, labels, soft = map(specs.get, ("logits", "labels", "soft_labels"))
        if labels:
            checks.require_integer("labels", labels, _LABELS)
        if not logits:
            return
        if not (labels or soft):
            raise TypeError(f"labels is None. {_LABELS}")
        if soft and differ(soft.shape, logits.shape):
            raise TypeError(
                f"labels has dtype {soft.dtype} and shape {soft.shape}, but logits has shape "
                f"{logits.shape}. {_LABELS}"
            )
        if labels and differ(labels.shape, logits.shape[:-1]):
            raise ValueError(
                f"labels has shape {labels.shape}, but logits of shape {logits.shape} need "
                f"{logits.shape[:-1]}. Put the classes on the last axis. Soft labels must be "
                "floats."
            )
        if weight := specs.get("weight"):
            require_weights("weight", weight, logits.shape[-1:])

    def check_positions(self, positions: Any, call: Call) -> None:
        require_classes(positions, call.rows.length, call.trace.constants["ignore_index"])


def require_weights(name: str, weight: Spec, classes: Shape) -> None:
    """Raise unless an array has a float for each class."""
    checks.require_float(name, weight)
    if differ(weight.shape, classes):
        raise ValueError(f"{name} has shape {weight.shape}. Give one for each class: {classes}.")


def require_classes(labels: Any, count: int, ignored: int) -> None:
    """Raise ValueError unless each label of a NumPy array is one of `count` classes, or ignored."""
    if (wrong := ((labels < 0) | (labels >= count)) & (labels != ignored)).any():
        raise ValueError(
            f"labels holds {labels[wrong].flat[0]}, but there are {count} classes. A label "
            f"must be below that and not negative, or ignore_index ({ignored})."
        )


OF_ROWS = {"label_smoothing": arguments.Interval(0, 1, "[]"), "z_loss": arguments.NOT_NEGATIVE}
_OF_ALL, _STATIC = {"denominator": arguments.NOT_NEGATIVE}, ["ignore_index"]
losses = _OfLabels(_losses, _gradient, OF_ROWS, _STATIC, per_row=["labels"])
losses_and_gradient = _OfLabels(
    _losses_and_gradient, None, OF_ROWS | _OF_ALL, _STATIC, ["labels", "share"]
)
label_weights = _OfLabels(_label_weights, None, None, _STATIC, ["labels"])
total = _OfLabels(_total, None, _OF_ALL, _STATIC)
share = _OfLabels(_share, None, _OF_ALL, _STATIC)
