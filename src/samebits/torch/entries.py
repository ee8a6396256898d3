"""Reads the entries of a parameter's state as a script or another run has left them.

A state may hold torch.optim's counts and moments, the remainder of a weight that has since been
cast, and keys that are not ours. Nothing here writes into a tensor or a dict of the optimizer.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from samebits.arrays import dtypes
from samebits.arrays.torch import TORCH
from samebits.graph.kernel import Tracer
from samebits.optim.flat import FlatState
from samebits.optim.moments import MOMENT_STORAGES
from samebits.optim.settings import BoundRecipe, Recipe, StepFlags
from samebits.optim.state import (
    BOOKKEEPING,
    LeafState,
    initial_run_state,
    leaf_specs,
    moment_names,
    spec_of,
)
from samebits.optim.update import fitted
from samebits.optim.weights import REMAINDERS, WEIGHT_STORAGES
from samebits.targets.program import Spec
from samebits.torch import sharding

NO_MOMENTS = frozenset([*BOOKKEEPING, *REMAINDERS])
_AFRESH = "To start afresh, set optimizer.state[p] = {}."


class Wanted(NamedTuple):
    """What a step wants in the state of one weight."""

    specs: dict[str, Spec]
    moments: list[str]
    keys: frozenset[str]
    """Every key that its state could hold under any storage."""


def wanted(flat: FlatState, i: int) -> Wanted:
    """What the present step wants for a weight."""
    return _wanted(flat.recipe(i), flat.run.flags, spec_of(flat.weights[i]))


@functools.lru_cache(maxsize=1024)
def _wanted(recipe: Recipe, flags: StepFlags, weight: Spec) -> Wanted:
    moments = moment_names(recipe, flags)
    return Wanted(leaf_specs(recipe, flags, weight, ""), moments, NO_MOMENTS | _all_keys(moments))


def _keys(moment: str, storage: str) -> tuple[str, ...]:
    key = moment + MOMENT_STORAGES[storage].suffix
    return (key, f"{key}_scale") if storage == "int8" else (key,)


def _all_keys(moments: Iterable[str]) -> set[str]:
    return {key for name in moments for storage in MOMENT_STORAGES for key in _keys(name, storage)}


def _switches(flat: FlatState, i: int) -> dict[str, str]:
    """Maps each moment that one argument, such as `momentum`, turns on or off to that argument."""
    recipe, flags = flat.recipes[flat.choices[i]].recipe.plain(), flat.run.flags
    weight, present = spec_of(flat.weights[i]), set(wanted(flat, i).moments)
    found: dict[str, str] = {}
    for j, (name, kind, value) in enumerate(recipe.form):
        default = recipe.rule.defaults[name]
        if name in recipe.rule.static or not isinstance(default, bool | None):
            continue
        other = "number" if default is None and kind == "fixed" else "fixed"
        flipped = name, other, None if default is None else not value
        changed = dataclasses.replace(
            recipe, form=(*recipe.form[:j], flipped, *recipe.form[j + 1 :])
        )
        with contextlib.suppress(TypeError, ValueError):  # A rule need not take every combination.
            moments = moment_names(fitted(changed, flags, weight, ""), flags)
            found |= dict.fromkeys(present.symmetric_difference(moments), name)
    return found


def fits(flat: FlatState, i: int, keys: Iterable[str] | None = None) -> bool:
    """Whether a state, or its `keys`, have the dtypes, shapes and device that a step needs."""
    state, specs, device = flat.states[i], wanted(flat, i).specs, flat.weights[i].device
    return all(
        isinstance(x := state.get(key), torch.Tensor)
        and (spec_of(x), x.device) == (specs.get(key), device)
        for key in (state.keys() | specs.keys() if keys is None else keys)
    )


def variant(flat: FlatState, chosen: Sequence[int], **changes: Any) -> FlatState:
    """The chosen weights with `changes` to their recipes, and a new run state of the same seed."""
    some, seed = flat.only(chosen), flat.run_state["seed"]
    some.recipes = [
        BoundRecipe(dataclasses.replace(recipe, **changes), numbers)
        for recipe, numbers in (flat.recipes if changes else ())
    ] or flat.recipes
    some.run_state = initial_run_state(flat.run, TORCH, seed.device) | {"seed": seed}
    return some


def take_others(flat: FlatState, i: int) -> dict[Any, Any]:
    """Remove and return the entries that the step does not read, switched-off moments included."""
    state = flat.states[i]
    ours = wanted(flat, i).keys if state else ()
    flat.states[i] = {key: x for key, x in state.items() if key in ours and x is not None}
    return {key: x for key, x in state.items() if key not in ours}


def foreign(flat: FlatState, i: int, others: Mapping[Any, Any]) -> dict[Any, Any]:
    """The entries of `others` that are not ours: all but the rule's switched-off moments."""
    resting = _all_keys(_switches(flat, i)) if others else ()
    return {key: x for key, x in others.items() if key not in resting}


