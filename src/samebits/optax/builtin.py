"""The built-in rules under optax's names, arguments and defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

import optax

from samebits.arrays import dtypes
from samebits.optax.transform import transformation
from samebits.optim.rules.adam import ADAM
from samebits.optim.settings import Options
from samebits.schedules._plateau import Plateau


class OptaxOptions(Options, total=False):
    """Our options, and a plateau that scales the rate and is fed by `update(..., value=)`."""

    plateau: Plateau | None


def _with_dtype(name: str, dtype: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with optax's argument for the dtype of a moment as `moments`."""
    options = {**options.get("options", {}), **options}
    options.pop("options", None)  # optax.inject_hyperparams hands `**options` back by that name.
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
        "eps_root": None if isinstance(eps_root, int | float) and eps_root == 0 else eps_root,
        "weight_decay": weight_decay,
        "decoupled_weight_decay": True,
        "nesterov": nesterov,
    }
    return transformation(ADAM, hyper | _with_dtype("mu_dtype", mu_dtype, options), mask)
