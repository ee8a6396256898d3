"""Norms, softmax, attention and embeddings."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.autodiff.function import Function
from samebits.functions import activations, norms, softmax, statistics
from samebits.functions.attention import attention
from samebits.functions.embedding import summed_rows
from samebits.functions.softmax_formulas import unmasked
from samebits.torch.scope.operands import FLOATS, Pointwise, axis_of, laid_out_like, wide
from samebits.torch.scope.tables import (
    KERNELS,
    LAYERS,
    STOCK,
    Handler,
    Unsupported,
    composed,
    layer,
)

# Torch sets no limit to eps.
layer_norm, rms_norm = (Function(x.formula) for x in (norms.layer_norm, norms.rms_norm))


def _activation(function: Function, x: Tensor) -> Any:
    """Torch would derive the gradient from the result, where ours keeps more digits."""
    return Pointwise(function, [x], {}, x.dtype).result() if x.dtype in FLOATS else STOCK


for _name in ("sigmoid", "tanh"):
    LAYERS[_name] = functools.partial(_activation, getattr(activations, _name))


def _softmax(name: str, x: Tensor, dim: int, half_to_float: bool = False) -> Any:
    axes, dtype = (axis_of(x, dim),), wide(x.dtype) if half_to_float else x.dtype
    y = unmasked.along(axes, [x if x.ndim else x[None]], {"name": name}, dtype)
    return y if x.ndim else y[0]


def _softmax_backward(function: Handler, grad: Tensor, y: Tensor, dim: int, dtype: Any) -> Any:
    if y.ndim:
        return function(y, grad, dim, dtype=dtype)
    return function(y[None], grad[None], dtype=dtype)[0]


for _name in ("softmax", "log_softmax"):
    KERNELS[f"_{_name}"] = functools.partial(_softmax, _name)
    KERNELS[f"_{_name}_backward_data"] = functools.partial(
        _softmax_backward, getattr(softmax, f"{_name}_backward")
    )


def _over_last(
    norm: Handler, x: Tensor, shape: Sequence[int], *weights: Tensor | None, eps: float
) -> Any:
    shapes = [x.shape[x.ndim - len(shape) :], *(w.shape for w in weights if w is not None)]
    if not shape or any(list(own) != shape for own in shapes):
        raise RuntimeError(
            f"normalized_shape is {shape}, but the input ends in and the weights have the shapes "
            f"{[list(own) for own in shapes]}."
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


@layer("batch_norm")
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    *_: bool,
) -> Any:
    if not x.numel() or (not training and (running_mean is None or running_var is None)):
        return STOCK
    for each in (x for x in (weight, bias, running_mean, running_var) if x is not None):
        if each.shape != x.shape[1:2]:
            raise RuntimeError(f"batch_norm got {list(each.shape)} for {x.shape[1]} channels.")
    rows = x.reshape(*x.shape[:2], -1)
    if not training:
        arrays = [rows, running_mean.detach(), running_var.detach(), weight, bias]  # type: ignore[union-attr]
        y = statistics.frozen_batch_norm.along((0, 2), arrays, {"eps": eps})
        return laid_out_like(x, y.reshape(x.shape))
    options, dtype = {"eps": eps, "divisor": x.numel() // x.shape[1] - 1}, wide(x.dtype)
    y, *found = statistics.batch_norm.along(
        (0, 2), [rows, weight, bias], options, (x.dtype, dtype, dtype)
    )
    for running, new in zip((running_var, running_mean), found, strict=True):
        if running is not None:  # As in torch, this is no new version to autograd.
            running.data.copy_(running.data.to(dtype).lerp(new.detach(), momentum))
    return laid_out_like(x, y.reshape(x.shape))


@layer("scaled_dot_product_attention")
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if min(q.ndim, k.ndim, v.ndim) < 3:
        a, b, c = (x if x.ndim > 2 else x[None] for x in (q, k, v))
        y = _attention(a, b, c, mask, dropout, causal, scale=scale)
        return y if max(q.ndim, k.ndim, v.ndim) > 2 else y[0]
    if not enable_gqa:
        (count,) = torch.broadcast_shapes(*(x.shape[-3:-2] for x in (q, k, v)))
        q, k, v = (_with_heads(x, count) for x in (q, k, v))
    queries, keys = q.shape[-2], k.shape[-2]
    if causal and (dropout or queries != keys):  # In torch, the first query sees the first key.
        seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril()
        hidden = False if mask is None or mask.dtype is torch.bool else -math.inf
        mask, causal = seen if mask is None else mask.masked_fill(~seen, hidden), False
    if dropout or k.shape[-3] != v.shape[-3]:
        return _attention_with_dropout(q, k, v, mask, dropout, scale)
    y = attention(q, k, v, mask=mask, causal=causal, scale=scale)
    if q.ndim == y.ndim == 4 and q.stride(1) < q.stride(2):  # Models `view` it after a transpose.
        return y.transpose(1, 2).contiguous().transpose(1, 2)
    return y


def _with_heads(x: Tensor, count: int) -> Tensor:
    return x if x.shape[-3] == count else x.repeat_interleave(count // x.shape[-3], -3)


def _attention_with_dropout(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, scale: float | None
) -> Tensor:
    """It holds all the scores, as torch's does on a CPU."""
    with torch.autocast(q.device.type, enabled=False):
        dtype, heads = wide(q.dtype), q.shape[-3]
        scores = q.to(dtype) @ _with_heads(k, heads).to(dtype).mT
        scores = scores * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
        if mask is not None and mask.dtype is not torch.bool:
            scores, mask = scores + mask, None
        weights = torch.dropout(softmax.softmax(scores, mask=mask), dropout, True)
        return (weights @ _with_heads(v, heads).to(dtype)).to(q.dtype)


@composed("embedding_dense_backward")
def _embedding_backward(
    grad: Tensor, indices: Tensor, count: int, padding: int, by_frequency: bool
) -> Any:
    table = summed_rows(grad, indices, count, grad.dtype)
    if padding >= 0:
        table[padding] = 0
    if by_frequency:
        table /= indices.flatten().bincount(minlength=count).clamp(min=1)[:, None]
    return table


@composed("embedding_renorm_")
def _renorm_rows(table: Tensor, indices: Tensor, most: float, order: float) -> Any:
    used = indices.long().unique()
    return table.index_put_((used,), table[used].renorm(order, 0, most))


@layer("embedding_bag")
def _embedding_bag(
    table: Tensor,
    indices: Tensor,
    starts: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_end: bool = False,
    padding: int | None = None,
) -> Any:
    if sparse:
        raise Unsupported("with sparse=True")
    indices, count = indices.flatten(), len(starts) - has_end
    places = torch.arange(len(indices), device=indices.device)
    bags = torch.searchsorted(starts.long(), places, right=True) - 1
    kept = (bags < count) & (indices != (-1 if padding is None else padding % len(table)))
    rows, bags = torch.embedding(table, indices[kept], -1, by_frequency), bags[kept]
    rows = rows if weights is None else rows * weights.flatten()[kept, None]
    each, how = bags[:, None].expand_as(rows), ("sum", "mean", "amax")[mode]
    y = rows.new_zeros(count, table.shape[1]).scatter_reduce(0, each, rows, how, include_self=False)
    return y, bags, bags.bincount(minlength=count), bags.new_empty(0)
