"""RMSprop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

from samebits import ops
from samebits.ops import Value
from samebits.optim.factory import rule
from samebits.optim.optimizer import Optimizer
from samebits.optim.rules.terms import average, mean_square, not_negative, objective
from samebits.optim.settings import Options


@rule(
    squares="square_avg",
    limits={"alpha": (0, 1), **not_negative("eps", "weight_decay", "momentum", "initial_scale")},
)
def _rmsprop(
    weight: Value,
    grad: Value,
    moments: Mapping[str, Value],
    step: Value,
    lr: Any = 1e-2,
    alpha: Any = 0.99,
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
    momentum: Any = None,
    centered: bool = False,
    maximize: bool = False,
    initial_scale: Any = None,
    eps_in_sqrt: bool = False,
    bias_correction: bool = False,
    momentum_after_lr: bool = False,
    nesterov: bool = False,
) -> tuple[Value, dict[str, Value]]:
    grad, v = objective(weight, grad, maximize, weight_decay), moments["square_avg"]
    if initial_scale is not None:
        v = ops.where(step == 1, initial_scale, v)
    new = {"square_avg": mean_square(v, grad, alpha)}
    if centered:
        new["grad_avg"] = average(moments["grad_avg"], grad, alpha)

    v, mean = new["square_avg"], new.get("grad_avg")
    if bias_correction:
        boost = 1 / ops.bias_correction(alpha, step)
        v, mean = v * boost, None if mean is None else mean * boost
    if mean is not None:  # Rounding can make the difference negative.
        v = ops.where(v > mean * mean, v - mean * mean, v)
    descent = grad / (ops.sqrt(v + eps) if eps_in_sqrt else ops.sqrt(v) + eps)

    if momentum_after_lr:
        descent = lr * descent
    if momentum is not None:
        b = new["momentum_buffer"] = momentum * moments["momentum_buffer"] + descent
        descent = descent + momentum * b if nesterov else b
    return -descent if momentum_after_lr else -lr * descent, new


def _check_storage(hyperparameters: Mapping[str, Any], moments: str) -> None:
    if hyperparameters["centered"] and moments != "float32":
        raise ValueError(
            f"centered=True takes the difference of two moments, of which moments={moments!r} "
            "would leave mostly rounding noise. Pass moments='float32'."
        )


RMSPROP = _rmsprop
RMSPROP.check = _check_storage  # type: ignore[method-assign]


def rmsprop(
    lr: Any = 1e-2,
    alpha: Any = 0.99,
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
    momentum: Any = 0.0,
    centered: bool = False,
    *,
    maximize: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """RMSprop (Hinton, 2012), with the arguments and maths of `torch.optim.RMSprop`.

    With `weight_decay * w` added to g first::

        v = alpha * v + (1 - alpha) * g * g
        b = momentum * b + g / (sqrt(v) + eps)
        w = w - lr * b

    `centered` subtracts the square of the running mean of g from v, and needs `moments="float32"`.
    Where the difference is not positive, v is used uncentered; torch would give NaN there, or
    divide by `eps` alone.
    """
    return RMSPROP(lr, alpha, eps, weight_decay, momentum, centered, maximize, **options)
