"""Indexed writes. Of writes to one element the last wins, and sums go in the indices' order."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.functions import pointwise as f
from samebits.functions.embedding import summed_rows
from samebits.torch.scope.operands import axis_of, each, is_integral, laid_out_like, wide
from samebits.torch.scope.tables import KERNELS, STOCK, Unsupported, kernel

aten = torch.ops.aten
_REDUCTIONS = "prod", "mean", "amax", "amin"
_BLOCK = 1 << 20
"""A pool's gradient goes by blocks of about so many elements, which bounds the working memory."""


def _places(indices: Sequence[Tensor], lengths: Sequence[int], wraps: bool = False) -> Tensor:
    """Row-major positions, from one index tensor for each axis. The indices broadcast."""
    places = indices[0].new_zeros((), dtype=torch.int64)
    for index, n in zip(indices, lengths, strict=True):
        if index.dtype not in (torch.int32, torch.int64):
            raise IndexError(f"Indices must be int32 or int64, not {index.dtype}.")
        if index.numel():
            low, high = map(int, index.aminmax())
            if low < -n * wraps or high >= n:
                wrong = high if high >= n else low
                raise IndexError(f"index {wrong} is out of bounds for a dimension with size {n}")
            index = index.long() % n if low < 0 else index
        places = places * n + index
    return places


def _write(
    x: Tensor, axes: Sequence[int], places: Tensor, rows: Tensor, how: str, keeps: bool = True
) -> Any:
    """A copy of `x` with a row written or added at each place along some axes.

    `keeps` is torch's `include_self`: whether a sum or a mean includes the old element.
    """
    moved = torch.atleast_1d(x).movedim(tuple(axes), tuple(range(len(axes))))
    count, width = math.prod(moved.shape[: len(axes)]), math.prod(moved.shape[len(axes) :])
    places, rows = places.flatten(), rows.to(x.device).reshape(places.numel(), width)
    if how == "sum" and keeps and len(places) >= count:  # That spares sorting the places.
        sums = summed_rows(rows, places, count, wide(x.dtype))
        table = (moved.reshape(count, width) + sums).to(x.dtype)
    else:
        named, ranks, counts = places.unique(return_inverse=True, return_counts=True)
        if len(named) == len(places) and (how == "last" or (how == "sum" and keeps)):
            return STOCK
        table = moved.clone(memory_format=torch.contiguous_format).view(count, width)
        if how == "last":
            order = torch.arange(len(places), device=x.device)
            table[named] = rows[torch.zeros_like(named).scatter_reduce(0, ranks, order, "amax")]
        else:
            sums = summed_rows(rows, ranks, len(named), wide(x.dtype))
            sums = sums + table[named] if keeps else sums
            table[named] = (sums / (counts[:, None] + keeps) if how == "mean" else sums).to(x.dtype)
    table = table.view(moved.shape).movedim(tuple(range(len(axes))), tuple(axes))
    return torch.empty_like(x).copy_(table.reshape(x.shape))


def _is_free(x: Tensor, values: Any, how: str) -> bool:
    """Whether torch's kernel will do: no order of writes can matter, or it rejects the values."""
    if isinstance(values, Tensor) and (values.dtype is not x.dtype or not values.numel()):
        return True
    if how == "last":
        return not isinstance(values, Tensor) or values.numel() == 1
    if not is_integral(x.dtype) and how == "prod":
        raise Unsupported("with a product")
    return is_integral(x.dtype)


@kernel("index_put _unsafe_index_put _index_put_impl")
def _index_put(
    x: Tensor, indices: Sequence[Any], values: Tensor, adds: bool = False, *unsafe: bool
) -> Any:
    how, given = "sum" if adds else "last", [i for i in indices if i is not None]
    masks = torch.bool, torch.uint8
    if _is_free(x, values, how) or (len(given) == 1 and given[0].dtype in masks):
        return STOCK
    along: list[Any] = []
    for index in indices:
        is_mask = index is not None and index.dtype in masks
        if is_mask and index.shape != x.shape[len(along) : len(along) + index.ndim]:
            return STOCK
        along += index.nonzero().unbind(1) if is_mask else [index]
    axes = [axis for axis, index in enumerate(along) if index is not None]
    if not axes or len(along) > x.ndim:
        return STOCK
    places = _places([along[i].to(x.device) for i in axes], [x.shape[i] for i in axes], wraps=True)
    # The indices' axes stand where the indexed ones did, or first if those are not neighbours.
    start = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    rest = [n for axis, n in enumerate(x.shape) if axis not in axes]
    rows = (
        values.expand(*rest[:start], *places.shape, *rest[start:])
        if rest or places.ndim
        else values
    )
    rows = rows.movedim(tuple(range(start, start + places.ndim)), tuple(range(places.ndim)))
    return _write(x, axes, places, rows, how)


