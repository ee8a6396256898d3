"""Turns the containers of a configuration, such as Hydra passes, into lists and dicts."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from samebits.arrays.modules import imported


def resolved(value: Any) -> Any:
    """A value without OmegaConf's containers. It is the same object if it holds none."""
    omegaconf = imported("omegaconf")
    if omegaconf is None:
        return value
    if isinstance(value, omegaconf.Container):
        kind = omegaconf.OmegaConf.get_type(value)
        if kind not in (dict, list, None):  # It was a dataclass, such as a schedule: rebuild it.
            return omegaconf.OmegaConf.to_object(value)
        return _rebuilt(value, resolved)
    if type(value) not in (dict, list, tuple):
        return value
    new = _rebuilt(value, resolved)
    items = [x.values() if isinstance(x, dict) else x for x in (value, new)]
    return value if all(map(operator.is_, *items)) else new


def resolved_group(group: Any) -> Any:
    """`resolved` for a parameter group. A dict is changed in place, as the script may hold it."""
    new = resolved(group)
    if isinstance(new, dict) and type(new.get("params")) is list:  # A config's pairs are lists.
        new["params"] = [tuple(x) if type(x) is list else x for x in new["params"]]
    if isinstance(group, dict):
        group.update(new)
        return group
    return new


def builtin(value: Any) -> Any:
    """A value with only the containers and numbers that `torch.load` opens."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return _rebuilt(value, builtin)


def _rebuilt(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: convert(x) for key, x in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return (tuple if isinstance(value, tuple) else list)(map(convert, value))
    return value
