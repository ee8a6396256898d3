"""Muon, as torch has it and as optax does."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

from numpy.lib.array_utils import normalize_axis_tuple

from samebits import ops
from samebits.arrays import arguments
from samebits.ops import Value
from samebits.optim.factory import rule
from samebits.optim.optimizer import Optimizer
from samebits.optim.rule import Moments
from samebits.optim.rules.adam import ADAM
from samebits.optim.rules.terms import average, not_negative
from samebits.optim.settings import Options

COEFFICIENTS = (3.4445, -4.775, 2.0315)
MOST_STEPS = 99
_FACTORS: dict[str, Callable[[int, int], float]] = {
    "original": lambda outputs, inputs: math.sqrt(max(1, outputs / max(inputs, 1))),
    "match_rms_adamw": lambda outputs, inputs: 0.2 * math.sqrt(max(outputs, inputs)),
}
_OTHERS_KEYS = {"betas": "adamw_betas (and adamw_eps)", "use_muon": "algorithm='muon' or 'adamw'"}
"""Group keys of other Muon implementations, which are refused, and what to set instead."""
PRECONDITIONINGS: dict[str, Callable[[Value, Value], Value]] = {
    "frobenius": lambda x, eps: x.norm(axis=(-2, -1)) + eps,
    "schatten": lambda x, eps: ops.sqrt(ops.maximum((x @ x.mT).norm(axis=(-2, -1)), eps)),
    "aol": lambda x, eps: ops.sqrt(ops.maximum(abs(x @ x.mT).sum(-1), eps)),
}
"""What optax divides a wide matrix by, so that no singular value is above 1."""


def _orthogonalized(
    x: Value,
    coefficients: Iterable[Sequence[Any]],
    divisor: Callable[[Value], Value],
    rounded: Callable[[Value], Value] = lambda x: x,
) -> Value:
    """The Newton-Schulz iteration, on matrices that are transposed if they are tall."""
    is_tall = x.shape[-2] > x.shape[-1]
    x = x.mT if is_tall else x
    x = rounded(x / divisor(x))
    for a, b, c in coefficients:
        gram = rounded(x @ x.mT)
        x = rounded(a * x + rounded(b * gram + c * (gram @ gram.mT)) @ x)
    return x.mT if is_tall else x


@rule(
    squares="exp_avg_sq",
    limits={
        "adamw_betas": (0, 1),
        **not_negative("weight_decay", "momentum", "eps", "adamw_lr_ratio", "adamw_eps"),
    },
    static=("ns_steps", "adjust_lr_fn"),
)
def _muon(
    weight: Value,
    grad: Value,
    moments: Moments,
    step: Value,
    lr: Any = 1e-3,
    weight_decay: Any = 0.1,
    momentum: Any = 0.95,
    nesterov: bool = True,
    ns_coefficients: Any = COEFFICIENTS,
    eps: Any = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    algorithm: str = "muon",
    adamw_lr_ratio: Any = 1.0,
    adamw_betas: Any = (0.9, 0.999),
    adamw_eps: Any = 1e-8,
) -> tuple[Value, Mapping[str, Value]]:
    if algorithm == "adamw" or (algorithm == "auto" and weight.ndim != 2):
        hyper = lr * adamw_lr_ratio, adamw_betas, adamw_eps, weight_decay
        return ADAM.formula(weight, grad, moments, step, *hyper, decoupled_weight_decay=True)
    if weight.ndim != 2:
        raise ValueError(
            "Muon steps only matrices. Pass algorithm='auto' to step all others with AdamW."
        )
    buffer = average(moments["momentum_buffer"], grad, momentum)
    rounded = functools.partial(ops.round_to, dtype="bfloat16")
    update = _orthogonalized(
        rounded(average(buffer, grad, momentum) if nesterov else buffer),
        [ns_coefficients] * ns_steps,
        lambda x: rounded(ops.maximum(x.norm(), eps)),
        rounded,
    )
    rate = lr * _FACTORS[adjust_lr_fn or "original"](*weight.shape)
    return -(rate * update + lr * weight_decay * weight), {"momentum_buffer": buffer}


def _check(hyperparameters: Mapping[str, Any], moments: str) -> None:
    arguments.integer("ns_steps", hyperparameters["ns_steps"], 0, MOST_STEPS)
    arguments.choice("algorithm", hyperparameters["algorithm"], ("muon", "adamw", "auto"))
    for key in hyperparameters.keys() & _OTHERS_KEYS.keys():
        raise ValueError(f"Muon would ignore a group's {key!r}. Set {_OTHERS_KEYS[key]} instead.")
    if hyperparameters["adjust_lr_fn"] is not None:
        arguments.choice("adjust_lr_fn", hyperparameters["adjust_lr_fn"], _FACTORS)


@rule(
    squares="exp_avg_sq",
    limits={
        **dict.fromkeys(("beta", "adam_betas"), (0, 1)),
        **not_negative("eps", "weight_decay", "adam_eps_root", "consistent_rms"),
    },
    static=("ns_coeffs", "axes"),
)
def _optax_muon(
    weight: Value,
    grad: Value,
    moments: Moments,
    step: Value,
    lr: Any,
    ns_coeffs: Sequence[Sequence[float]],
    beta: Any,
    eps: Any,
    weight_decay: Any,
    axes: tuple[Sequence[int], Sequence[int]] | None = None,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_betas: Any = (0.9, 0.999),
    adam_eps_root: Any = None,
    consistent_rms: Any = None,
) -> tuple[Value, Mapping[str, Value]]:
    """`axes` are the weight's input axes and its output axes. With None, the leaf gets AdamW."""
    if axes is None:
        options = {"decoupled_weight_decay": True, "eps_root": adam_eps_root, "nesterov": nesterov}
        return ADAM.formula(
            weight, grad, moments, step, lr, adam_betas, eps, weight_decay, **options
        )
    buffer = average(moments["momentum_buffer"], grad, beta)
    direction = buffer * (1 / ops.bias_correction(beta, step + 1 if nesterov else step))
    if nesterov:
        direction = beta * direction + (1 - beta) / ops.bias_correction(beta, step) * grad
    matrices, restored = _as_matrices(direction, *axes)
    divisor = PRECONDITIONINGS[preconditioning]
    update = restored(_orthogonalized(matrices, ns_coeffs, lambda x: divisor(x, eps)))
    inputs, outputs = matrices.shape[-2:]
    if consistent_rms is None:
        rate = lr * _FACTORS["original"](outputs, inputs)
    else:
        rate = lr * consistent_rms * math.sqrt(max(outputs, inputs))
    if adaptive:
        rate = rate * (direction * update).sum()
    return -(rate * update + lr * weight_decay * weight), {"momentum_buffer": buffer}


