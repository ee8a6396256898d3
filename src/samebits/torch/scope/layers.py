"""Activations, softmax, attention and embeddings."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from samebits.autodiff.function import Function
from samebits.functions import activations, softmax
from samebits.functions.attention import attention
from samebits.functions.embedding import summed_rows
from samebits.functions.softmax_formulas import (
    backward_from_output,
    unmasked,
    unmasked_log_gradient,
)
from samebits.torch.scope.operands import FLOATS, Pointwise, axis_of, wide
from samebits.torch.scope.tables import (
    KERNELS,
    LAYERS,
    STOCK,
    Unsupported,
    composed,
    layer,
)


def _activation(function: Function, x: Tensor) -> Any:
    """As a layer, its gradient comes from the input. Torch's, from the result, loses digits."""
    return Pointwise(function, [x], {}, x.dtype).result() if x.dtype in FLOATS else STOCK


for _name in ("sigmoid", "tanh"):
    LAYERS[_name] = functools.partial(_activation, getattr(activations, _name))


def _softmax(name: str, x: Tensor, dim: int, half_to_float: bool = False) -> Any:
    axes, dtype = (axis_of(x, dim),), wide(x.dtype) if half_to_float else x.dtype
    y = unmasked.along(axes, [x if x.ndim else x[None]], {"name": name}, dtype)
    return y if x.ndim else y[0]


def _softmax_backward(function: Function, grad: Tensor, y: Tensor, dim: int, dtype: Any) -> Any:
    return function.along((axis_of(y, dim),), torch.atleast_1d(y, grad), {}, dtype).view(y.shape)


for _name, _gradient in ("softmax", backward_from_output), ("log_softmax", unmasked_log_gradient):
    KERNELS[f"_{_name}"] = functools.partial(_softmax, _name)
    KERNELS[f"_{_name}_backward_data"] = functools.partial(_softmax_backward, _gradient)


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
    holds_scores = dropout or k.shape[-3] != v.shape[-3]
    # In torch, the first query sees the first key.
    if causal and (holds_scores or queries != keys):
        seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril()
        hidden = False if mask is None or mask.dtype is torch.bool else -math.inf
        mask, causal = seen if mask is None else mask.masked_fill(~seen, hidden), False
    if holds_scores:
        return _attention_by_scores(q, k, v, mask, dropout, scale)
    y = attention(q, k, v, mask=mask, causal=causal, scale=scale)
    if q.ndim == 4 and y.shape == q.shape and 0 < q.stride(1) < q.stride(2):
        # That is the layout of torch's fused kernel, and models `view` it after a transpose.
        return y.transpose(1, 2).contiguous().transpose(1, 2)
    return y


def _with_heads(x: Tensor, count: int) -> Tensor:
    return x if x.shape[-3] == count else x.repeat_interleave(count // x.shape[-3], -3)


def _attention_by_scores(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, scale: float | None
) -> Tensor:
    """Attention that holds the whole matrix of scores, as torch's does on a CPU."""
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
    kept = (bags >= 0) & (bags < count)
    kept = kept if padding is None else kept & (indices != padding % len(table))
    rows, bags = torch.embedding(table, indices[kept], -1, by_frequency), bags[kept]
    rows = rows if weights is None else rows * weights.flatten()[kept, None]
    owners, how = bags[:, None].expand_as(rows), ("sum", "mean", "amax")[mode]
    y = rows.new_zeros(count, table.shape[1]).scatter_reduce(
        0, owners, rows, how, include_self=False
    )
    if how == "amax":  # The first of the largest gets all of the gradient.
        places = torch.where((rows == y[bags]) | rows.isnan(), places[: len(rows), None], len(rows))
        first = places.new_full(y.shape, len(rows)).scatter_reduce(0, owners, places, "amin")
        y = torch.constant_pad_nd(rows, (0, 0, 0, 1)).gather(0, first)
    return y, bags, bags.bincount(minlength=count), bags.new_empty(0)
