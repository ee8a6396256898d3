"""Adagrad."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

from samebits import ops
from samebits.ops import Value
from samebits.optim.factory import rule
from samebits.optim.optimizer import Optimizer
from samebits.optim.rules.terms import not_negative, objective
from samebits.optim.settings import Options


@rule(
    squares="sum",
    limits=not_negative("lr_decay", "weight_decay", "initial_accumulator_value", "eps"),
)
def _adagrad(
    weight: Value,
    grad: Value,
    moments: Mapping[str, Value],
    step: Value,
    lr: Any = 1e-2,
    lr_decay: Any = 0.0,
    weight_decay: Any = 0.0,
    initial_accumulator_value: Any = 0.0,
    eps: Any = 1e-10,
    maximize: bool = False,
    eps_in_sqrt: bool = False,
) -> tuple[Value, dict[str, Value]]:
    grad = objective(weight, grad, maximize, weight_decay)
    total = ops.where(step == 1, initial_accumulator_value, moments["sum"]) + grad * grad
    if eps_in_sqrt:
        direction = ops.where(total == 0, 0, grad / ops.sqrt(total + eps))
    else:
        direction = grad / (ops.sqrt(total) + eps)
    return -(lr / (1 + (step - 1) * lr_decay)) * direction, {"sum": total}


ADAGRAD = _adagrad


def adagrad(
    lr: Any = 1e-2,
    lr_decay: Any = 0.0,
    weight_decay: Any = 0.0,
    initial_accumulator_value: Any = 0.0,
    eps: Any = 1e-10,
    *,
    maximize: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """Adagrad (Duchi and others, 2011), with the arguments and maths of `torch.optim.Adagrad`.

    At a leaf's step t, with `weight_decay * w` added to g first::

        s = s + g * g                               (from initial_accumulator_value)
        w = w - lr / (1 + (t - 1) * lr_decay) * (g / (sqrt(s) + eps))
    """
    return ADAGRAD(lr, lr_decay, weight_decay, initial_accumulator_value, eps, maximize, **options)
