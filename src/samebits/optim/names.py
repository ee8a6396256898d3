"""The names of parameters, without what torch's wrappers add to them."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_PARALLEL = "module."


@functools.lru_cache(maxsize=256)
def bare(names: tuple[str, ...], may_be_parallel: bool = True) -> tuple[str, ...]:
    """The names without wrappers' prefixes. DDP's "module." goes only if every name has it."""
    names = tuple(_WRAPPERS.sub("", name) for name in names)
    while may_be_parallel and names and all(name.startswith(_PARALLEL) for name in names):
        names = tuple(name.removeprefix(_PARALLEL) for name in names)
    return names


def bare_in_tree(params: object, names: tuple[str, ...]) -> tuple[str, ...]:
    """The bare names of a tree. Only in a flat dict, as torch makes, can "module." be DDP's."""
    return bare(names, isinstance(params, Mapping) and "module" not in params)


@functools.lru_cache(maxsize=64)
def bare_in_groups(groups: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
    """The bare names of groups. Later groups are not looked at, so adding one renames nothing."""
    seen, found = tuple[str, ...](), tuple[str, ...]()
    for names in groups:
        seen += names
        found += bare(seen)[len(found) :]
    return found
