"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

from samebits import ops
from samebits.ops import Value
from samebits.optim.factory import rule
from samebits.optim.optimizer import Optimizer
from samebits.optim.rule import is_zero
from samebits.optim.rules.terms import not_negative, objective
from samebits.optim.settings import Options


@rule(limits=not_negative("momentum", "weight_decay"))
def _sgd(
    weight: Value,
    grad: Value,
    moments: Mapping[str, Value],
    step: Value,
    lr: Any = 1e-3,
    momentum: Any = None,
    dampening: Any = 0.0,
    weight_decay: Any = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
) -> tuple[Value, dict[str, Value]]:
    grad = objective(weight, grad, maximize, weight_decay)
    if momentum is None:
        return -lr * grad, {}
    b = momentum * moments["momentum_buffer"] + ops.where(step == 1, 1, 1 - dampening) * grad
    return -lr * (grad + momentum * b if nesterov else b), {"momentum_buffer": b}


SGD = _sgd


def check_nesterov(nesterov: bool, momentum: Any, dampening: Any) -> None:
    """Refuse what torch refuses."""
    if nesterov is True and (momentum is None or is_zero(momentum) or not is_zero(dampening)):
        raise ValueError(
            f"nesterov=True needs a momentum above 0 and a dampening of 0, got {momentum!r} and "
            f"{dampening!r}."
        )


def sgd(
    lr: Any = 1e-3,
    momentum: Any = 0.0,
    dampening: Any = 0.0,
    weight_decay: Any = 0.0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """Gradient descent, with the arguments and maths of `torch.optim.SGD`.

    With `weight_decay * w` added to g first::

        b = momentum * b + (1 - dampening) * g      (not damped on a leaf's first step)
        w = w - lr * (g + momentum * b if nesterov else b)

    With a `momentum` of 0 there is no buffer b.
    """
    check_nesterov(nesterov, momentum, dampening)
    return SGD(lr, momentum, dampening, weight_decay, nesterov, maximize, **options)
