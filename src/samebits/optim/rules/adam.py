"""Adam and AdamW."""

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
    squares=("exp_avg_sq", "max_exp_avg_sq"),
    limits={"betas": (0, 1), **not_negative("eps", "eps_root", "weight_decay")},
)
def _adam(
    weight: Value,
    grad: Value,
    moments: Mapping[str, Value],
    step: Value,
    lr: Any = 1e-3,
    betas: Any = (0.9, 0.999),
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
    amsgrad: bool = False,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
    eps_root: Any = None,
    nesterov: bool = False,
) -> tuple[Value, dict[str, Value]]:
    beta1, beta2 = betas
    grad = objective(weight, grad, maximize, None if decoupled_weight_decay else weight_decay)

    m = average(moments["exp_avg"], grad, beta1)
    v = mean_square(moments["exp_avg_sq"], grad, beta2)
    new = {"exp_avg": m, "exp_avg_sq": v}
    if amsgrad:
        v = new["max_exp_avg_sq"] = ops.maximum(moments["max_exp_avg_sq"], v)

    correction1, correction2 = ops.bias_correction(beta1, step), ops.bias_correction(beta2, step)
    if nesterov:
        m = beta1 * correction1 / ops.bias_correction(beta1, step + 1) * m + (1 - beta1) * grad
    if eps_root is not None:
        v = v + eps_root * correction2
    descent = lr / correction1 * m / (ops.sqrt(v) * (1 / ops.sqrt(correction2)) + eps)
    if decoupled_weight_decay:
        descent = descent + lr * weight_decay * weight
    return -descent, new


ADAM = _adam


def adam(
    lr: Any = 1e-3,
    betas: tuple[Any, Any] = (0.9, 0.999),
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """Adam (Kingma and Ba, 2015), with the arguments and maths of `torch.optim.Adam`.

    As `adamw`, except that `weight_decay * w` is added to the gradient.
    """
    return ADAM(lr, betas, eps, weight_decay, amsgrad, maximize, decoupled_weight_decay, **options)


def adamw(
    lr: Any = 1e-3,
    betas: tuple[Any, Any] = (0.9, 0.999),
    eps: Any = 1e-8,
    weight_decay: Any = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """AdamW (Loshchilov and Hutter, 2019), with the arguments and maths of `torch.optim.AdamW`.

    At a leaf's step t, with every operation rounded once in the compute dtype::

        m = m + (1 - beta1) * (g - m)
        v = beta2 * v + (1 - beta2) * g * g
        w = w - (lr / (1 - beta1^t) * m / (sqrt(v) * (1 / sqrt(1 - beta2^t)) + eps)
                 + lr * weight_decay * w)

    Only then are w, m and v rounded into their storages. A complex number is two real ones.

    Args:
        lr: The learning rate, or a schedule, which is evaluated at `state.step`.
        betas: The decay of the averages m and v, each in [0, 1).
        eps: Added to the denominator.
        weight_decay: The share of a weight that it loses at a learning rate of 1.
        amsgrad: Divide by the largest v so far (Reddi and others, 2018).
        maximize: Go up the gradient.
        **options: Storages and step options; see `Optimizer`.

    Example:
        >>> import numpy as np, samebits as sb
        >>> params = {"w": np.ones(3, np.float16)}
        >>> opt = sb.adamw(lr=0.25, weight_decay=0.0)
        >>> params, state = opt.step(params, {"w": np.ones(3, np.float16)}, opt.init(params))
        >>> params["w"]
        array([0.75, 0.75, 0.75], dtype=float16)
    """
    return ADAM(lr, betas, eps, weight_decay, amsgrad, maximize, True, **options)
