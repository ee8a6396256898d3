"""Our plateau behind the protocol of optax."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax.contrib import ReduceLROnPlateauState

from samebits.arrays import dtypes
from samebits.arrays.trees import Tree
from samebits.schedules._plateau import plateau


def reduce_on_plateau(
    factor: float = 0.1,
    patience: int = 10,
    rtol: float = 1e-4,
    atol: float = 0.0,
    cooldown: int = 0,
    accumulation_size: int = 1,
    min_scale: Any = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """Replaces `optax.contrib.reduce_on_plateau`, with its state. `samebits.plateau` has the rules.

    It scales updates, so it belongs after optax's own optimizers. Give ours `plateau=` instead:
    scaling their deltas would freeze half-precision weights.
    """
    machine = plateau(factor, patience, rtol, atol, cooldown, accumulation_size, min_scale)

    def init(params: Tree) -> ReduceLROnPlateauState:
        found = {dtypes.real(jnp.result_type(x).name) for x in jax.tree.leaves(params)}
        if found >= set(dtypes.HALVES):  # Neither holds the other's values.
            found = found - set(dtypes.HALVES) | {"float32"}
        ranked = [dtype for dtype in dtypes.FLOATS if dtype in found] or ["float32"]
        narrow = dataclasses.replace(machine, scale_dtype=ranked[0])
        return ReduceLROnPlateauState(*narrow.init(jnp.zeros(()), value_dtype=ranked[-1]))

    def update(updates: Tree, state: Any, params: Tree = None, *, value: Any, **_: Any) -> Any:
        state = machine.update(jax.tree.map(jnp.asarray, state), value)
        with jax.numpy_dtype_promotion("standard"):
            scaled = jax.tree.map(lambda x: (state.scale * x).astype(jnp.result_type(x)), updates)
        return scaled, state

    return optax.GradientTransformationExtraArgs(init, update)
