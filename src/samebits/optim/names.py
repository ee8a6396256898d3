"""The names of parameters, without what torch's wrappers add to them."""

from __future__ import annotations

import functools
import re

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_PARALLEL = "module."


@functools.lru_cache(maxsize=256)
def bare(names: tuple[str, ...]) -> tuple[str, ...]:
    """The names that the model itself gives. DDP's prefix counts as one only if all have it."""
    names = tuple(_WRAPPERS.sub("", name) for name in names)
    while names and all(name.startswith(_PARALLEL) for name in names):
        names = tuple(name.removeprefix(_PARALLEL) for name in names)
    return names
