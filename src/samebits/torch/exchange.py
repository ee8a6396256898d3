"""Moves a torch optimizer's state to and from the functional form, and to torch.optim."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.optimizer import StateDict

from samebits.arrays import interrupts, trees
from samebits.arrays.finding import library_of
from samebits.arrays.torch import TORCH
from samebits.arrays.trees import Tree
from samebits.optim import settings
from samebits.optim.flat import FlatState
from samebits.optim.nested import NestedState, run_state_of, slot_trees
from samebits.optim.state import OptimizerState, spec_of
from samebits.torch import entries, groups, sharding
from samebits.torch.mending import Mended
from samebits.torch.optimizer import Optimizer
from samebits.torch.stepping import allocate


def to_functional(optimizer: Optimizer) -> tuple[dict[str, torch.Tensor], OptimizerState]:
    """Copies of the parameters by name, and of the state as `samebits.Optimizer` keeps it.

    DTensors are gathered, so every process must call this.
    """
    flat = Mended(_flatten(optimizer)).flat
    allocate(flat, itertools.repeat(True))
    order, structure = trees.flatten({name: i for i, name in enumerate(flat.names)})
    trees.require_distinct(flat.names)
    ordered = flat.only(order)
    ordered.states = [{slot: _copy(x) for slot, x in state.items()} for state in ordered.states]
    ordered.run_state = _reranked(flat.run_state, flat.names, ordered.names)
    state = NestedState(**vars(ordered), structure=structure).state()
    return structure.unflatten(map(_copy, ordered.weights)), state


def from_functional(optimizer: Optimizer, params: Tree, state: OptimizerState) -> None:
    """Copy parameters and their functional state, of any library, into a torch optimizer.

    Leaves are matched by name. The optimizer must have the options that made the state.
    """
    flat, given = _flatten(optimizer), trees.by_name(params)
    run_state = _reranked(run_state_of(state), list(given), flat.names)
    for name in sorted(given.keys() ^ set(flat.names)):
        raise ValueError(
            f"Only {'params' if name in given else 'the optimizer'} has a parameter {name!r}. "
            "Build the optimizer from model.named_parameters(), and give the leaves those names."
        )
    weights = [_copy(given[name]) for name in flat.names]
    for name, ours, theirs in zip(flat.names, flat.weights, weights, strict=True):
        if spec_of(ours) != spec_of(theirs):
            raise ValueError(
                f"The parameter {name!r} is {spec_of(theirs)} in params, but {spec_of(ours)} in "
                "the optimizer. Cast or reshape the model to match."
            )
    named = {slot: trees.by_name(tree) for slot, tree in slot_trees(state).items()}
    saved = optimizer.state_dict()
    saved["state"] = {
        i: {slot: _copy(found[name]) for slot, found in named.items() if name in found}
        for i, name in enumerate(flat.names)
    }
    for i, name in enumerate(flat.names):
        found = {slot: spec_of(x) for slot, x in saved["state"][i].items()}
        if found and found != (wanted := entries.wanted(flat, i).specs):
            shown = [", ".join(f"{k}: {x}" for k, x in side.items()) for side in (found, wanted)]
            raise ValueError(
                f"The state of {name!r} is ({shown[0]}), but this optimizer keeps ({shown[1]}). "
                "Give it the options that made the state, or convert the state."
            )
        saved["state"][i] |= entries.foreign(flat, i, entries.take_others(flat, i))
    for group in saved["param_groups"]:
        group[groups.RUN_STATE] = run_state
    with interrupts.held():
        optimizer.load_state_dict(saved)
        for name, ours, theirs in zip(flat.names, flat.weights, weights, strict=True):
            sharding.assign(ours.detach(), theirs, name)


def to_stock(optimizer: Optimizer) -> StateDict:
    """A `state_dict` that the optimizer's torch.optim namesake loads. Remainders are left behind.

    The way back is `load_state_dict`.
    """
    mended = Mended(_flatten(optimizer))
    whole = mended.flat
    held = [i for i, state in enumerate(whole.states) if state]
    states = [
        {slot: x.clone() for slot, x in state.items()} | {"step": state["step"].float().cpu()}
        for state in whole.only(held).moments()
    ]
    ours = {*settings.DEFAULTS, *groups.OWN_KEYS}
    param_groups = []
    for group, lr in zip(optimizer.state_dict()["param_groups"], optimizer.get_lr(), strict=True):
        for pattern, changes in (group["overrides"] or {}).items():
            if changes.keys() - set(settings.STORAGE_OPTIONS):
                raise ValueError(
                    f"torch.optim has nothing like overrides[{pattern!r}]. Use parameter groups."
                )
        param_groups.append({k: x for k, x in group.items() if k not in ours} | {"lr": lr})
    saved = dict(zip(held, states, strict=True))
    for i, others in mended.others.items():
        if others:
            saved[i] = saved.get(i, {}) | entries.copied(others, whole.weights[i].device)
    return {"state": saved, "param_groups": param_groups}


def _flatten(optimizer: Optimizer) -> FlatState:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be one of samebits.torch, got a {type(optimizer).__name__}. Unwrap "
            "it, or load a stock optimizer's state_dict into one of ours first."
        )
    return optimizer._flatten()


def _copy(array: Any) -> torch.Tensor:
    library = library_of(array, "A leaf")
    if library is TORCH:
        array = sharding.whole(array.detach())
        TORCH.require(array, "A leaf")
        return TORCH.plain(array).clone()  # type: ignore[no-any-return]
    return TORCH.from_numpy(library.to_numpy(array))  # type: ignore[no-any-return]


def _reranked(run_state: dict[str, Any], old: Sequence[str], new: Sequence[str]) -> dict[str, Any]:
    """A copy of the run's scalars, for the parameters in another order."""
    copy = {slot: _copy(x) for slot, x in run_state.items()}
    rank = int(copy["first_nonfinite"])
    if 0 <= rank < len(old) and old[rank] in new:
        copy["first_nonfinite"].fill_(new.index(old[rank]))
    return copy
