"""LAMB."""

from __future__ import annotations

from typing import Any, Unpack

from samebits import ops
from samebits.ops import Value
from samebits.optim.factory import rule
from samebits.optim.optimizer import Optimizer
from samebits.optim.rule import Moments
from samebits.optim.rules.adam import ADAM
from samebits.optim.rules.terms import not_negative
from samebits.optim.settings import Options


@rule(
    squares="exp_avg_sq",
    limits={"betas": (0, 1), **not_negative("eps", "eps_root", "weight_decay")},
)
def _lamb(
    weight: Value,
    grad: Value,
    moments: Moments,
    step: Value,
    lr: Any = 1e-3,
    betas: Any = (0.9, 0.999),
    eps: Any = 1e-6,
    weight_decay: Any = 0.0,
    maximize: bool = False,
    eps_root: Any = None,
) -> tuple[Value, dict[str, Value]]:
    options = {"maximize": maximize, "decoupled_weight_decay": True, "eps_root": eps_root}
    change, new = ADAM.formula(weight, grad, moments, step, 1, betas, eps, weight_decay, **options)
    size, length = weight.norm(), change.norm()
    return lr * ops.where((size == 0) | (length == 0), 1, size / length) * change, dict(new)


LAMB = _lamb


def lamb(
    lr: Any = 1e-3,
    betas: tuple[Any, Any] = (0.9, 0.999),
    eps: Any = 1e-6,
    weight_decay: Any = 0.0,
    *,
    maximize: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """LAMB (You and others, 2020), with the maths of `optax.lamb`.

    With u the change that `adamw` would make at a rate of 1, and norms over the whole leaf::

        w = w + lr * (|w| / |u|) * u                (the ratio is 1 if either norm is 0)
    """
    return LAMB(lr, betas, eps, weight_decay, maximize, **options)
