"""Layer, RMS, group, weight and batch norm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.autodiff.function import Function
from samebits.functions import batch_norm, norms
from samebits.functions import pointwise as f
from samebits.torch.scope.operands import each, laid_out_like, wide
from samebits.torch.scope.tables import STOCK, Handler, kernel, layer

# The formulas without our checks of eps, since torch accepts any.
layer_norm, rms_norm = (Function(x.formula) for x in (norms.layer_norm, norms.rms_norm))


def _over_last(
    norm: Handler, x: Tensor, shape: Sequence[int], *weights: Tensor | None, eps: float
) -> Any:
    shapes = [x.shape[x.ndim - len(shape) :], *(w.shape for w in weights if w is not None)]
    if not shape or any(list(own) != shape for own in shapes):
        raise RuntimeError(
            f"normalized_shape is {shape}, but the shapes of the input's last axes and of the "
            f"weights are {[list(own) for own in shapes]}. All must be equal."
        )
    if len(shape) == 1:
        return norm(x, *weights, eps=eps)
    flat = [w if w is None else w.flatten() for w in weights]
    return norm(x.flatten(-len(shape)), *flat, eps=eps).reshape(x.shape)


@layer("layer_norm")
def _layer_norm(
    x: Tensor, shape: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: bool
) -> Any:
    return _over_last(layer_norm, x, shape, weight, bias, eps=eps)


@layer("rms_norm")
def _rms_norm(x: Tensor, shape: list[int], weight: Any = None, eps: float | None = None) -> Any:
    eps = torch.finfo(wide(x.dtype)).eps if eps is None else eps
    return _over_last(rms_norm, x, shape, weight, eps=eps)


@layer("group_norm")
def _group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: bool
) -> Any:
    shape = groups, x.shape[1] // groups
    rows = x.reshape(len(x), *shape, math.prod(x.shape[2:]))
    weights = [w if w is None else w.reshape(*shape, 1) for w in (weight, bias)]
    y = layer_norm.along((2, 3), [rows, *weights], {"eps": eps})
    return laid_out_like(x, y.reshape(x.shape))


@layer("_weight_norm")
def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Any:
    x = direction.to(wide(direction.dtype))
    return (x * (length / torch.norm_except_dim(x, 2, dim))).to(direction.dtype)


@layer("batch_norm")
def _batch_norm(x: Tensor, *args: Any) -> Any:
    """Always `native_batch_norm`. The last argument, which would allow cuDNN, is dropped."""
    return torch.native_batch_norm(x, *args[:-1])[0] if x.numel() else STOCK


def _planes(x: Tensor) -> Tensor:
    """`x` as [samples, channels, positions], or as [1, channels, samples] with one position."""
    planes = x.reshape(*x.shape[:2], -1)
    return planes if planes.shape[2] > 1 else planes.transpose(0, 2)


def _from_planes(x: Tensor, planes: Tensor) -> Tensor:
    planes = planes if math.prod(x.shape[2:]) > 1 else planes.transpose(0, 2).contiguous()
    return laid_out_like(x, planes.view(x.shape))


@kernel("native_batch_norm")
def _normalise(
    x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, rate: float, eps: float
) -> Any:
    for own in (weight, bias, mean, var):
        if own is not None and own.shape != x.shape[1:2]:
            raise ValueError(
                f"The input has {x.shape[1]} channels, but a weight, bias or running statistic "
                f"has shape {list(own.shape)}."
            )
    if not training:
        if mean is None or var is None:
            raise ValueError("running_mean and running_var must be given in evaluation mode.")
        scale = batch_norm.inverse_deviation(var, eps=eps, dtype=wide(x.dtype))
        y = batch_norm.normalise(_planes(x), mean, scale, weight, bias)
        return _from_planes(x, y), x.new_empty(0), x.new_empty(0)
    own_mean, scale, own_var = batch_norm.statistics(planes := _planes(x), eps)
    for running, own in (mean, own_mean), (var, own_var):
        if running is not None:
            running.copy_(each(f.lerp, running, own, rate).result())
    y = batch_norm.normalise(planes, own_mean, scale, weight, bias)
    return _from_planes(x, y), own_mean, scale


@kernel("native_batch_norm_backward")
def _gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Any,
    running_var: Any,
    mean: Any,
    scale: Any,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Any:
    if not training:
        mean = running_mean
        scale = batch_norm.inverse_deviation(running_var, eps=eps, dtype=wide(x.dtype))
    planes = _planes(grad), _planes(x)
    own, *sums = batch_norm.gradients(*planes, mean, scale, weight, of_batch=training)
    found = _from_planes(x, own), *(y if weight is None else y.to(weight.dtype) for y in sums)
    return tuple(y if is_wanted else None for y, is_wanted in zip(found, wanted, strict=True))
