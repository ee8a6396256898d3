"""The built-in rules under optax's names, arguments and defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

import optax

from samebits.arrays import arguments, dtypes
from samebits.optax.transform import transformation
from samebits.optim.factory import Factory
from samebits.optim.rules.adafactor import OPTAX_ADAFACTOR
from samebits.optim.rules.adagrad import ADAGRAD
from samebits.optim.rules.adam import ADAM
from samebits.optim.rules.lamb import LAMB
from samebits.optim.rules.lion import LION
from samebits.optim.rules.rmsprop import RMSPROP
from samebits.optim.rules.sgd import SGD
from samebits.optim.settings import Options
from samebits.schedules._plateau import Plateau


class OptaxOptions(Options, total=False):
    """Our options, and a plateau that scales the rate and is fed by `update(..., value=)`."""

    plateau: Plateau | None


def _flat(options: Mapping[str, Any]) -> dict[str, Any]:
    """optax.inject_hyperparams hands `**options` back as one argument of that name."""
    flat = {**options.get("options", {}), **{k: x for k, x in options.items() if k != "options"}}
    for name in flat.keys() - OptaxOptions.__annotations__.keys():
        hint = arguments.suggestion(name, ["learning_rate", *OptaxOptions.__annotations__])
        raise TypeError(f"The optimizer takes no argument {name!r}. {hint}")
    return flat


def with_dtype(name: str, dtype: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with optax's argument for the dtype of a moment as `moments`."""
    options = _flat(options)
    if dtype is None:
        return options
    moments = dtypes.name_of(dtype)
    if moments not in ("float32", "bfloat16"):
        raise ValueError(f"{name} must be float32 or bfloat16, got {moments}.")
    if options.setdefault("moments", moments) != moments:
        raise ValueError(
            f"{name} is {moments} but moments is {options['moments']!r}. Pass only one."
        )
    return options


def adam(
    learning_rate: Any,
    b1: Any = 0.9,
    b2: Any = 0.999,
    eps: Any = 1e-8,
    eps_root: Any = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    **options: Unpack[OptaxOptions],
) -> optax.GradientTransformationExtraArgs:
    """Replaces `optax.adam`: `adamw` without weight decay."""
    return adamw(learning_rate, b1, b2, eps, eps_root, mu_dtype, 0.0, nesterov=nesterov, **options)


def adamw(
    learning_rate: Any,
    b1: Any = 0.9,
    b2: Any = 0.999,
    eps: Any = 1e-8,
    eps_root: Any = 0.0,
    mu_dtype: Any = None,
    weight_decay: Any = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    **options: Unpack[OptaxOptions],
) -> optax.GradientTransformationExtraArgs:
    """Replaces `optax.adamw`. `samebits.adamw` gives the maths.

    `mu_dtype` sets `moments`, and so holds for both moments. A complex number is two real ones,
    as in torch, where optax averages the squared magnitude.
    """
    hyper = {
        "lr": learning_rate,
        "betas": (b1, b2),
        "eps": eps,
        "eps_root": eps_root,
        "weight_decay": weight_decay,
        "decoupled_weight_decay": True,
        "nesterov": nesterov,
    }
    return transformation(ADAM, hyper | with_dtype("mu_dtype", mu_dtype, options), mask)


def sgd(
    learning_rate: Any,
    momentum: Any = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    **options: Unpack[OptaxOptions],
) -> optax.GradientTransformationExtraArgs:
    """Replaces `optax.sgd`. `samebits.sgd` gives the maths; `accumulator_dtype` sets `moments`."""
    hyper = {"lr": learning_rate, "momentum": momentum, "nesterov": nesterov}
    return transformation(SGD, hyper | with_dtype("accumulator_dtype", accumulator_dtype, options))


def rmsprop(
    learning_rate: Any,
    decay: Any = 0.9,
    eps: Any = 1e-8,
    initial_scale: Any = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Any = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    **options: Unpack[OptaxOptions],
) -> optax.GradientTransformationExtraArgs:
    """Replaces `optax.rmsprop`. Unlike in `samebits.rmsprop`, momentum comes after the rate."""
    hyper = {
        "lr": learning_rate,
        "alpha": decay,
        "eps": eps,
        "initial_scale": initial_scale,
        "eps_in_sqrt": eps_in_sqrt,
        "centered": centered,
        "momentum": momentum,
        "nesterov": nesterov,
        "bias_correction": bias_correction,
        "momentum_after_lr": True,
    }
    return transformation(RMSPROP, hyper | _flat(options))


