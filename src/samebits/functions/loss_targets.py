"""Cross-entropy against any target: soft labels, or labels whose classes have weights.

A class's mass is its share of the target, smoothed, times its weight. The loss of a row is the sum
of each mass times -log(probability) + z_loss * logsumexp^2.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from samebits.functions.softmax_formulas import log_sum, nonzero, ones_and_rest, shift_of
from samebits.graph.elementary import exp_nonpositive
from samebits.graph.rows import row_length, row_sum
from samebits.graph.value import Value, convert, stop_gradient, where


class Target(NamedTuple):
    """A row of logits, and what they should predict."""

    logits: Value
    shares: Value
    weight: Value | None
    counts: Value | bool
    """False for an ignored row, whose logits may be anything."""
    smoothing: Value | None
    z_loss: Value | None

    def loss(self) -> Value:
        """The row's loss."""
        (d, log_z), mass = self._shifted(), self._weighted(self._smoothed())
        loss = row_sum(mass) * self._of_largest(d, log_z) - row_sum(
            where(_is_void(d, mass), 0, mass * d)
        )
        return where(self.counts, where(_total(d) == 0, stop_gradient(loss), loss), 0)

    def gradients(self, grad: Value) -> tuple[Value, Value, Value]:
        """The gradients of `grad` times the loss, for the logits, the weight and the shares."""
        (d, log_z), mass = self._shifted(), self._weighted(self._smoothed())
        (ones, rest), total = ones_and_rest(d), _total(d)
        grad = where(total == 0, 0, where(self.counts, grad, 0))
        predicted = exp_nonpositive(d) * row_sum(mass)
        # Where the largest logit has all the mass, the first difference is exact.
        slope = (predicted - mass * ones) - mass * rest
        if self.z_loss is not None:
            slope = slope + predicted * (2 * self.z_loss * log_z)
        of_mass = where(
            (total == 0) | _is_void(d, mass), 0, grad * (self._of_largest(d, log_z) - d)
        )
        of_shares = of_mass if self.smoothing is None else of_mass * (1 - self.smoothing)
        of_logits = slope * (grad / nonzero(total)) + 0.0
        return of_logits, of_mass * self._smoothed(), self._weighted(of_shares)

    def _shifted(self) -> tuple[Value, Value]:
        """The logits less the largest, and their logsumexp, or 0 for a fully masked row."""
        shift = where(self.counts, shift_of(self.logits), 0)
        d = where(self.counts, self.logits - shift, 0)
        return d, shift + log_sum(d)

    def _of_largest(self, d: Value, log_z: Value) -> Value:
        """The loss for a mass of 1 on the largest logit."""
        return log_sum(d) if self.z_loss is None else log_sum(d) + self.z_loss * log_z * log_z

    def _smoothed(self) -> Value:
        if self.smoothing is None:
            return self.shares
        spread = self.smoothing / convert(row_length(), self.logits.dtype)
        return (1 - self.smoothing) * self.shares + spread

    def _weighted(self, x: Value) -> Value:
        return x if self.weight is None else x * self.weight


def _is_void(d: Value, mass: Value) -> Value:
    """Whether a logit is -inf and has no mass, so that their product must be 0 and not NaN."""
    return (d == -math.inf) & (mass == 0)


def _total(d: Value) -> Value:
    """The sum of the exponentials of the shifted logits."""
    ones, rest = ones_and_rest(d)
    return ones + rest
