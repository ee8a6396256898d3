"""Reads one weight's moments out of their storage, and prunes or appends its rows with them."""

from __future__ import annotations

from typing import Any

import torch

from samebits.optim.flat import FlatState
from samebits.optim.state import LeafState, leaf_specs, spec_of
from samebits.targets.program import Spec
from samebits.torch import entries, mending, sharding


def moments_of(one: FlatState) -> LeafState:
    """Copies of the moments of a single, mended leaf, in the compute dtype."""
    one = entries.variant(one, [0])
    one.states = [one.states[0] or one.initial_state(0)]
    return {key: x.clone() for key, x in one.moments()[0].items() if key != "step"}


def resize(one: FlatState, keep: Any, append: torch.Tensor | None) -> None:
    """Give a single, mended leaf a new weight and state, which have other rows."""
    (weight,), (state,), label = one.weights, one.states, f"The parameter {one.names[0]!r}"
    weight, before = weight.detach(), spec_of(weight)
    if not weight.ndim or sharding.is_distributed(weight):
        kind = "a DTensor. Resize it before it is sharded" if weight.ndim else "a scalar"
        raise ValueError(f"resize_rows takes a plain tensor with rows. {label} is {kind}.")
    rows = _kept(weight, keep, label)
    append = weight[:0] if append is None else append
    if not torch.is_tensor(append):
        raise TypeError(f"append must be a tensor of new rows, got a {type(append).__name__}.")
    kinds = [(x.dtype, x.device, x.ndim, x.shape[1:]) for x in (append, weight)]
    if kinds[0] != kinds[1]:
        raise ValueError(
            f"{label} is {before} on {weight.device}, but append is {spec_of(append)} on "
            f"{append.device}. Make them differ only in their number of rows."
        )
    if state:
        plain = moments_of(one)
        # The specs for a weight with one more row show which arrays grow with its rows.
        recipe = one.recipes[one.choices[0]].recipe
        longer = Spec(before.dtype, (len(weight) + 1, *weight.shape[1:]))
        specs = leaf_specs(recipe, one.run.flags, longer, label)
        specs |= leaf_specs(recipe.plain(), one.run.flags, longer, label)
        state = {key: x for key, x in state.items() if key in entries.NO_MOMENTS} | plain
        for key, x in state.items():
            if specs[key].shape == (len(weight) + 1, *x.shape[1:]) != x.shape:
                state[key] = torch.cat([x[rows], x.new_zeros(len(append), *x.shape[1:])])
            elif specs[key].shape != x.shape:
                raise ValueError(
                    f"{label} has a moment {key!r} whose rows are not its own. Make the new "
                    "parameter yourself, and put it in the place of this one in param_groups."
                )
    one.weights, one.states = [torch.cat([weight[rows], append.detach()])], [state]
    if state:
        entries.tidy(one, 0)
        mending.pack(one, [0])


def _kept(weight: torch.Tensor, keep: Any, label: str) -> torch.Tensor:
    rows = torch.arange(len(weight), device="cpu")  # A GPU would not survive a bad index.
    try:
        rows = rows if keep is None else rows[keep.cpu() if torch.is_tensor(keep) else keep]
        if rows.ndim != 1:
            raise IndexError(f"it gives {rows.ndim} axes")
    except (IndexError, TypeError) as error:
        raise ValueError(
            f"{label} has {len(weight)} rows, which keep does not index: {error}. Pass a mask, a "
            "slice, or a list of indices."
        ) from None
    return rows.to(weight.device)
