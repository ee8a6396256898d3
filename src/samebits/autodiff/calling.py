"""Runs a call so that its library can differentiate, batch and compile it."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from samebits.arrays.library import Array, Library
from samebits.autodiff.call import Call


@functools.cache
def runner(library: Library) -> Callable[[Call, Sequence[Any]], Sequence[Array]]:
    """A function that returns a call's results. Hints may follow them."""
    if library.name in ("torch", "JAX"):
        return importlib.import_module(f"{__package__}.{library.name.lower()}").run  # type: ignore[no-any-return]
    return Call.run
