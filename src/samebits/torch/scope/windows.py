"""Average pooling, padding and resizing, written as gathers that autograd differentiates."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from samebits.functions import resizing
from samebits.torch.scope.operands import is_integral, laid_out_like, per_axis, wide
from samebits.torch.scope.tables import LAYERS, STOCK, Handler, layer

_GATHERS = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d affine_grid_generator
"""
for _name in _GATHERS.split():
    LAYERS[_name] = decomposition_table[getattr(torch.ops.aten, _name).default]


@layer("grid_sampler grid_sampler_2d")
def _grid_sampler(x: Tensor, grid: Tensor, *rest: Any) -> Any:
    if x.ndim != 4:
        return STOCK
    y = decomposition_table[torch.ops.aten.grid_sampler_2d.default](x, grid, *rest)
    return y.masked_fill(grid.isnan().any(-1)[:, None], math.nan)


def _window_sums(x: Tensor, axis: int, starts: Tensor, ends: Tensor, weigh: Any = None) -> Any:
    """Along an axis counted from the end, the sum from each start to its end. Beyond `x` lie 0s."""
    places = starts[:, None] + torch.arange(int((ends - starts).max()), device=x.device)
    is_inside = (places >= 0) & (places < ends.clamp(max=x.shape[axis])[:, None])
    padded = torch.constant_pad_nd(x, (0, 0) * (-1 - axis) + (0, 1))
    taps = padded.index_select(axis, torch.where(is_inside, places, x.shape[axis]).T.flatten())
    taps = taps.unflatten(axis, places.shape[::-1])
    if weigh:
        weights = torch.where(is_inside, weigh(places), 0).T
        taps = taps * (weights / weights.sum(0)).reshape(*weights.shape, *[1] * (-1 - axis))
    return taps.sum(axis - 1)


def _pooled(x: Tensor, axes: Sequence[tuple[Tensor, Tensor, Tensor]], divisor: Any = None) -> Any:
    """For each of the last axes, `axes` has the starts, the ends and the counts of its windows."""
    y, count = x.to(wide(x.dtype)), torch.ones((), dtype=torch.int64, device=x.device)
    for axis, (starts, ends, counts) in enumerate(axes, -len(axes)):
        y, count = _window_sums(y, axis, starts, ends), count[..., None] * counts
    return laid_out_like(x, (y / (divisor or count)).to(x.dtype))


def _average(
    rank: int,
    x: Tensor,
    sizes: Sequence[int],
    strides: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Any:
    if is_integral(x.dtype):
        return STOCK
    pool = getattr(torch.ops.aten, f"avg_pool{rank}d")
    shape = pool(
        x.detach().to("meta"), sizes, strides, padding, ceil, counts_padding, divisor
    ).shape
    given = per_axis(rank, sizes, strides or sizes, padding)
    axes = []
    for n, count, size, stride, margin in zip(x.shape[-rank:], shape[-rank:], *given, strict=True):
        starts = torch.arange(count, device=x.device) * stride - margin
        low, high = (-margin, n + margin) if counts_padding else (0, n)
        axes.append(
            (starts, starts + size, (starts + size).clamp(max=high) - starts.clamp(min=low))
        )
    return _pooled(x, axes, divisor)


@layer("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average(x: Tensor, counts: Sequence[int]) -> Any:
    if not math.prod(counts) or not x.numel():
        corner: Any = ..., *[slice(0, 1)] * len(counts)
        return x[corner].expand(*x.shape[: -len(counts)], *counts).clone()
    axes = []
    for n, count in zip(x.shape[-len(counts) :], counts, strict=True):
        edges = torch.arange(count + 1, device=x.device) * n
        starts, ends = edges[:-1] // count, -(-edges[1:] // count)
        axes.append((starts, ends, ends - starts))
    return _pooled(x, axes)


def _antialiased(
    weight: Handler, radius: int, x: Tensor, counts: Sequence[int], aligned: bool, *factors: Any
) -> Any:
    y = x.float() if x.dtype is torch.uint8 else x.to(wide(x.dtype))
    for axis in (-1, -2):
        n, count, factor = x.shape[axis], counts[axis], (*factors, None, None)[2 + axis]
        scale = 1 / factor if factor else n / count
        scale = (n - 1) / max(1, count - 1) * (count > 1) if aligned else scale
        centres = (torch.arange(count, dtype=y.dtype, device=x.device) + 0.5) * scale
        starts, ends = ((centres + side * max(1, scale) + 0.5).long() for side in (-radius, radius))

        def weigh(places: Tensor, centres: Tensor = centres, scale: float = scale) -> Any:
            return weight((places - centres[:, None] + 0.5) / max(1, scale))

        y = _window_sums(y, axis, starts, ends, weigh)
    return laid_out_like(x, (y.round().clamp(0, 255) if x.dtype is torch.uint8 else y).to(x.dtype))


for _rank in (2, 3):
    LAYERS[f"avg_pool{_rank}d"] = functools.partial(_average, _rank)
LAYERS["_upsample_bilinear2d_aa"] = functools.partial(_antialiased, resizing.triangle, 1)
LAYERS["_upsample_bicubic2d_aa"] = functools.partial(_antialiased, resizing.cubic, 2)


def _by_size(resize: Handler, ratios: Sequence[int], x: Tensor, counts: Any, *rest: Any) -> Any:
    """Torch's kernels ignore the factor of an axis whose length grows by one of these ratios."""
    flags = [given for given in rest if isinstance(given, bool)]
    axes = zip(x.shape[2:], counts, rest[len(flags) :], strict=False)
    return resize(x, counts, *flags, *(None if m / n in ratios else k for n, m, k in axes))


_LINEAR = "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"
for _name in (*_LINEAR, "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    LAYERS[_name] = functools.partial(_by_size, LAYERS[_name], [1])
LAYERS["upsample_nearest2d"] = functools.partial(_by_size, LAYERS["upsample_nearest2d"], [1, 2])
