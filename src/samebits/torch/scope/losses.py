"""The losses that torch's decompositions do not cover, or would hold more memory for."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from samebits.arrays.torch_modes import is_transformed
from samebits.functions.losses import cross_entropy
from samebits.torch.scope.operands import FLOATS
from samebits.torch.scope.tables import LAYERS, STOCK, layer

_NONE, _MEAN = range(2)
_MOST_PAIRS = 4096
"""How many pairs of rows `cdist` subtracts at once. Autograd may still keep all the differences."""


@layer("cross_entropy_loss")
def _cross_entropy(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignored: int = -100,
    smoothing: float = 0.0,
) -> Any:
    is_usual = logits.dtype in FLOATS and labels.dtype is torch.int64 and abs(ignored) < 2**31
    but_classes = logits.shape[:1] + logits.shape[2:] if logits.ndim > 1 else ()
    if weight is not None or not (is_usual and 0 <= smoothing <= 1) or labels.shape != but_classes:
        return STOCK
    try:
        loss = cross_entropy(
            logits.movedim(1, -1) if logits.ndim > 2 else logits,
            labels,
            ignore_index=ignored,
            label_smoothing=smoothing,
            reduction="none" if reduction == _NONE else "sum",
        )
    except ValueError as error:
        raise IndexError(str(error)) from None
    # In torch, the mean of no rows is NaN.
    return (loss / (labels != ignored).sum() if reduction == _MEAN else loss).to(logits.dtype)


@layer("nll_loss_nd")
def _nll(x: Tensor, labels: Tensor, *rest: Any) -> Any:
    """Convert two forms of labels that torch's kernel takes, but its decomposition does not."""
    if labels.dtype is torch.uint8:
        return torch.ops.aten.nll_loss_nd(x, labels.long(), *rest)
    is_single = x.ndim == 1 and labels.shape == (1,)
    return torch.ops.aten.nll_loss_nd(x, labels[0], *rest) if is_single else STOCK


@layer("ctc_loss")
def _ctc(
    log_probs: Tensor,
    labels: Tensor,
    input_lengths: Any,
    label_lengths: Any,
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Any:
    """Graves's forward pass, in float64. The states are the labels, each between blanks."""
    x = (log_probs if log_probs.ndim == 3 else log_probs[:, None]).double()
    frames, counts = (
        torch.as_tensor(n, device=x.device).long().reshape(-1)
        for n in (input_lengths, label_lengths)
    )
    is_label = torch.arange(int(counts.max()), device=x.device) < counts[:, None]
    labels = labels.to(x.device, torch.int64)
    labels = labels if log_probs.ndim == 3 else labels.reshape(1, -1)
    states = is_label.new_full((len(counts), 2 * is_label.shape[1] + 1), blank, dtype=torch.int64)
    states[:, 1::2][is_label] = (
        labels if labels.ndim == 1 else labels[:, : is_label.shape[1]][is_label]
    )
    never = torch.finfo(x.dtype).min / 4  # Unlike -inf, it leaves the gradients finite.
    is_stuck = states == torch.constant_pad_nd(states, (2, 0), -1)[:, :-2]
    alpha = torch.full_like(states, never, dtype=x.dtype)
    alpha[:, 0] = 0
    for t, own in enumerate(x.gather(2, states.expand(len(x), -1, -1)).clamp(min=never).unbind()):
        earlier = torch.constant_pad_nd(alpha, (2, 0), never)
        ways = alpha, earlier[:, 1:-1], earlier[:, :-2].masked_fill(is_stuck, never)
        alpha = torch.where(t < frames[:, None], torch.stack(ways).logsumexp(0) + own, alpha)
        alpha = alpha.clamp(min=never)
    ends = torch.stack([2 * counts, 2 * counts + 1], 1)
    loss = -torch.constant_pad_nd(alpha, (1, 0), never).gather(1, ends).logsumexp(1)
    # Torch's gradient has exp(log_probs) added, which cancels in a log_softmax. So add it too.
    is_frame = torch.arange(len(x), device=x.device)[:, None, None] < frames[:, None]
    mass = torch.where(is_frame, x, -math.inf).exp().sum((0, 2))
    loss = (loss + (mass - mass.detach())).masked_fill(
        loss >= -never / 2, 0 if zero_infinity else math.inf
    )
    if reduction == _NONE:
        return loss.reshape(log_probs.shape[1:-1]).to(log_probs.dtype)
    loss = (loss / counts.clamp(min=1)).mean() if reduction == _MEAN else loss.sum()
    return loss.to(log_probs.dtype)


for _name in ("multi_margin_loss", "multilabel_margin_loss_forward"):
    LAYERS[_name] = decomposition_table[getattr(torch.ops.aten, _name).default]


def _distances(a: Tensor, b: Tensor, order: float = 2.0) -> Any:
    return torch.linalg.vector_norm(a - b, order, -1)


@layer("cdist")
def _cdist(a: Tensor, b: Tensor, order: float = 2.0, how: int | None = None) -> Any:
    """Torch chooses its method by the number of rows. Here no distance depends on that number."""
    if order != 2 or how == 2 or (not how and a.dtype is torch.float64):
        return _distances(a[..., None, :], b[..., None, :, :], order)
    x, y = a.double(), b.double()
    sizes = x.square().sum(-1)[..., None] + y.square().sum(-1)[..., None, :]
    squares = sizes - 2 * (x @ y.mT)
    is_cancelled = ~(squares > sizes * 2**-20)  # These pairs go by their differences.
    far = squares.masked_fill(is_cancelled, 1).sqrt()
    if is_transformed():  # Under vmap, their number may not vary.
        return _distances(x[..., None, :], y[..., None, :, :]).where(is_cancelled, far).to(a.dtype)
    x, y = (z.expand(*squares.shape[:-2], -1, -1) for z in (x, y))
    blocks = (pairs.unbind(1) for pairs in is_cancelled.nonzero().split(_MOST_PAIRS))
    close = torch.cat([_distances(x[*batch, i], y[*batch, j]) for *batch, i, j in blocks])
    return far.masked_scatter(is_cancelled, close).to(a.dtype)


@layer("pdist")
def _pdist(x: Tensor, order: float = 2.0) -> Any:
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return _distances(x[first], x[second], order)
