"""Norms along the last axis."""

from __future__ import annotations

from typing import Any

from samebits import ops
from samebits.arrays.arguments import NOT_NEGATIVE
from samebits.autodiff.function import function
from samebits.graph import pairs
from samebits.graph.value import Value


def _inverse_root(x: Value) -> Value:
    """1 / sqrt(x), with a step of Newton's method that undoes all roundings but the last."""
    rough = 1 / ops.sqrt(x)
    nearly_one = pairs.two_product(x, rough) * rough
    step = rough * ((1 - nearly_one.hi) - nearly_one.lo) * 0.5
    return rough + ops.stop_gradient(ops.where(ops.is_finite(step), step, 0))


def centred(x: Value) -> Value:
    """A row minus its mean. A second subtraction removes the rounding error of the first."""
    near = x - ops.stop_gradient(ops.mean(x))
    return near - ops.mean(near)


@function(limits={"eps": NOT_NEGATIVE})
def rms_norm(x: Value, weight: Value | None = None, *, eps: Any = 1e-5) -> Value:
    """x / sqrt(mean(x^2) + eps) * weight, along the last axis.

    All of it runs in float32, or in float64 if an array is, and the result is rounded once.

    Example:
        >>> import numpy as np, samebits as sb
        >>> sb.rms_norm(np.float16([2, -2]), np.float32([1, 3]))
        array([ 1., -3.], dtype=float16)
    """
    y = x * _inverse_root(ops.mean(x * x) + eps)
    return y if weight is None else y * weight


@function(limits={"eps": NOT_NEGATIVE})
def layer_norm(
    x: Value, weight: Value | None = None, bias: Value | None = None, *, eps: Any = 1e-5
) -> Value:
    """(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias, along the last axis.

    It computes as `rms_norm` does. The mean is subtracted twice: the second time removes the error
    of the first, so a row that lies far from zero keeps its digits.
    """
    y = rms_norm(centred(x), weight, eps=eps)
    return y if bias is None else y + bias  # type: ignore[no-any-return]