def adagrad(
    learning_rate: Any,
    initial_accumulator_value: Any = 0.1,
    eps: Any = 1e-7,
    **options: Unpack[OptaxOptions],
) -> optax.GradientTransformationExtraArgs:
    """Replaces `optax.adagrad`. Unlike in `samebits.adagrad`, `eps` is under the root."""
    hyper = {"lr": learning_rate, "initial_accumulator_value": initial_accumulator_value}
    return transformation(ADAGRAD, hyper | {"eps": eps, "eps_in_sqrt": True} | _flat(options))


def lion(
    learning_rate: Any,
    b1: Any = 0.9,
    b2: Any = 0.99,
    mu_dtype: Any = None,
    weight_decay: Any = 1e-3,
    mask: Any = None,
    **options: Unpack[OptaxOptions],
) -> optax.GradientTransformationExtraArgs:
    """Replaces `optax.lion`. `samebits.lion` gives the maths; `mu_dtype` sets `moments`."""
    hyper = {"lr": learning_rate, "betas": (b1, b2), "weight_decay": weight_decay}
    return transformation(LION, hyper | with_dtype("mu_dtype", mu_dtype, options), mask)


def lamb(
    learning_rate: Any,
    b1: Any = 0.9,
    b2: Any = 0.999,
    eps: Any = 1e-6,
    eps_root: Any = 0.0,
    weight_decay: Any = 0.0,
    mask: Any = None,
    **options: Unpack[OptaxOptions],
) -> optax.GradientTransformationExtraArgs:
    """Replaces `optax.lamb`. `samebits.lamb` gives the maths."""
    hyper = {"lr": learning_rate, "betas": (b1, b2), "eps": eps, "eps_root": eps_root}
    return transformation(LAMB, hyper | {"weight_decay": weight_decay} | _flat(options), mask)


def adafactor(
    learning_rate: Any = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: Any = 0.8,
    decay_offset: Any = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: Any = 1.0,
    momentum: Any = None,
    dtype_momentum: Any = None,
    weight_decay_rate: Any = None,
    eps: Any = 1e-30,
    factored: bool = True,
    weight_decay_mask: Any = None,
    **options: Unpack[OptaxOptions],
) -> optax.GradientTransformationExtraArgs:
    """Replaces `optax.adafactor`. `dtype_momentum` sets `moments`.

    Unlike `samebits.adafactor`, it factors the two longest axes if both are long enough, adds `eps`
    to each square, does not cap the rate at t^-0.5, and does not scale weight decay by the rate.
    """
    hyper = {
        "lr": 1.0 if learning_rate is None else learning_rate,
        "min_dim_size_to_factor": min_dim_size_to_factor,
        "decay_rate": decay_rate,
        "decay_offset": decay_offset,
        "multiply_by_parameter_scale": multiply_by_parameter_scale,
        "clipping_threshold": clipping_threshold,
        "momentum": momentum,
        "weight_decay": weight_decay_rate,
        "eps": eps,
        "factored": factored,
    }
    given = hyper | with_dtype("dtype_momentum", dtype_momentum, options)
    return transformation(OPTAX_ADAFACTOR, given, weight_decay_mask)


def from_rule(
    rule: Factory, /, *args: Any, mask: Any = None, **kwargs: Any
) -> optax.GradientTransformationExtraArgs:
    """Your own `samebits.rule` as a gradient transformation.

    It takes the rule's hyperparameters and all options. `mask` says where `weight_decay` applies.
    """
    if not isinstance(rule, Factory):
        raise TypeError(f"rule must be a function decorated with samebits.rule, got {rule!r}.")
    if mask is not None and "weight_decay" not in rule.defaults:
        raise ValueError(f"{rule.name} has no weight_decay to apply mask to. Use overrides=.")
    return transformation(rule, rule.bind(*args, **kwargs), mask)
