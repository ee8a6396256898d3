"""Products of matrices, and convolutions."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.functions import pointwise as f
from samebits.functions.convolution import CONV, conv, geometry
from samebits.functions.products import linear, matmul
from samebits.torch.scope.operands import each, is_integral, laid_out_like, per_axis, wide
from samebits.torch.scope.tables import KERNELS, STOCK, composed, kernel, layer


def _meet(a: Tensor, b: Tensor, axis: int = -2) -> bool:
    """Whether `a` and `b` are floats that can be multiplied. If not, torch is exact or raises."""
    if is_integral(a.dtype) or a.dtype is not b.dtype or not (a.ndim and b.ndim):
        return False
    return a.shape[-1] == b.shape[max(axis, -b.ndim)]


@layer("matmul")
def _matmul(a: Tensor, b: Tensor) -> Any:
    return matmul(a, b) if _meet(a, b) else STOCK


@layer("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    is_usual = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    return linear(x, weight, bias) if is_usual and _meet(x, weight, -1) else STOCK


@layer("bilinear")
def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    with torch.autocast(a.device.type, enabled=False):
        pairs = (a[..., None] * b[..., None, :]).flatten(-2)
        return torch.nn.functional.linear(pairs, weight.flatten(1), bias)


@layer("einsum")
def _einsum(equation: str, operands: list[Tensor], *, path: Any = None) -> Any:
    """From left to right. Torch's `path` depends on whether opt_einsum is installed."""
    return STOCK if path is None else torch.ops.aten.einsum(equation, operands)


def _register_product(name: str, with_addend: str | None, *ranks: int) -> None:
    def fits(a: Tensor, b: Tensor) -> bool:
        is_batch_same = a.ndim < 3 or a.shape[0] == b.shape[0]
        return _meet(a, b) and (a.ndim, b.ndim) == ranks and is_batch_same

    def product(a: Tensor, b: Tensor, dtype: torch.dtype | None = None) -> Any:
        return matmul(a, b, dtype=dtype) if fits(a, b) else STOCK

    def added(
        x: Tensor, a: Tensor, b: Tensor, dtype: Any = None, *, beta: Any = 1, alpha: Any = 1
    ) -> Any:
        if not fits(a, b) or x.dtype not in (a.dtype, dtype):
            return STOCK
        if beta == alpha == 1 and b.ndim == 2 and x.shape == b.shape[1:] and dtype is None:
            return linear(a, b.T, x)
        y = matmul(a, b, dtype=wide(a.dtype))
        addend = x.expand(y.shape) if beta else 0  # With beta=0, even a NaN in `x` is ignored.
        return each(f.combine, y, addend, factors=[alpha, beta]).result().to(dtype or a.dtype)

    KERNELS.update({name: product} | ({with_addend: added} if with_addend else {}))


_register_product("mm", "addmm", 2, 2)
_register_product("bmm", "baddbmm", 3, 3)
_register_product("mv", "addmv", 2, 1)
_register_product("dot", None, 1, 1)
_register_product("vdot", None, 1, 1)


@composed("addbmm")
def _addbmm(x: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Any:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


@kernel("_grouped_mm")
def _grouped(
    a: Tensor, b: Tensor, ends: Tensor | None = None, bias: Any = None, dtype: Any = None
) -> Any:
    """The groups lie along the first axis of a factor with three, and otherwise end at `ends`."""
    if bias is not None or (ends is None) != (a.ndim == b.ndim == 3):
        return STOCK
    if ends is None:
        return matmul(a, b, dtype=dtype)
    spans = [slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()])]
    if a.ndim == b.ndim:
        return torch.stack([matmul(a[:, span], b[span], dtype=dtype) for span in spans])
    result = a.new_zeros(a.shape[-2], b.shape[-1], dtype=dtype)
    for i, span in enumerate(spans):
        if span.start < span.stop and a.ndim == 2:
            result[span] = matmul(a[span], b[i], dtype=dtype)
        elif span.start < span.stop:
            result[:, span] = matmul(a[i], b[:, span], dtype=dtype)
    return result


@layer("convolution _convolution")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    extra: Sequence[int],
    groups: int,
    *for_cudnn: bool,
) -> Any:
    if is_integral(x.dtype):
        return STOCK
    if not transposed:
        y = conv(x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)
        return laid_out_like(x, laid_out_like(weight, y))
    rank = weight.ndim - 2
    steps, margins, gaps, more = per_axis(rank, stride, padding, dilation, extra)
    axes = zip(x.shape[2:], weight.shape[2:], steps, margins, gaps, more, strict=True)
    lengths = [(n - 1) * s - 2 * p + d * (k - 1) + e + 1 for n, k, s, p, d, e in axes]
    # A transposed convolution is the input gradient of a plain one, which may have more windows.
    unused = [n for e, s in zip(more[::-1], steps[::-1], strict=True) for n in (0, e // s)]
    windows = torch.constant_pad_nd(x, unused) if any(unused) else x
    like = torch.empty((), dtype=x.dtype, device=x.device)
    like = like.expand(len(x), weight.shape[1] * groups, *lengths)
    (y,) = CONV.gradients(
        windows, [like, weight], [0], **geometry(stride, padding, dilation, groups)
    )
    y = y if bias is None else y + bias.view(y.shape[1], *[1] * rank)
    return laid_out_like(x, laid_out_like(weight, y))
