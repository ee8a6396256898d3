"""Parameter groups as the home of an optimizer's arguments.

Only `state` and `param_groups` survive pickling and `torch.distributed.checkpoint`, and
`torch.load` accepts only tensors and built-in types. So every option lives in the groups, as
plain data, and so do the scalars of the run.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

from samebits import schedules
from samebits.arrays import arguments, dtypes
from samebits.arrays.arguments import NOT_NEGATIVE
from samebits.graph.numerics import Numerics
from samebits.optim import rates, settings
from samebits.optim.flat import FlatState
from samebits.optim.loss_scale import LossScale
from samebits.optim.names import bare_in_groups
from samebits.optim.rule import Rule
from samebits.optim.settings import BoundRecipe
from samebits.optim.state import LeafState
from samebits.schedules import Schedule
from samebits.torch import configs, sharded

Group: TypeAlias = dict[str, Any]

FORMAT = 1
FORMAT_KEY = "samebits_format"
RUN_STATE = "run_state"
"""The key of the run's scalars. Every group holds the same dict of them."""

FIRST_LR = "first_lr"
"""The key of the rate with which a group was made."""

SCHEDULE = "schedule"
"""The key of a group's schedule, as JSON. Under `ScheduleLR` it may hold the last rate written."""

SWITCHES = {
    "release_gradients": False,
    "foreach": None,
    "fused": None,
    "capturable": False,
    "differentiable": False,
}
"""What the torch form takes beside the arguments of the functional one."""

OWN_KEYS = (FORMAT_KEY, RUN_STATE, FIRST_LR, SCHEDULE, "release_gradients")
"""Beside the options, what our groups hold and torch's do not."""

_CLASSES = {"loss_scale": LossScale, "numerics": Numerics}


def to_plain(values: Mapping[str, Any]) -> Group:
    """Arguments with our own classes turned into plain data.

    A schedule goes to the key "schedule", and "lr" becomes its peak. The rate is the schedule's
    times `lr / peak`, so whatever lowers "lr", such as a plateau, lowers the whole schedule.
    """
    plain = {key: x if key == "params" else configs.resolved(x) for key, x in values.items()}
    for name, kind in _CLASSES.items():
        if isinstance(plain.get(name), Mapping):
            plain[name] = kind(**plain[name])
        if isinstance(plain.get(name), kind):
            plain[name] = dataclasses.asdict(plain[name])
    if isinstance(lr := plain.get("lr"), Schedule):
        plain |= {"lr": lr.peak or 1.0, SCHEDULE: json.dumps(lr.to_config())}
    elif "lr" in plain:
        plain.setdefault(SCHEDULE, None)
    if isinstance(overrides := plain.get("overrides"), Mapping):
        plain["overrides"] = {k: _plain_override(x) for k, x in overrides.items()}
    return plain


def to_saved(rule: Rule, group: Group) -> Group:
    """A group with our arguments as built-in types, so that `torch.load` will accept it."""
    ours = {*rule.defaults, *settings.DEFAULTS, *SWITCHES, "initial_lr"}
    return {key: configs.builtin(x) if key in ours else x for key, x in to_plain(group).items()}


def _plain_override(changes: Any) -> Any:
    if not isinstance(changes, Mapping):
        return changes
    return {k: x.to_config() if isinstance(x, Schedule) else x for k, x in changes.items()}


@functools.lru_cache(maxsize=64)
def _schedule(config: str) -> Schedule:
    return schedules.from_config(json.loads(config))


def schedule_of(group: Group) -> Schedule | None:
    """The schedule that a group was given as its `lr`."""
    config = group.get(SCHEDULE)
    return _schedule(config) if isinstance(config, str) else None


def overrides_lr(group: Group) -> bool:
    """Whether some leaves of one of our groups have a rate of their own."""
    return FORMAT_KEY in group and any("lr" in x for x in (group["overrides"] or {}).values())


def leaf_arguments(group: Group) -> Group:
    """A group with its schedules as the functional form takes them."""
    changed: Group = {}
    if isinstance(overrides := group["overrides"], Mapping):
        changed["overrides"] = {k: _revived_override(x, group) for k, x in overrides.items()}
    if schedule := schedule_of(group):
        changed["lr"] = _following(group, schedule, schedule.peak or 1.0)
    return group | changed if changed else group


def _following(group: Group, rate: Any, base: float) -> Any:
    """`rate`, a number or a schedule, times `group["lr"] / base`.

    `ScheduleLR` must act like a schedule given as `lr`, so the rate that it last wrote replaces
    `base`. Then `rate` changes only if something else lowers the group's "lr" further.
    """
    if isinstance(rate, Schedule):
        return settings.Scaled(rate, _following(group, 1.0, base))
    now, rate = (arguments.hyperparameter("lr", x, NOT_NEGATIVE) for x in (group["lr"], rate))
    if isinstance(now, float) and not isinstance(rate, float):
        now = rate.new_full((), now, dtype=torch.float64)
    written = group[SCHEDULE] if isinstance(group[SCHEDULE], float) else math.nan
    return rates.in_proportion(rate, now, base, peak=written, compiled=group["compiled"])


