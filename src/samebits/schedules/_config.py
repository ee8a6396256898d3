"""Schedules from the mappings that JSON and YAML loaders deliver."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from samebits.arrays import arguments
from samebits.schedules import _makers
from samebits.schedules._schedule import Schedule

_MAKERS: dict[str, Callable[..., Schedule]] = {
    "exp": _makers.exponential,
    "exponential": _makers.exponential,
    "cosine": _makers.cosine,
    "wsd": _makers.wsd,
    "linear": _makers.linear,
    "constant": _makers.constant,
    "join": _makers.join,
}
_COUNTS = ("num_steps", "stop_steps", "warmup_steps", "decay_steps", "boundaries")
_CHOICES = ("type", "decay_type", "scale_by_worker", "smooth")
_TRUTHS = {"true": True, "false": False}


def from_config(config: Mapping[str, Any], num_steps: int | None = None) -> Schedule:
    """A schedule from a mapping, such as the `learning_rate` block of a DeePMD-kit input.

    `type` names the schedule, "exp" by default, and the other keys are its arguments. A number may
    be a string ("1e-3") and a count a whole float (1e6). `stop_steps` stands for `num_steps`. Keys
    that begin with an underscore are comments, and a null value is ignored. A word such as
    the type may be in any letter case.

    An exponential schedule may lack `stop_lr`, as old inputs do. With a `decay_rate` it then has no
    floor. Without one it ends at 5e-8, with a warning.

    Args:
        config: The mapping.
        num_steps: The length of the schedule, where the mapping does not give it.
    """
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a mapping, got {config!r}.")
    given = {k: x for k, x in config.items() if x is not None and not str(k).startswith("_")}
    given |= {k: x.strip().lower() for k in _CHOICES if isinstance(x := given.get(k), str)}
    kind = given.pop("type", "exp")
    if not isinstance(kind, str) or kind not in _MAKERS:
        raise ValueError(
            f"There is no schedule of type {kind!r}. {arguments.suggestion(kind, _MAKERS)}"
        )
    if given.pop("scale_by_worker", "none") != "none":
        raise ValueError(
            "scale_by_worker is not applied, since a schedule knows of no workers. Multiply the "
            "rates as you intend, and remove the key."
        )
    parameters = dict(inspect.signature(_MAKERS[kind]).parameters)
    known = [*parameters, "type"]
    if parameters.pop("phases", None):
        known = [*parameters, *_makers.Phases.__annotations__, "stop_steps", "type"]
    for key in given:
        if key not in known:
            hint = arguments.suggestion(key, known)
            raise ValueError(f"A schedule of type {kind!r} has no key {key!r}. {hint}")

    values = {key: _read(key, value) for key, value in given.items()}
    lengths: dict[str, Any] = {
        key: values.pop(key) for key in ("num_steps", "stop_steps") if key in values
    }
    if num_steps is not None and "num_steps" in parameters:
        lengths["the argument num_steps"] = _read("num_steps", num_steps)
    for length in lengths.values():
        if values.setdefault("num_steps", length) != length:
            found = " and ".join(f"{key} is {value}" for key, value in lengths.items())
            raise ValueError(f"The schedule's length is given twice: {found}. Keep one.")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in values:
            beside = ", or pass num_steps= beside the mapping" * (name == "num_steps")
            raise ValueError(f"A schedule of type {kind!r} needs the key {name!r}. Add it{beside}.")
    if _MAKERS[kind] is _makers.exponential and not values.keys() & {"stop_lr", "stop_lr_ratio"}:
        values["stop_lr"] = _implied_stop(values)
    return _MAKERS[kind](**values)


def _implied_stop(values: Mapping[str, Any]) -> float:
    if "decay_rate" in values:  # DeePMD-kit's floor is then the curve's own end, as good as none.
        return 0.0
    warnings.warn(
        "The schedule has no stop_lr, so 5e-8 is used, as in DeePMD-kit 1. From version 2 on, "
        "`dp train` fills in 1e-8 or demands the key. Add stop_lr to choose.",
        stacklevel=3,
    )
    return 5e-8


def _read(key: str, value: Any) -> Any:
    """Convert a value to the type that its key takes, where that is unambiguous."""
    if key in ("schedules", "boundaries") and isinstance(value, list | tuple):
        return [from_config(x) if key == "schedules" else _read(key, x) for x in value]
    if isinstance(value, str) and key == "smooth":
        return _TRUTHS.get(value, value)
    if isinstance(value, str) and key not in ("decay_type", "schedules"):
        try:
            value = float(value)
        except ValueError:
            raise ValueError(
                f"{key} must be a number such as 1e-3 or 5000, got {value!r}."
            ) from None
    if key in _COUNTS and isinstance(value, float):
        if not value.is_integer():
            raise ValueError(f"{key} must be a whole number of steps, got {value!r}.")
        return int(value)
    return value
