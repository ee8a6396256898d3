"""Lion."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

from samebits import ops
from samebits.ops import Value
from samebits.optim.factory import rule
from samebits.optim.optimizer import Optimizer
from samebits.optim.rules.terms import average, not_negative, objective
from samebits.optim.settings import Options


@rule(limits={"betas": (0, 1), **not_negative("weight_decay")})
def _lion(
    weight: Value,
    grad: Value,
    moments: Mapping[str, Value],
    step: Value,
    lr: Any = 1e-4,
    betas: Any = (0.9, 0.99),
    weight_decay: Any = 0.0,
    maximize: bool = False,
) -> tuple[Value, dict[str, Value]]:
    grad, m = objective(weight, grad, maximize, None), moments["exp_avg"]
    direction = ops.sign(average(m, grad, betas[0]))
    return -lr * (direction + weight_decay * weight), {"exp_avg": average(m, grad, betas[1])}


LION = _lion


def lion(
    lr: Any = 1e-4,
    betas: tuple[Any, Any] = (0.9, 0.99),
    weight_decay: Any = 0.0,
    *,
    maximize: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """Lion (Chen and others, 2023), with the maths of `optax.lion`.

    In this order::

        w = w - lr * (sign(m + (1 - beta1) * (g - m)) + weight_decay * w)
        m = m + (1 - beta2) * (g - m)
    """
    return LION(lr, betas, weight_decay, maximize, **options)