def copied(others: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """Entries with copies of their tensors, of which the floating ones may be cast."""

    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.detach().to(device, dtype if x.is_floating_point() else None, copy=True)

    return tree_map_only(torch.Tensor, copy, others)


def tidy(flat: FlatState, i: int, saved: Container[str] | None = None) -> None:
    """Check our entries in a state, and put them on the weight's device. No storage is converted.

    For a state that is being loaded, `saved` is its saved group, and every entry is copied.
    """
    given, name, state = flat.states[i], flat.names[i], flat.initial_state(i)
    whose = "The" if saved is None else "The saved"

    def take(key: str, like: torch.Tensor, any_float: bool = False) -> None:
        label = f"{whose} {key} of {name!r}"
        value = _checked(label, given[key], like, any_float)
        if value.dtype != like.dtype and not like.is_complex() and key != "grad_sum":
            like = torch.empty_like(like, dtype=value.dtype)
        if saved is not None or _kind(value) != _kind(like):
            sharding.assign(like, value, label)
            value = like
        state[key] = value

    moments, missing = wanted(flat, i).moments, []
    for moment in moments:
        found = [s for s in MOMENT_STORAGES if given.keys() >= set(_keys(moment, s))]
        if not found:
            missing.append(moment)
            continue
        keys, like = _keys(moment, found[0]), state
        if keys[0] not in state:
            like = variant(flat, [i], moments=found[0]).initial_state(0)
            for key in _keys(moment, flat.recipe(i).moments):
                del state[key]
        for key in keys:
            take(key, like[key], any_float=key == moment)

    # torch's SGD keeps no count. Its buffer starts undamped, as ours does at a count of 0.
    has_begun = len(missing) < len(moments)
    count = _count(f"{whose} step of {name!r}", given.get("step", int(has_begun)))
    for moment in missing if has_begun or count else ():
        switch = _switches(flat, i).get(moment)
        if switch is None or (saved is not None and switch not in saved):
            raise ValueError(
                f"{whose} state of {name!r} has no moment {moment!r}. It was made by another rule, "
                f"or the moment was deleted. To reset one, assign zeros to it. {_AFRESH}"
            )
    state["step"].fill_(count if has_begun or not missing else 0)

    for key in ("identity", "grad_sum", "grad_count"):
        if key in given and key in state:
            take(key, state[key], any_float=key == "grad_sum")
    if "grad_count" not in state and int(given.get("grad_count", 0)):
        raise ValueError(
            f"{name!r} has accumulated gradients, but accumulate is now 1. Set it back until the "
            "window has closed."
        )

    state = without_remainder(state)
    for key in [key for key in REMAINDERS if key in given][:1]:
        if not halves_with(key, given[key]):
            raise ValueError(
                f"{whose} {key} of {name!r} is {_shown(given[key])}, which no storage keeps. It "
                "must not be cast. Delete it, to go on from the visible weight."
            )
        take(key, torch.empty_like(flat.weights[i].detach(), dtype=given[key].dtype))
    flat.states[i] = state


def without_remainder(state: LeafState) -> LeafState:
    """A state without its remainder."""
    return {key: x for key, x in state.items() if key not in REMAINDERS}


def halves_with(key: str, remainder: Any) -> list[torch.dtype]:
    """The weight dtypes, bfloat16 first, whose remainder under `key` has the dtype of this one."""
    found = spec_of(remainder).dtype if torch.is_tensor(remainder) else None
    halves = ("bfloat16", "float16")
    return [getattr(torch, half) for half in halves if _remainder_dtype(key, half) == found]


@functools.cache
def _remainder_dtype(key: str, half: str) -> str:
    t = Tracer()
    t.write("master", WEIGHT_STORAGES[REMAINDERS[key]].read(t, half))
    return next(node.dtype for node in t.kernel().inputs if node.attr == key)


def _kind(x: torch.Tensor) -> tuple[Any, ...]:
    return x.dtype, x.device, sharding.is_distributed(x)


def _shown(value: Any) -> str:
    return str(spec_of(value)) if torch.is_tensor(value) else f"a {type(value).__name__}"


def _checked(label: str, value: Any, like: torch.Tensor, any_float: bool) -> torch.Tensor:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        value = value if torch.is_tensor(value) else torch.tensor(value)
    if isinstance(value, torch.Tensor) and value.shape == like.shape:
        is_float = dtypes.real(spec_of(value).dtype) in dtypes.FLOATS
        is_alike = any_float and is_float and value.is_complex() == like.is_complex()
        if is_alike or value.dtype == like.dtype:
            return value
    raise ValueError(
        f"{label} is {_shown(value)}, but should be {spec_of(like)}. The state belongs to another "
        "model, or has been cast or resized in part. Read moments with optimizer.moments(p), and "
        f"prune or append rows with optimizer.resize_rows(p). {_AFRESH}"
    )


def _count(label: str, value: Any) -> int:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if not isinstance(value, str) and float(value).is_integer() and 0 <= float(value) < 2**31:
            return int(value)
    raise ValueError(f"{label} is {value!r}, which is not a count. Make it an integer from 0 up.")
