"""Batch norm, for `reproducible`, on arrays of [samples, channels, positions].

Each sum goes along the positions first and then over the samples, as `samebits.sum` would. The
backward handler calls `gradients` directly, so a gradient in a half dtype is rounded only once.
"""

from __future__ import annotations

from typing import Any

from samebits import ops
from samebits.arrays import dtypes
from samebits.arrays.library import Array
from samebits.autodiff.function import Function, function
from samebits.functions import reductions
from samebits.functions.norms import centred
from samebits.functions.statistics import moments
from samebits.graph.value import Value


@function
def _pooled(variance: Value, mean: Value, *, eps: Any, correction: Any) -> Any:
    total = ops.mean(variance + centred(mean) * centred(mean))
    return ops.mean(mean), inverse_deviation(total, eps=eps), total * correction


@function
def inverse_deviation(variance: Value, *, eps: Any) -> Value:
    """What a channel is scaled by."""
    return 1 / ops.sqrt(variance + eps)


def statistics(x: Array, eps: float) -> tuple[Array, Array, Array]:
    """Each channel's mean, inverse deviation and unbiased variance, in the compute dtype."""
    count, dtype = x.shape[0] * x.shape[2], dtypes.compute_dtype(dtypes.name_of(x.dtype))
    options = {"eps": eps, "correction": count / (count - 1) if count > 1 else float("nan")}
    return _pooled.along((0,), moments(x, divisor=x.shape[2], dtype=dtype), options)  # type: ignore[no-any-return]


def _normalise(
    x: Value, mean: Value, scale: Value, weight: Value | None = None, bias: Value | None = None
) -> Value:
    y = (x - mean) * (scale if weight is None else scale * weight)
    return y if bias is None else y + bias


def _sums(grad: Value, x: Value, mean: Value, scale: Value) -> Any:
    return ops.sum(grad * _normalise(x, mean, scale)), ops.sum(grad)


def _gradient(
    grad: Value,
    x: Value,
    mean: Value,
    scale: Value,
    weight: Value | None = None,
    of_weight: Value | None = None,
    of_bias: Value | None = None,
    *,
    count: Any,
) -> Value:
    if of_weight is not None and of_bias is not None:
        grad = grad - of_bias / count - _normalise(x, mean, scale) * (of_weight / count)
    return grad * (scale if weight is None else scale * weight)


_PER_CHANNEL = "mean", "scale", "weight", "bias", "of_weight", "of_bias"
normalise, _SUMS, _GRADIENT = (
    Function(formula, per_row=_PER_CHANNEL) for formula in (_normalise, _sums, _gradient)
)


def gradients(
    grad: Array, x: Array, mean: Array, scale: Array, weight: Array | None, *, of_batch: bool
) -> tuple[Array, Array, Array]:
    """The gradients of `x`, weight and bias. `of_batch` means the statistics came from `x`."""
    dtype = dtypes.compute_dtype(dtypes.name_of(x.dtype))
    sums = [reductions.sum(part, 0) for part in _SUMS(grad, x, mean, scale, dtype=dtype)]
    through = sums if of_batch else []
    own = _GRADIENT(grad, x, mean, scale, weight, *through, count=x.shape[0] * x.shape[2])
    return own, sums[0], sums[1]
