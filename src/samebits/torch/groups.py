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
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from samebits import schedules
from samebits.arrays import arguments
from samebits.graph.numerics import Numerics
from samebits.optim import settings
from samebits.optim.loss_scale import LossScale
from samebits.optim.rule import Rule
from samebits.optim.settings import Run, Settings
from samebits.schedules import Schedule

Group: TypeAlias = dict[str, Any]

FORMAT = 1
FORMAT_KEY = "samebits_format"
RUN_STATE = "run_state"
"""The key of the run's scalars. Every group holds the same dict of them."""

FIRST_LR = "first_lr"
"""The key of the rate with which a group was made."""

SWITCHES = {
    "release_gradients": False,
    "foreach": None,
    "fused": None,
    "capturable": False,
    "differentiable": False,
}
"""What the torch form takes beside the arguments of the functional one."""

OWN_KEYS = (FORMAT_KEY, RUN_STATE, FIRST_LR, "schedule", "release_gradients")
"""Beside the options, what our groups hold and torch's do not."""

_CLASSES = {"loss_scale": LossScale, "numerics": Numerics}


def to_plain(values: Mapping[str, Any]) -> Group:
    """Arguments with our own classes turned into plain data.

    A schedule goes to the key "schedule", and "lr" becomes its peak. The rate is the schedule's
    times `lr / peak`, so whatever lowers "lr", a plateau for one, lowers the whole schedule.
    """
    plain = dict(values)
    for name, kind in _CLASSES.items():
        if isinstance(plain.get(name), kind):
            plain[name] = dataclasses.asdict(plain[name])
    if isinstance(lr := plain.get("lr"), Schedule):
        plain |= {"lr": lr.peak or 1.0, "schedule": json.dumps(lr.to_config())}
    elif "lr" in plain:
        plain.setdefault("schedule", None)
    if isinstance(overrides := plain.get("overrides"), Mapping):
        plain["overrides"] = {k: _plain_override(x) for k, x in overrides.items()}
    return plain


def _plain_override(changes: Any) -> Any:
    if not isinstance(changes, Mapping):
        return changes
    return {k: x.to_config() if isinstance(x, Schedule) else x for k, x in changes.items()}


@functools.lru_cache(maxsize=64)
def _schedule(config: str) -> Schedule:
    return schedules.from_config(json.loads(config))


def leaf_arguments(group: Group) -> Group:
    """A group with its schedules as the functional form takes them."""
    lr = group["lr"]
    if isinstance(overrides := group["overrides"], dict):
        group = group | {
            "overrides": {k: _revived_override(x, group) for k, x in overrides.items()}
        }
    if group["schedule"]:
        schedule = _schedule(group["schedule"])
        group = group | {"lr": settings.Scaled(schedule, _ratio(lr, schedule.peak or 1.0))}
    return group


def _ratio(lr: Any, base: float) -> Any:
    return arguments.hyperparameter("lr", lr, arguments.NOT_NEGATIVE) / base


def _revived_override(changes: Any, group: Group) -> Any:
    """An override's own rate changes in proportion to the group's, which schedulers write."""
    if not isinstance(changes, dict) or "lr" not in changes:
        return changes
    lr, base = changes["lr"], group.get(FIRST_LR, 1.0)
    if not base:
        raise ValueError(
            "overrides sets an lr, which schedulers would scale with the group's. But that starts "
            "at 0. Give the group a rate above 0, or use parameter groups."
        )
    factor = _ratio(group["lr"], base)
    if isinstance(lr, dict):
        return changes | {"lr": settings.Scaled(_schedule(json.dumps(lr)), factor)}
    return changes | {"lr": arguments.hyperparameter("lr", lr, arguments.NOT_NEGATIVE) * factor}


@functools.lru_cache(maxsize=64)
def _revive(name: str, fields: tuple[tuple[str, Any], ...]) -> Any:
    return _CLASSES[name](**dict(fields))


def run_arguments(groups: Sequence[Group]) -> dict[str, Any]:
    """The options that all groups must share."""
    values = {name: groups[0][name] for name in settings.RUN_OPTIONS}
    for (i, group), (name, value) in itertools.product(enumerate(groups), values.items()):
        if group[name] is not value and group[name] != value:
            raise ValueError(
                f"{name} is {group[name]!r} in parameter group {i} but {value!r} in group 0. It "
                "holds for the whole optimizer: pass it to the constructor."
            )
    for name in _CLASSES:
        if isinstance(values[name], dict):
            values[name] = _revive(name, tuple(values[name].items()))
    return values


def check_group(rule: Rule, group: Group) -> None:
    """Raise if a group holds a bad argument."""
    if arguments.flag("differentiable", group.get("differentiable", False)):
        raise ValueError(
            "differentiable=True is not supported, since autograd cannot see into a fused step. "
            "Use torch.optim for that, or samebits.optax under jax.grad."
        )
    settings.leaf_settings(rule, leaf_arguments(group))
    settings.check_overrides(rule, leaf_arguments(group))


def is_traceable(group: Group) -> bool:
    """Whether a compiled graph can hold the group's step, which hooks and collectives forbid."""
    return not group["release_gradients"] and not any(
        hasattr(p, "placements") for p in group["params"]
    )


def names_of(groups: Sequence[Group]) -> tuple[str, ...]:
    """The parameters' names if they were given any, else their positions."""
    if "param_names" in groups[0]:
        return tuple(itertools.chain.from_iterable(group["param_names"] for group in groups))
    return _positions(sum(len(group["params"]) for group in groups))


@functools.lru_cache(maxsize=16)
def _positions(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def read(
    rule: Rule, groups: Sequence[Group]
) -> tuple[Run, list[Settings], tuple[str, ...], list[int]]:
    """The run's options, the settings in use, and each parameter's name and choice of them."""
    names, found, choices = names_of(groups), list[Settings](), list[int]()
    for group in map(leaf_arguments, groups):
        count = len(group["params"])
        if not group["overrides"]:
            choices += [len(found)] * count
            found.append(settings.leaf_settings(rule, group))
            continue
        own = names[len(choices) : len(choices) + count]
        kinds, picks = settings.classify(tuple(group["overrides"]), own)
        choices += [len(found) + pick for pick in picks]
        found += [settings.overridden(rule, group, patterns) for patterns in kinds]
    return settings.run_settings(run_arguments(groups)), found, names, choices
