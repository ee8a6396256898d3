"""Matrix factorizations, triangular solves and Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.functions import fourier, triangular
from samebits.functions import pointwise as f
from samebits.functions.qr import qr
from samebits.torch.scope.operands import each, is_integral, wide
from samebits.torch.scope.tables import STOCK, kernel


@kernel("linalg_qr")
def _qr(a: Tensor, mode: str = "reduced") -> Any:
    if a.ndim < 2 or is_integral(a.dtype) or mode not in ("reduced", "complete", "r"):
        return STOCK
    q, r = qr(a.to(wide(a.dtype)), a.shape[-2] if mode == "complete" else min(a.shape[-2:]))
    return a.new_empty(0) if mode == "r" else q.to(a.dtype), r.to(a.dtype)


def _is_square(a: Tensor) -> bool:
    """Whether `a` holds square matrices of floats. If not, torch raises or has nothing to do."""
    return a.ndim > 1 and a.shape[-1] == a.shape[-2] and a.numel() > 0 and not is_integral(a.dtype)


@kernel("linalg_cholesky_ex")
def _cholesky(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    if not _is_square(a):
        return STOCK
    factor = triangular.cholesky((a.mT if upper else a).to(wide(a.dtype))).to(a.dtype)
    fails = ~(factor.diagonal(0, -2, -1) > 0)
    first = torch.where(fails.any(-1), fails.int().argmax(-1) + 1, 0).int()
    if check_errors:
        torch.ops.aten._linalg_check_errors(first, "linalg.cholesky_ex", is_matrix=a.ndim == 2)
    return factor.mT if upper else factor, first


@kernel("linalg_solve_triangular")
def _solve(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    if not (_is_square(a) and b.ndim > 1 and b.shape[-1 - left] == a.shape[-1]):
        return STOCK
    if not left:
        return _solve(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    if upper:
        return _solve(a.flip(-2, -1), b.flip(-2), upper=False, unitriangular=unitriangular).flip(-2)
    whole = b.expand(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), -1, -1)
    both = (x.to(wide(a.dtype)) for x in (a, whole))
    return triangular.solve_lower(*both, has_unit_diagonal=unitriangular).to(a.dtype)


@kernel("_fft_c2c")
def _fourier(x: Tensor, axes: Sequence[int], scaling: int, forward: bool) -> Any:
    order, count = 1 if forward else -1, math.prod(x.shape[axis] for axis in axes)
    parts = [part.to(wide(part.dtype), copy=True) for part in (x.real, x.imag)][::order]
    for axis in axes:
        found = fourier.transform(*(part.movedim(axis, -1) for part in parts))
        parts = [part.movedim(-1, axis) for part in found]
    if scaling:
        divisor = count if scaling == 2 else math.sqrt(count)
        parts = [each(f.divide, part, divisor).result() for part in parts]
    return torch.complex(*parts[::order]).to(x.dtype)


@kernel("_fft_r2c")
def _from_real(x: Tensor, axes: Sequence[int], scaling: int, is_halved: bool) -> Any:
    y = _fourier(torch.complex(x, torch.zeros_like(x)), axes, scaling, True)
    return y.narrow(axes[-1], 0, x.shape[axes[-1]] // 2 + 1).clone() if is_halved else y


@kernel("_fft_c2r")
def _to_real(x: Tensor, axes: Sequence[int], scaling: int, length: int) -> Any:
    half, last = _fourier(x, axes[:-1], scaling, False), axes[-1]
    mirrored = half.narrow(last, 1, (length - 1) // 2).flip(last).conj()
    whole = torch.cat([half.narrow(last, 0, length // 2 + 1), mirrored], last)
    return _fourier(whole, [last], scaling, False).real.contiguous()
