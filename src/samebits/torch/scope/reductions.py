"""Reductions and scans."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from samebits.autodiff.function import Function
from samebits.functions import pointwise as f
from samebits.functions import reductions, statistics
from samebits.functions.scans import scan
from samebits.torch.scope.operands import axes_of, axis_of, is_integral, wide
from samebits.torch.scope.tables import KERNELS, STOCK, Handler, composed, kernel


def _kept(x: Tensor, axes: tuple[int, ...], keepdim: bool, result: Tensor) -> Tensor:
    return (
        result.view([1 if i in axes else n for i, n in enumerate(x.shape)]) if keepdim else result
    )


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` converted to `dtype`, as torch does before it reduces. Floats need no widening."""
    wide(dtype)
    return x if x.dtype.is_floating_point and x.itemsize < dtype.itemsize else x.to(dtype)


def _total(
    function: Handler, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if is_integral(dtype := dtype or x.dtype):
        return STOCK
    axes = axes_of(x, dim)
    if dtype.is_complex:
        parts = (
            function(part, axes, keepdims=keepdim) for part in (x.to(dtype).real, x.to(dtype).imag)
        )
        return torch.complex(*parts)
    return function(_as(x, dtype), axes, keepdims=keepdim, dtype=dtype)


KERNELS["sum"] = functools.partial(_total, reductions.sum)
KERNELS["mean"] = functools.partial(_total, reductions.mean)


def _moments(
    root: bool,
    with_mean: bool,
    x: Tensor,
    dim: Any = None,
    *,
    correction: Any = None,
    keepdim: bool = False,
) -> Any:
    if is_integral(x.dtype):
        return STOCK
    axes = axes_of(x, dim)
    count = math.prod(x.shape[i] for i in axes)
    options = {"divisor": max(0, count - (1 if correction is None else correction)), "root": root}
    found = tuple(_kept(x, axes, keepdim, y) for y in statistics.moments.along(axes, [x], options))
    return found if with_mean else found[0]


for _name in ("var", "std", "var_mean", "std_mean"):
    KERNELS[_name] = functools.partial(_moments, "std" in _name, "mean" in _name)


@kernel("linalg_vector_norm")
def _norm(
    x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if is_integral(x.dtype) or not x.numel():
        return STOCK
    axes, dtype = axes_of(x, dim), dtype or x.dtype
    y = statistics.vector_norm.along(axes, [_as(x, dtype)], {"order": float(order)}, dtype)
    return _kept(x, axes, keepdim, y)


@kernel("logsumexp")
def _logsumexp(x: Tensor, dim: Any, keepdim: bool = False) -> Any:
    x, axes = x.to(torch.get_default_dtype()) if is_integral(x.dtype) else x, axes_of(x, dim)
    return _kept(x, axes, keepdim, statistics.log_sum_exp.along(axes, [x], {}))


def _extreme(op: Handler, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Which of 0 and -0 torch finds depends on the threads. Adding 0 makes it +0."""
    if is_integral(x.dtype) or (op in (torch.max, torch.min) and args):  # With dim, the first wins.
        return STOCK
    found = op(x, *args, **kwargs)
    return found + 0 if isinstance(found, Tensor) else tuple(y + 0 for y in found)


for _name in ("max", "min", "amax", "amin", "aminmax"):
    KERNELS[_name] = functools.partial(_extreme, getattr(torch, _name))


def _running(combine: Function, x: Tensor, dim: int, *, dtype: Any = None) -> Any:
    if is_integral(dtype := dtype or x.dtype):
        return STOCK
    # Products take float64: `scan` multiplies runs of terms, which can overflow if no prefix does.
    terms = torch.atleast_1d(
        _as(x, dtype).to(torch.float64 if combine is f.multiply else wide(dtype))
    )
    return scan(combine, terms, axis_of(x, dim)).to(dtype, copy=True).reshape(x.shape)


for _name, _combine in {
    "cumsum": f.add,
    "cumprod": f.multiply,
    "_logcumsumexp": f.log_add_exp,
}.items():
    KERNELS[_name] = functools.partial(_running, _combine)
KERNELS["logcumsumexp"] = KERNELS["_logcumsumexp"]


@composed("prod")
def _product(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if is_integral(dtype or x.dtype) or not x.numel():
        return STOCK
    if dim is None or not x.ndim:
        return x.flatten().cumprod(0, dtype=dtype)[-1].clone()
    last = x.cumprod(dim, dtype=dtype).narrow(dim, -1, 1).clone()
    return last if keepdim else last.squeeze(dim)


@composed("histc")
def _histogram(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Any:
    values = x.flatten().double()
    if low == high and x.numel():
        low, high = (end.item() for end in values.aminmax())
    low, high = (low - 1, high + 1) if low == high else (low, high)
    if not (bins > 0 and math.isfinite(high - low) and low < high):
        raise RuntimeError(f"histc cannot count in {bins} bins from {low} to {high}.")
    inside = values[(values >= low) & (values <= high)]
    places = ((inside - low) * bins / (high - low)).long().clamp(max=bins - 1)
    return places.bincount(minlength=bins).to(x.dtype)


@composed("bincount")
def _bincount(x: Tensor, weights: Tensor | None = None, least: int = 0) -> Any:
    if weights is None:
        return STOCK
    weights = weights if weights.dtype is torch.float32 else weights.double()
    return weights.new_zeros(len(x.bincount(minlength=least))).index_add(0, x.long(), weights)
