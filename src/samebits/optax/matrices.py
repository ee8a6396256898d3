"""Muon under optax's name, arguments and defaults, with its choice of axes for each leaf."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Unpack

import jax
import numpy as np
import optax

from samebits.arrays import arguments
from samebits.arrays.trees import Tree
from samebits.optax.builtin import OptaxOptions, with_dtype
from samebits.optax.transform import Kinds, transformation
from samebits.optim.rules.muon import COEFFICIENTS, MOST_STEPS, OPTAX_MUON, PRECONDITIONINGS

_PRESETS = {
    "standard": COEFFICIENTS,
    "dion": (  # Ahn and others, 2025.
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}


@dataclasses.dataclass(frozen=True)
class _Kind:
    axes: tuple[tuple[int, ...], ...] | None
    """A weight's input axes and its output axes, or None for AdamW."""


def muon(
    learning_rate: Any,
    ns_coeffs: Any = COEFFICIENTS,
    ns_steps: int = 5,
    beta: Any = 0.95,
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
    weight_decay_mask: Any = None,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: Any = 0.9,
    adam_b2: Any = 0.999,
    adam_eps_root: Any = 0.0,
    adam_weight_decay: Any = 0.0,
    adam_learning_rate: Any = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: Any = None,
    **options: Unpack[OptaxOptions],
) -> optax.GradientTransformationExtraArgs:
    """Replaces `optax.contrib.muon`. `mu_dtype` sets `moments`.

    Unlike in `samebits.muon`, a matrix is [inputs, outputs], the momentum's bias is corrected, the
    iteration stays in the compute dtype, and a leaf that is no matrix gets AdamW by default. The
    "spectral" preconditioning is refused, since it needs a singular value decomposition.
    """
    hyper = {
        "lr": learning_rate,
        "ns_coeffs": _coefficients(ns_coeffs, ns_steps),
        "beta": beta,
        "eps": eps,
        "weight_decay": weight_decay,
        "nesterov": nesterov,
        "adaptive": adaptive,
        "preconditioning": arguments.choice("preconditioning", preconditioning, PRECONDITIONINGS),
        "adam_betas": (adam_b1, adam_b2),
        "adam_eps_root": adam_eps_root,
        "consistent_rms": consistent_rms,
    }
    rate = {} if adam_learning_rate is None else {"lr": adam_learning_rate}
    kinds = Kinds(_usual, functools.partial(_arguments, rate | {"weight_decay": adam_weight_decay}))
    if muon_weight_dimension_numbers is not None:
        kinds = kinds._replace(chosen=functools.partial(_kinds, muon_weight_dimension_numbers))
    given = hyper | with_dtype("mu_dtype", mu_dtype, options)
    return transformation(OPTAX_MUON, given, weight_decay_mask, kinds)


def _usual(ndim: int) -> _Kind:
    return _Kind(((0,), (1,)) if ndim == 2 else None)


def _arguments(of_adamw: dict[str, Any], kind: _Kind) -> dict[str, Any]:
    return {"axes": kind.axes} if kind.axes else of_adamw


def _kinds(numbers: Any, params: Tree) -> Tree:
    def kind(given: Any) -> _Kind:
        if given is not None and not is_leaf(given):
            raise TypeError(
                f"muon_weight_dimension_numbers holds {given!r}. Give each leaf an "
                "optax.contrib.MuonDimensionNumbers, or None for AdamW."
            )
        return _Kind(given and tuple(tuple(np.ravel(side).tolist()) for side in given))

    def is_leaf(node: Any) -> bool:
        return node is None or isinstance(node, optax.contrib.MuonDimensionNumbers)

    return jax.tree.map(kind, numbers(params) if callable(numbers) else numbers, is_leaf=is_leaf)


def _coefficients(given: Any, steps: Any) -> list[list[float]]:
    """The three coefficients of each Newton-Schulz step."""
    if isinstance(steps, jax.Array):
        raise TypeError(
            "ns_steps shapes the step, so it cannot be an array. Pass a Python integer; with "
            "optax.inject_hyperparams, name it in static_args."
        )
    steps = arguments.integer("ns_steps", steps, 0, MOST_STEPS)
    if isinstance(given, str):
        given = _PRESETS[arguments.choice("ns_coeffs", given, _PRESETS)]
    table = np.asarray(given, float)
    if table.shape == (3,):
        table = np.tile(table, (steps, 1))
    if table.shape[1:] != (3,) or len(table) > steps or not np.isfinite(table).all():
        raise ValueError(
            f"ns_coeffs must be 3 numbers, or 3 for each of at most ns_steps={steps} steps, got "
            f"{given!r}."
        )
    return table.tolist()  # type: ignore[no-any-return]
