"""The checks of arguments that torch's kernels make, and that their replacements lack."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.torch.scope.operands import FLOATS, per_axis
from samebits.torch.scope.tables import precondition


def require(holds: Any, what: str) -> None:
    """Reject an operation unless something holds, for all elements if it is a tensor."""
    if not (holds.all() if isinstance(holds, Tensor) else holds):
        raise ValueError(f"It needs {what}.")


@precondition("leaky_relu_backward")
def _leaky_relu(grad: Tensor, x: Tensor, slope: float, is_result: bool) -> None:
    require(slope >= 0 or not is_result, "inplace=False with a negative slope")


@precondition("elu_backward")
def _elu(
    grad: Tensor, alpha: float, scale: float, of_input: float, is_result: bool, _: Any
) -> None:
    require(alpha >= 0 or not is_result, "inplace=False with a negative alpha")


@precondition("binary_cross_entropy")
def _probabilities(x: Tensor, target: Tensor, *_: Any) -> None:
    for own in x, target:
        require((own >= 0) & (own <= 1), "all elements of input and target between 0 and 1")


@precondition("nll_loss_forward nll_loss2d_forward")
def _labels(x: Tensor, labels: Tensor, *_: Any) -> None:
    require(labels.dtype is torch.int64, f"a target of dtype torch.int64, not {labels.dtype}")
    shape, given = [len(x), *x.shape[2:]], list(labels.shape)
    require(x.ndim == 1 or given == shape, f"a target of shape {shape}, not {given}")


@precondition("ctc_loss")
def _ctc(x: Tensor, labels: Tensor, frames: Any, counts: Any, blank: int = 0, *_: Any) -> None:
    frames, counts = (torch.as_tensor(n).reshape(-1) for n in (frames, counts))
    samples = x.shape[1] if x.ndim == 3 else 1
    require(len(frames) == len(counts) == samples, f"{samples} input and target lengths")
    require((frames >= 0) & (frames <= len(x)), f"input_lengths from 0 to {len(x)}")
    require(counts >= 0, "target_lengths that are not negative")
    require(0 <= blank < x.shape[-1], "a blank that is one of the classes")
    if labels.ndim < x.ndim - 1:
        require(len(labels) == counts.sum(), "as many targets as target_lengths add up to")
    else:
        require(counts <= labels.shape[-1], f"target_lengths up to {labels.shape[-1]}")
        require(x.ndim == 2 or len(labels) == samples, f"{samples} rows of targets")


@precondition("embedding_bag")
def _bags(table: Tensor, indices: Tensor, starts: Tensor, *_: Any) -> None:
    ends = torch.cat([starts, starts.new_full([1], indices.numel())])
    require(not len(starts) or starts[0] == 0, "offsets that start at 0")
    require(ends.diff() >= 0, "offsets that rise, up to the number of indices")


@precondition("bilinear")
def _bilinear(a: Tensor, b: Tensor, weight: Tensor, *_: Any) -> None:
    require(a.shape[:-1] == b.shape[:-1], "two inputs with one batch shape")
    widths = a.shape[-1], b.shape[-1]
    require(weight.shape[1:] == widths, f"a weight whose last axes are {list(widths)}")


@precondition("cdist")
def _cdist(a: Tensor, b: Tensor, order: float = 2, *_: Any) -> None:
    require(min(a.ndim, b.ndim) > 1 and a.shape[-1] == b.shape[-1], "rows of one width")
    require(order >= 0 and a.dtype is b.dtype and a.dtype in FLOATS, "one float dtype, and p >= 0")


@precondition("pdist")
def _pdist(x: Tensor, order: float = 2) -> None:
    require(x.ndim == 2 and order >= 0, "two axes, and p >= 0")


@precondition("reflection_pad1d reflection_pad2d reflection_pad3d")
def _reflection(x: Tensor, padding: Sequence[int]) -> None:
    fits = all(n < x.shape[-1 - i // 2] for i, n in enumerate(padding))
    require(fits, f"a padding that is less than the input's length, not {list(padding)}")


@precondition("max_unpool2d max_unpool3d")
def _unpool(x: Tensor, indices: Tensor, *_: Any) -> None:
    require(indices >= 0, "indices that are not negative")


@precondition("convolution _convolution")
def _convolution(x: Tensor, weight: Tensor, bias: Any, *options: Any) -> None:
    stride, _, dilation, transposed, extra = options[:5]
    if transposed:
        axes = zip(*per_axis(weight.ndim - 2, extra, stride, dilation), strict=True)
        require(all(0 <= n < max(s, d) for n, s, d in axes), "output_padding below the stride")


@precondition("uniform_")
def _uniform(x: Tensor, low: float = 0, high: float = 1) -> None:
    if x.dtype in FLOATS:
        require(max(high - low, high, -low) <= torch.finfo(x.dtype).max, f"a range in {x.dtype}")