def _as_matrices(x: Value, *sides: Sequence[int]) -> tuple[Value, Callable[[Value], Value]]:
    """`x` as a batch of matrices with `sides` for rows and columns, and the inverse function."""
    try:
        named = normalize_axis_tuple([axis for side in sides for axis in side], x.ndim)
    except ValueError:
        raise ValueError(
            f"It cannot have the input axes {sides[0]} and the output axes {sides[1]}. Correct "
            "its muon_weight_dimension_numbers, or make them None to step it with AdamW."
        ) from None
    order = [i for i in range(x.ndim) if i not in named]
    lengths = [x.shape[i] for i in order] + [math.prod(x.shape[i] for i in side) for side in sides]
    order += named
    turned, back = x.transpose(order), [order.index(i) for i in range(x.ndim)]
    return turned.reshape(lengths), lambda y: y.reshape(turned.shape).transpose(back)


MUON, OPTAX_MUON = _muon, _optax_muon
MUON.check = _check  # type: ignore[method-assign]


def muon(
    lr: Any = 1e-3,
    weight_decay: Any = 0.1,
    momentum: Any = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[Any, Any, Any] = COEFFICIENTS,
    eps: Any = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    *,
    algorithm: str = "muon",
    adamw_lr_ratio: Any = 1.0,
    adamw_betas: tuple[Any, Any] = (0.9, 0.999),
    adamw_eps: Any = 1e-8,
    **options: Unpack[Options],
) -> Optimizer:
    """Muon (Jordan and others, 2024), with the arguments and maths of `torch.optim.Muon`.

    For a matrix of the shape [outputs, inputs], with x transposed if it is tall::

        m = m + (1 - momentum) * (g - m)
        x = g + momentum * (m - g) if nesterov else m
        x = x / max(|x|, eps)
        ns_steps times:  A = x @ x.T;  B = b * A + c * A @ A;  x = a * x + B @ x
        w = w - (lr * factor * x + lr * weight_decay * w)

    As in torch, each x, A and B, and the divisor, are rounded to bfloat16.

    Args:
        lr: The learning rate, or a schedule.
        weight_decay: The share of a weight that it loses at a learning rate of 1.
        momentum: The decay of the average m.
        nesterov: Look one step ahead.
        ns_coefficients: a, b and c.
        eps: The least divisor.
        ns_steps: How many times to iterate, below 100.
        adjust_lr_fn: The factor. For None or "original" it is `sqrt(max(1, outputs / inputs))`, and
            for "match_rms_adamw" `0.2 * sqrt(max(outputs, inputs))`.
        algorithm: "muon" refuses a leaf that is no matrix, and "auto" steps it as `adamw` would.
            "adamw" does that for any leaf: give it to embeddings and the head in `overrides`.
        adamw_lr_ratio: The rate of AdamW, as a multiple of `lr`.
        adamw_betas: Its `betas`.
        adamw_eps: Its `eps`. It shares `weight_decay`.
        **options: Storages and step options; see `Optimizer`.
    """
    hyper = lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn
    return MUON(*hyper, algorithm, adamw_lr_ratio, adamw_betas, adamw_eps, **options)
