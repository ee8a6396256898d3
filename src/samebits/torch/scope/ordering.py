"""Sorting and selecting. Of equal elements, that with the lowest index comes first."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from samebits.torch.scope.operands import is_integral
from samebits.torch.scope.tables import KERNELS, STOCK, kernel


@kernel("sort")
def _sort(x: Tensor, *args: Any, stable: bool | None = None, **kwargs: Any) -> Any:
    kwargs |= dict(zip(("dim", "descending"), args, strict=False))
    return tuple(torch.sort(x, stable=True, **kwargs))


@kernel("topk")
def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if not x.ndim or not 0 < k <= x.shape[dim]:
        return STOCK
    values, indices = x.topk(min(k + 1, x.shape[dim]), dim, largest)
    along = values.movedim(dim, 0)
    if not (along[:-1] > along[1:] if largest else along[:-1] < along[1:]).all():  # Ties, or NaN.
        values, indices = x.sort(stable=True, dim=dim, descending=largest)
    return tuple(y.narrow(dim, 0, k).clone() for y in (values, indices))


def _ranked(x: Tensor, ranks: Any, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Each row's element of some rank in sorted order, and the first index that has its value."""
    values, indices = x.sort(stable=True, dim=dim)
    chosen = values.gather(dim, ranks)
    before = ((values < chosen) | (chosen.isnan() & ~values.isnan())).sum(dim, keepdim=True)
    found = values.gather(dim, before), indices.gather(dim, before)
    return found if keepdim else (found[0].squeeze(dim), found[1].squeeze(dim))


@kernel("kthvalue")
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    if not x.ndim or not x.numel() or not 0 < k <= x.shape[dim]:
        return STOCK
    return _ranked(x, torch.full_like(x.narrow(dim, 0, 1), k - 1, dtype=torch.int64), dim, keepdim)


def _median(skips: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower median. Unless it `skips` NaN, a row that has a NaN gives NaN."""
    if not x.ndim or not x.numel():
        return STOCK
    if dim is None:
        return _median(skips, x.flatten(), 0)[0]
    count = (~x.isnan()).sum(dim, keepdim=True)
    middle = (count - 1).clamp(min=0) // 2
    ranks = middle if skips else torch.where(count < x.shape[dim], count, middle)
    return _ranked(x, ranks, dim, keepdim)


KERNELS["median"] = lambda *args: _median(False, *args)
KERNELS["nanmedian"] = lambda *args: _median(True, *args)


def _unique(op: Any) -> Any:
    """Always sorted, and with +0 for either zero."""

    def handler(x: Tensor, *args: Any) -> Any:
        first, args = (args[:1], args[1:]) if op is torch.ops.aten.unique_dim else ((), args)
        return op(x if is_integral(x.dtype) else x + 0, *first, True, *args[1:])

    return handler


for _name in ("_unique", "_unique2", "unique_dim"):
    KERNELS[_name] = _unique(getattr(torch.ops.aten, _name))
