"""Turns a saved `state_dict`, ours or torch.optim's, into groups and states ready for use."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from samebits.arrays.torch import TORCH
from samebits.graph.noise import identity
from samebits.optim import callers
from samebits.optim.flat import FlatState
from samebits.optim.rule import Rule
from samebits.optim.settings import DEFAULTS
from samebits.optim.state import RUN_SPECS, LeafState, initial_run_state, spec_of
from samebits.torch import groups as grouping
from samebits.torch import release, sharding
from samebits.torch.groups import FORMAT, FORMAT_KEY, RUN_STATE, Group


def restore(
    rule: Rule, live: Sequence[Group], saved: Mapping[str, Any]
) -> tuple[list[Group], dict[Any, LeafState]]:
    """Checked copies of the saved groups, and of each state by its saved key. Changes nothing."""
    if not saved.keys() >= {"state", "param_groups"}:
        raise ValueError("An optimizer's state_dict has the keys 'state' and 'param_groups'.")
    sizes = [[len(group["params"]) for group in side] for side in (saved["param_groups"], live)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"The saved parameter groups hold {sizes[0]} parameters, but this optimizer's hold "
            f"{sizes[1]}. Build the optimizer as the one that was saved."
        )
    version = saved["param_groups"][0].get(FORMAT_KEY)
    if version is not None and version > FORMAT:
        raise ValueError(f"The state has format {version}, newer than {FORMAT}. Upgrade samebits.")
    # What torch.optim's groups lack, the storages for one, stays as this optimizer has it.
    groups = [{**ours, **theirs} for ours, theirs in zip(live, saved["param_groups"], strict=True)]
    for group, ours in zip(groups, live, strict=True):
        if version is None and grouping.schedule_of(ours):  # The saved rate is a scheduler's.
            group["lr"] = ours["lr"]
        if version is None:  # Our overrides and noise go by our own names.
            group.pop("param_names", None)
            group.update({k: x for k, x in ours.items() if k == "param_names"})
        if group[grouping.SCHEDULE] is None and not grouping.schedule_of(ours):
            group[grouping.SCHEDULE] = ours[grouping.SCHEDULE]  # What ScheduleLR has written.
        group["release_gradients"] = ours["release_gradients"]  # It changes no bit.
        grouping.check_group(rule, group)

    weights = [p.detach() for group in live for p in group["params"]]
    keys = list(itertools.chain.from_iterable(group["params"] for group in groups))
    held = [i for i, key in enumerate(keys) if saved["state"].get(key)]
    states = [saved["state"].get(key) or {} for key in keys]
    flat = grouping.flatten(rule, groups, weights, states, {}).only(held)
    for group in groups:
        release.check(group, flat.run)
    if version is None:
        _adopt(flat)
    else:
        _copy(flat, groups[0][RUN_STATE])
    for group in groups:
        group[RUN_STATE] = flat.run_state
    _warn_of_replaced(live, groups)
    return groups, {keys[i]: state for i, state in zip(held, flat.states, strict=True)}


def _warn_of_replaced(live: Sequence[Group], loaded: Sequence[Group]) -> None:
    """As in torch the saved options win, but one that the user has chosen must not go unsaid."""

    def options(group: Group) -> Group:
        names = [name for name in DEFAULTS if name != "compiled"]  # That changes no bit.
        return {name: group[name] for name in names} | {"lr": grouping.schedule_of(group)}

    unset, replaced = options(grouping.to_plain(DEFAULTS)), dict[str, str]()
    for ours, theirs in zip(map(options, live), map(options, loaded), strict=True):
        for name, given in ours.items():
            if _as_data(given) not in (_as_data(unset[name]), _as_data(theirs[name])):
                new = theirs[name] or "a plain rate" if name == "lr" else repr(theirs[name])
                replaced.setdefault(name, f"{name}={given!r} by {new}")
    if replaced:
        callers.warn(
            f"Loading restores the saved options, and so replaces {', '.join(replaced.values())}. "
            "To keep yours, set them in each of param_groups after loading, or for storages call "
            "convert."
        )


def _as_data(option: Any) -> Any:
    """The same for a list and a tuple, and for a number and a tensor that holds it."""
    return json.loads(json.dumps(option, default=lambda x: getattr(x, "item", x.__repr__)()))


def _copy(flat: FlatState, run_state: Mapping[str, torch.Tensor]) -> None:
    """Replace our own saved states by copies on their weights' device and in their layout."""
    for i, (name, saved) in enumerate(zip(flat.names, flat.states, strict=True)):
        state = flat.states[i] = flat.initial_state(i)
        _expect(f"The saved state of {name!r}", saved, {k: spec_of(x) for k, x in state.items()})
        for slot, array in state.items():
            sharding.assign(array, saved[slot], f"The saved {slot} of {name!r}")
    _expect("The saved state of the run", run_state, RUN_SPECS)
    for name, scalar in run_state.items():
        TORCH.require(scalar, f"The saved {name} of the run")
    flat.run_state = {name: run_state[name].clone() for name in RUN_SPECS}


def _expect(label: str, state: Mapping[str, Any], wanted: Mapping[str, object]) -> None:
    found = {k: spec_of(x) if torch.is_tensor(x) else type(x).__name__ for k, x in state.items()}
    if found != wanted:
        shown = [", ".join(f"{k}: {x}" for k, x in side.items()) for side in (found, wanted)]
        raise ValueError(
            f"{label} is ({shown[0]}), but should be ({shown[1]}). It belongs to another model, "
            "or to this one in another dtype. Cast the model as it was, then load."
        )


def _adopt(flat: FlatState) -> None:
    """Convert torch.optim's states: float counts, and moments in the dtype of their weight."""
    counts, is_scheduled = [], any(recipe.schedule for recipe, _ in flat.recipes)
    flat.run_state = initial_run_state(flat.run, TORCH)
    for name, weight, state in zip(flat.bare_names, flat.weights, flat.states, strict=True):
        if is_scheduled and "step" not in state:
            raise ValueError(
                "The saved state has no count of steps, so the schedule given as lr would start "
                "again. Pass a number as lr, and use ScheduleLR with last_epoch."
            )
        count = float(state.pop("step", 1))  # SGD counts no steps, but has taken one.
        if not (count.is_integer() and 0 <= count < 2**31):
            raise ValueError(f"The saved step of {name!r} is {count}, which is not a count.")
        counts.append(int(count))
        for slot, value in list(state.items()):
            if value is None:
                del state[slot]
            elif (
                value := value if torch.is_tensor(value) else torch.tensor(value)
            ).shape == weight.shape:
                state[slot] = torch.empty_like(weight, dtype=value.dtype)
                sharding.assign(state[slot], value, f"The saved {slot} of {name!r}")
            else:
                raise ValueError(
                    f"The saved {slot} of {name!r} is {spec_of(value)}, but the parameter is "
                    f"{spec_of(weight)}. The state belongs to another model."
                )
        for slot, number in (("step", counts[-1]), ("identity", identity(name))):
            state[slot] = TORCH.from_numpy(np.array(number, np.int32), weight.device)
    if counts:
        flat.run_state["step"].fill_(max(counts))
        flat.run_state = {k: x.to(flat.weights[0].device) for k, x in flat.run_state.items()}
        flat.convert()