def _index(
    x: Tensor, dim: int, index: Tensor, values: Tensor, how: str, *, include_self: bool = True
) -> Any:
    axis, (x1, rows) = axis_of(x, dim), torch.atleast_1d(x, values)
    shape = (*x1.shape[:axis], index.numel(), *x1.shape[axis + 1 :])
    if _is_free(x, values, how) or rows.shape != shape or index.ndim > 1:
        return STOCK
    if how in ("amax", "amin"):
        return aten.index_reduce(x + 0, dim, index, values + 0, how, include_self=include_self)
    places = _places([index], [x1.shape[axis]])
    return _write(x, [axis], places, rows.movedim(axis, 0), how, include_self)


KERNELS["index_copy"] = functools.partial(_index, how="last")


@kernel("index_reduce")
def _index_reduce(x: Tensor, dim: int, index: Tensor, values: Any, how: str, **rest: bool) -> Any:
    return _index(x, dim, index, values, how, **rest) if how in _REDUCTIONS else STOCK


@kernel("index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, values: Tensor, *, alpha: Any = 1) -> Any:
    if alpha == 1 or is_integral(x.dtype):
        return _index(x, dim, index, values, "sum")
    scaled = each(f.multiply, values, alpha).result()
    found = _index(x, dim, index, scaled, "sum")
    return x.index_add(dim, index, scaled) if found is STOCK else found


def _scatter(
    x: Tensor, dim: int, index: Tensor, values: Any, reduce: str, *, include_self: bool = True
) -> Any:
    x1, index1 = torch.atleast_1d(x), torch.atleast_1d(index)
    if _is_free(x, values, reduce) or not index.numel() or index1.ndim != x1.ndim:
        return STOCK
    if reduce in ("amax", "amin"):  # Either zero becomes +0, so no order chooses between them.
        return (x + 0).scatter_reduce(dim, index, values + 0, reduce, include_self=include_self)
    along = [torch.arange(n, device=x.device) for n in index1.shape]
    along = [i.view(-1, *[1] * (x1.ndim - 1 - axis)) for axis, i in enumerate(along)]
    along[axis_of(x, dim)] = index1
    rows = torch.atleast_1d(torch.as_tensor(values, dtype=x.dtype))
    rows = (
        rows[tuple(map(slice, index1.shape))]
        if isinstance(values, Tensor)
        else rows.expand(index1.shape)
    )
    return _write(x, range(x1.ndim), _places(along, x1.shape), rows, reduce, include_self)


@kernel("scatter_reduce")
def _scatter_reduce(x: Tensor, dim: int, index: Tensor, values: Any, how: str, **rest: bool) -> Any:
    how = {"max": "amax", "min": "amin"}.get(how, how)
    return _scatter(x, dim, index, values, how, **rest) if how in ("sum", *_REDUCTIONS) else STOCK


KERNELS["scatter_add"] = functools.partial(_scatter, reduce="sum")


@kernel("scatter")
def _plain_scatter(x: Tensor, dim: int, index: Tensor, values: Any, *, reduce: Any = None) -> Any:
    how = {None: "last", "add": "sum", "multiply": "prod"}.get(reduce)
    return _scatter(x, dim, index, values, how) if how else STOCK


@kernel("put")
def _put(x: Tensor, index: Tensor, values: Tensor, adds: bool = False) -> Any:
    if _is_free(x, values, how := "sum" if adds else "last") or index.numel() != values.numel():
        return STOCK
    return _write(x, range(max(1, x.ndim)), _places([index], [x.numel()], wraps=True), values, how)


def _register_pool_gradients(rank: int) -> None:
    def gradient(grad: Tensor, x: Tensor, *rest: Any) -> Any:
        """The last argument has, for each window, the place of its largest element in a plane."""
        size, result = math.prod(x.shape[-rank:]), grad.new_empty(x.shape)
        planes = (y.flatten(-rank).flatten(0, -2) for y in (result, grad, rest[-1]))
        for out, own, places in zip(*(y.split(1 + _BLOCK // size) for y in planes), strict=True):
            places = places + torch.arange(len(own), device=x.device)[:, None] * size
            out.copy_(summed_rows(own[..., None], places, out.numel(), grad.dtype).view(out.shape))
        return laid_out_like(x, result)

    for name in ("max_pool{}d_with_indices", "adaptive_max_pool{}d", "fractional_max_pool{}d"):
        KERNELS[f"{name.format(rank)}_backward"] = gradient


_register_pool_gradients(2)
_register_pool_gradients(3)
