"""Adafactor, as torch has it and as optax does."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np

from samebits import ops
from samebits.arrays import arguments
from samebits.ops import Value
from samebits.optim.factory import rule
from samebits.optim.optimizer import Optimizer
from samebits.optim.rule import Moments, is_sequence
from samebits.optim.rules.terms import average, not_negative, objective
from samebits.optim.settings import Options


def _scales(
    squares: Value, moments: Moments, share: Value, axes: tuple[int, int] | None, least: float = 0
) -> tuple[Value, dict[str, Value]]:
    """One over the root of the running mean of squares, and the moments that it comes from.

    With `axes` the mean is factored: `row_var * col_var / max(mean(row_var), least)`.
    """
    if not axes:
        variance = average(squares, moments["variance"], share)
        return 1 / ops.sqrt(variance), {"variance": variance}
    means = {"row_var": squares.mean(axes[1]), "col_var": squares.mean(axes[0])}
    new = {k: average(x, moments.shaped(k, x.shape), share) for k, x in means.items()}
    rows, columns = new.values()
    return ops.sqrt(ops.maximum(rows.mean(axes[0]), least) / rows) * (1 / ops.sqrt(columns)), new


def _rms(x: Value) -> Value:
    """The root mean square. Rows are averaged first, so that a factored `x` need not be stored."""
    return ops.sqrt(((x * x).mean(-1) if x.ndim else x * x).mean())


@rule(
    squares="variance",
    limits={
        "beta2_decay": (-math.inf, 0, "(]"),
        "d": (1, math.inf),
        **not_negative("weight_decay"),
    },
    static="eps",
)
def _adafactor(
    weight: Value,
    grad: Value,
    moments: Moments,
    step: Value,
    lr: Any = 1e-2,
    beta2_decay: Any = -0.8,
    eps: Any = (None, 1e-3),
    d: Any = 1.0,
    weight_decay: Any = 0.0,
    maximize: bool = False,
) -> tuple[Value, dict[str, Value]]:
    grad = objective(weight, grad, maximize, None)
    least = float(np.finfo(weight.dtype).eps) if eps[0] is None else eps[0]
    axes = (-2, -1) if weight.ndim > 1 else None
    scales, new = _scales(grad * grad, moments, step**beta2_decay, axes, least)
    update = grad * ops.minimum(scales, 1 / least if least else math.inf)
    rate = ops.minimum(lr, 1 / ops.sqrt(step)) * ops.maximum(_rms(weight), eps[1])
    return -(rate / ops.maximum(_rms(update) / d, 1) * update + lr * weight_decay * weight), new


def _check(hyperparameters: Mapping[str, Any], moments: str) -> None:
    if not is_sequence(eps := hyperparameters["eps"]) or len(eps) != 2:
        raise TypeError(f"eps must be 2 numbers, of which the first may be None, got {eps!r}.")
    for i in range(eps[0] is None, 2):
        arguments.number(f"eps[{i}]", eps[i], arguments.NOT_NEGATIVE)


@rule(
    squares="variance",
    limits={"momentum": (0, 1), **not_negative("clipping_threshold", "weight_decay", "eps")},
    static="min_dim_size_to_factor",
)
def _optax_adafactor(
    weight: Value,
    grad: Value,
    moments: Moments,
    step: Value,
    lr: Any,
    min_dim_size_to_factor: int,
    decay_rate: Any,
    decay_offset: Any,
    eps: Any,
    multiply_by_parameter_scale: bool = True,
    factored: bool = True,
    clipping_threshold: Any = None,
    momentum: Any = None,
    weight_decay: Any = None,
) -> tuple[Value, dict[str, Value]]:
    axes = None
    if factored and weight.ndim > 1:
        second, longest = sorted(range(weight.ndim), key=weight.shape.__getitem__)[-2:]
        axes = (second, longest) if weight.shape[second] >= min_dim_size_to_factor else None
    scales, new = _scales(grad * grad + eps, moments, (step - decay_offset) ** -decay_rate, axes)
    update = grad * scales
    if clipping_threshold is not None:
        lr = lr / ops.maximum(_rms(update) / clipping_threshold, 1)
    if multiply_by_parameter_scale:
        lr = lr * ops.maximum(_rms(weight), 1e-3)
    descent = lr * update
    if momentum is not None:
        descent = new["exp_avg"] = average(moments["exp_avg"], descent, momentum)
    return -(descent if weight_decay is None else descent + weight_decay * weight), new


ADAFACTOR, OPTAX_ADAFACTOR = _adafactor, _optax_adafactor
ADAFACTOR.check = _check  # type: ignore[method-assign]


def adafactor(
    lr: Any = 1e-2,
    beta2_decay: Any = -0.8,
    eps: tuple[float | None, float] = (None, 1e-3),
    d: Any = 1.0,
    weight_decay: Any = 0.0,
    *,
    maximize: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """Adafactor (Shazeer and Stern, 2018), with the arguments and maths of `torch.optim.Adafactor`.

    At a leaf's step t, each running mean takes the share `t^beta2_decay` of its new value::

        r, c = the running means of g * g along each of the last two axes
        v = r * c / max(mean(r), eps[0])            (for a vector, the running mean of g * g)
        u = g / max(sqrt(v), eps[0])
        w = w - (min(lr, t^-0.5) * max(rms(w), eps[1]) * u / max(rms(u) / d, 1)
                 + lr * weight_decay * w)

    An `eps[0]` of None is the machine epsilon of the compute dtype. Torch takes that of the weight,
    0.008 for bfloat16, which would turn most steps into small ones of plain gradient descent.
    """
    return ADAFACTOR(lr, beta2_decay, eps, d, weight_decay, maximize, **options)
