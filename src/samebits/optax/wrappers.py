"""Warns of the wrappers of optax under which a step of ours quietly goes wrong."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from samebits.arrays import dtypes
from samebits.optim import callers
from samebits.optim.flat import FlatState


def check(flat: FlatState) -> None:
    """Warn of wrappers on the call stack. An update that `jit` has cached is not checked again."""
    if flat.run.flags.skips and any(map(_keeps_nan, _multi_steps())):
        callers.warn(
            "optax.MultiSteps keeps an inf or NaN gradient in its sum for ever, so after one "
            "samebits would skip every step. Use accumulate= in place of MultiSteps."
        )
    is_masked = any("mask_tree" in local for local in callers.within("optax"))
    if any(not (is_masked and _is_masked(update)) for update in _later_in_chains()) and any(
        dtypes.name_of(weight.dtype) in dtypes.HALVES for weight in flat.weights
    ):
        callers.warn(
            "A transformation follows samebits in optax.chain. Our update leads exactly to the "
            "next half-precision weight, so any change to it is rounded away or up. Put samebits "
            "last, and use its weight_decay, lr_scale or plateau."
        )


def _multi_steps() -> Iterator[Any]:
    """The `MultiSteps` on the call stack that have no `apply_if_finite` around them."""
    for local in reversed(list(callers.within("optax"))):
        if "max_consecutive_errors" in local:
            return
        if type(local.get("self")).__name__ == "MultiSteps":
            yield local["self"]


def _keeps_nan(wrapper: Any) -> bool:
    """Whether a `MultiSteps` was given no `should_skip_update_fn`, and so has made its own."""
    return getattr(wrapper._should_skip_update_fn, "__qualname__", "").startswith("MultiSteps.")


def _later_in_chains() -> Iterator[Any]:
    """The update functions that `chain` and `named_chain` have yet to call."""
    for local in callers.within("optax"):
        match local:
            case {"update_fns": functions, "new_state": done}:
                yield from functions[len(done) + 1 :]
            case {"transforms": [*pairs], "new_state": done}:
                yield from (tx.update for _, tx in pairs[len(done) + 1 :])


def _is_masked(update: Any) -> bool:
    """Whether `optax.masked` made it. If ours is masked too, their leaves are assumed to differ."""
    return getattr(update, "__qualname__", "").startswith("masked.")
