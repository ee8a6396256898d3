"""Variances, vector norms and the like, for `reproducible`. Each reduces the given axes."""

from __future__ import annotations

import math
from typing import Any

from samebits import ops
from samebits.autodiff.function import function
from samebits.functions.norms import centred
from samebits.graph.value import Value


@function
def moments(x: Value, *, divisor: Any, root: bool = False) -> Any:
    """The sum of the squared deviations over `divisor`, or the root of that, and the mean."""
    variance = ops.sum(centred(x) * centred(x)) / divisor
    return ops.sqrt(variance) if root else variance, ops.mean(x)


@function(static=["order"])
def vector_norm(x: Value, *, order: float) -> Value:
    """As NumPy's `vector_norm`."""
    if math.isinf(order):
        return ops.max(abs(x)) if order > 0 else ops.min(abs(x))
    if order in (0, 1):
        return ops.sum(abs(x) if order else ops.where(x == 0, 0, 1))
    return ops.sum(abs(x) ** order) ** (1 / order)


@function
def log_sum_exp(x: Value) -> Value:
    """log(sum(e^x)). As torch does, it shifts by the largest value if that is finite."""
    shift = ops.where(ops.is_finite(ops.max(x)), ops.max(x), 0)
    return ops.log(ops.sum(ops.exp(x - shift))) + shift