def _revived_override(changes: Any, group: Group) -> Any:
    """An override's own rate changes in proportion to the group's, which schedulers write."""
    if not isinstance(changes, Mapping) or "lr" not in changes:
        return changes
    lr, base = changes["lr"], group.get(FIRST_LR, 1.0)
    if not base:
        raise ValueError(
            "overrides sets an lr, which is scaled in proportion to the group's, but the group's "
            "lr starts at 0. Give the group a rate above 0, or use parameter groups."
        )
    lr = _schedule(json.dumps(configs.builtin(lr))) if isinstance(lr, Mapping) else lr
    return {**changes, "lr": _following(group, lr, base)}


@functools.lru_cache(maxsize=64)
def _revive(name: str, fields: tuple[tuple[str, Any], ...]) -> Any:
    return _CLASSES[name](**dict(fields))


def run_arguments(groups: Sequence[Group]) -> dict[str, Any]:
    """The options that all groups must share."""
    values = {name: groups[0][name] for name in settings.RUN_OPTIONS}
    for (i, group), (name, value) in itertools.product(enumerate(groups[1:], 1), values.items()):
        if group[name] is not value and group[name] != value:
            raise ValueError(
                f"{name} is {group[name]!r} in parameter group {i} but {value!r} in group 0. It "
                "holds for the whole optimizer: pass it to the constructor."
            )
    for name in _CLASSES:
        if isinstance(values[name], Mapping):
            values[name] = _revive(name, tuple(values[name].items()))
    return values


def check_group(rule: Rule, group: Group) -> None:
    """Raise if a group holds a bad argument."""
    if arguments.flag("differentiable", group.get("differentiable", False)):
        raise ValueError(
            "differentiable=True is not supported, since autograd cannot see into a fused step. "
            "Use torch.optim for that, or samebits.optax under jax.grad."
        )
    settings.bind_recipe(rule, leaf_arguments(group))
    settings.check_overrides(rule, leaf_arguments(group))


def check_shapes(rule: Rule, groups: Sequence[Group], first: int) -> None:
    """Raise if the rule cannot take the shape of a parameter in the groups from `first` on."""
    names = iter(names_of(groups)[sum(len(group["params"]) for group in groups[:first]) :])
    weights = [p for group in groups[first:] for p in group["params"]]
    named = [x | {"param_names": [next(names) for _ in x["params"]]} for x in groups[first:]]
    flat = flatten(rule, named, weights, [], {})
    for i, p in enumerate(weights):  # An integer one may be frozen; a lazy one has no shape yet.
        if dtypes.name_of(p.dtype) in dtypes.FLOATS and not torch.nn.parameter.is_lazy(p):
            flat.recipe(i)


def names_of(groups: Sequence[Group]) -> tuple[str, ...]:
    """The parameters' names if they were given any, else their positions."""
    if "param_names" in groups[0]:
        return tuple(itertools.chain.from_iterable(group["param_names"] for group in groups))
    return _positions(sum(len(group["params"]) for group in groups))


def bare_names_of(groups: Sequence[Group]) -> tuple[str, ...]:
    """The names without a wrapper's prefix. A group made for one early step has "bare_names"."""
    if "param_names" not in groups[0]:
        return names_of(groups)
    return groups[0].get("bare_names") or bare_in_groups(
        tuple(tuple(group["param_names"]) for group in groups)
    )


def require_matches(groups: Sequence[Group]) -> None:
    """Raise ValueError for a pattern that matches no name in the groups that have it."""
    owners = [group["overrides"] or () for group in groups for _ in group["params"]]
    for pattern in dict.fromkeys(itertools.chain.from_iterable(owners)):
        reach = [pattern in overrides for overrides in owners]
        names = [
            list(itertools.compress(x, reach)) for x in (names_of(groups), bare_names_of(groups))
        ]
        settings.require_matches([pattern], *names)


@functools.lru_cache(maxsize=16)
def _positions(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def flatten(
    rule: Rule,
    groups: Sequence[Group],
    weights: list[torch.Tensor],
    states: list[LeafState],
    run_state: dict[str, torch.Tensor],
) -> FlatState:
    """The groups' weights and states, under the arguments that the groups hold at present."""
    names, bare_names = names_of(groups), bare_names_of(groups)
    recipes, choices = list[BoundRecipe](), list[int]()
    for group in map(leaf_arguments, groups):
        own = slice(len(choices), len(choices) + len(group["params"]))
        found, picks = settings.choose(rule, group, names[own], bare_names[own])
        choices += map(len(recipes).__add__, picks) if recipes else picks
        recipes += found
    run, kind = settings.run_options(run_arguments(groups)), sharded.flat_type(weights)
    return kind(run, recipes, choices, names, bare_names, weights, states, run_state)


def require_format(version: int, newest: int) -> None:
    """Raise ValueError for a saved state that a later release has written."""
    if version > newest:
        raise ValueError(f"The state has format {version}, newer than {newest}. Upgrade samebits.")
