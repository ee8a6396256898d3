"""Turns a saved `state_dict`, ours or torch.optim's, into groups and states ready for use."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from samebits.arrays.torch import TORCH
from samebits.optim import callers
from samebits.optim.flat import FlatState
from samebits.optim.rule import Rule
from samebits.optim.settings import DEFAULTS
from samebits.optim.state import RUN_SPECS, initial_run_state, spec_of
from samebits.optim.weights import REMAINDERS
from samebits.torch import configs, entries, mending, release
from samebits.torch import groups as grouping
from samebits.torch.groups import FORMAT, FORMAT_KEY, RUN_STATE, Group


def restore(
    rule: Rule, live: Sequence[Group], saved: Mapping[str, Any]
) -> tuple[list[Group], dict[Any, Any]]:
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
    grouping.require_format(version or FORMAT, FORMAT)
    # What torch.optim's groups lack, such as the storages, stays as this optimizer has it.
    pairs = zip(live, saved["param_groups"], strict=True)
    groups = [{**grouping.to_plain(ours), **configs.resolved(theirs)} for ours, theirs in pairs]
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
    flat.run_state = _saved_run(groups[0][RUN_STATE]) if version else _adopted_run(flat)
    owners = [group for group in saved["param_groups"] for _ in group["params"]]
    loaded = _copied(flat, [owners[i] for i in held])
    if version is None and held:
        counts = [int(state["step"]) for state in flat.states if state]
        flat.run_state["step"].fill_(max(counts, default=0))
    for group in groups:
        group[RUN_STATE] = flat.run_state
    _warn_of_replaced(live, groups)
    known = set(keys)
    unowned = {key: x for key, x in saved["state"].items() if key not in known}
    return groups, unowned | {keys[i]: state for i, state in zip(held, loaded, strict=True)}


def _warn_of_replaced(live: Sequence[Group], loaded: Sequence[Group]) -> None:
    """Saved options win, as in torch. Warn where they replace one that is not at its default."""

    def options(group: Group) -> Group:
        names = [name for name in DEFAULTS if name != "compiled"]  # That changes no bit.
        return {name: group[name] for name in names} | {"lr": grouping.schedule_of(group)}

    unset, replaced = options(grouping.to_plain(DEFAULTS)), dict[str, str]()
    for ours, theirs in zip(
        map(options, map(grouping.to_plain, live)), map(options, loaded), strict=True
    ):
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
    """An option as JSON data, so that a list equals a tuple, and a tensor the number in it."""
    return json.loads(json.dumps(option, default=lambda x: getattr(x, "item", x.__repr__)()))


def _saved_run(saved: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    found = {k: spec_of(x) if torch.is_tensor(x) else type(x).__name__ for k, x in saved.items()}
    if found != RUN_SPECS:
        shown = [", ".join(f"{k}: {x}" for k, x in side.items()) for side in (found, RUN_SPECS)]
        raise ValueError(
            f"The saved state of the run is ({shown[0]}), but should be ({shown[1]}). Load it as "
            "it was saved, without a cast."
        )
    for name, scalar in saved.items():
        TORCH.require(scalar, f"The saved {name} of the run")
    return {name: saved[name].clone() for name in RUN_SPECS}


def _adopted_run(flat: FlatState) -> dict[str, torch.Tensor]:
    """torch.optim keeps nothing for the run, and its SGD counts no steps."""
    is_scheduled = any(recipe.schedule for recipe, _ in flat.recipes)
    for state in flat.states:
        if is_scheduled and "step" not in state:
            raise ValueError(
                "The saved state has no count of steps, so the schedule given as lr would start "
                "again. Pass a number as lr, and use ScheduleLR with last_epoch."
            )
        if "momentum_buffer" in state:
            state.setdefault("step", 1)
    return initial_run_state(flat.run, TORCH)


def _copied(flat: FlatState, saved_groups: Sequence[Group]) -> list[dict[Any, Any]]:
    """Copies of the saved states on their weights' devices, in their recipes' storages.

    The weights may be loaded or cast later, so a remainder that does not fit is kept as it is, for
    the next step to mend.
    """
    rests = []
    for weight in flat.weights[:1]:
        flat.run_state = {k: x.to(weight.device) for k, x in flat.run_state.items()}
    for i, weight in enumerate(flat.weights):
        others = entries.take_others(flat, i)
        foreign = entries.foreign(flat, i, others)  # Those follow the weight's dtype, as in torch.
        dtype = weight.dtype if weight.is_floating_point() else None
        rest = entries.copied(others, weight.device) | entries.copied(foreign, weight.device, dtype)
        if flat.states[i]:
            entries.tidy(flat, i, saved_groups[i])
        rests.append(rest | mending.take_stray_remainder(flat, i))
    mending.pack(flat, [i for i, state in enumerate(flat.states) if state])
    return [
        (entries.without_remainder(state) if rest.keys() & REMAINDERS else state) | rest
        for state, rest in zip(flat.states, rests, strict=True)
    ]
