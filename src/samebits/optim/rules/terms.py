"""The terms that several rules share."""

from __future__ import annotations

import math

from samebits import ops
from samebits.ops import Value


def not_negative(*names: str) -> dict[str, tuple[float, float]]:
    """The `limits` of hyperparameters that may be any number from 0 up."""
    return dict.fromkeys(names, (0, math.inf))


def objective(weight: Value, grad: Value, maximize: bool, weight_decay: Value | None) -> Value:
    """The gradient of what is minimised, an L2 penalty included."""
    if maximize:
        grad = -grad
    if weight_decay is None:
        return grad
    return ops.where(weight_decay == 0, grad, grad + weight_decay * weight)


def average(old: Value, new: Value, beta: Value) -> Value:
    """beta * old + (1 - beta) * new, as a lerp from the nearer end, which rounds least."""
    near_old = beta > 0.5
    return ops.where(near_old, old, new) + ops.where(near_old, 1 - beta, -beta) * (new - old)


def mean_square(old: Value, new: Value, beta: Value) -> Value:
    """The running average of squares."""
    return beta * old + (1 - beta) * new * new
