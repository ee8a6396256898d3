"""Finds the library that an array belongs to."""

from __future__ import annotations

import functools
from typing import Any

import array_api_compat
import numpy as np

from samebits.arrays.library import NUMPY, Library
from samebits.arrays.modules import imported

_by_type: dict[type, Library] = {np.ndarray: NUMPY}


def find_library(value: object) -> Library | None:
    """The library that `value` is an array of, or None. Imports no library that is not loaded."""
    library = _by_type.get(type(value))
    if library is not None:
        return library
    torch, jax = imported("torch"), imported("jax")
    if isinstance(value, np.ndarray | np.generic):
        library = NUMPY
    elif torch is not None and isinstance(value, torch.Tensor):
        from samebits.arrays.torch import TORCH

        library = TORCH
    elif jax is not None and isinstance(value, jax.Array):
        from samebits.arrays.jax import JAX

        library = JAX
    elif hasattr(type(value), "__array_namespace__"):
        library = _standard(array_api_compat.array_namespace(value))
    else:
        return None
    if len(_by_type) < 256:  # Bounded, since a program may keep creating subclasses.
        _by_type[type(value)] = library
    return library


def library_of(value: object, label: str) -> Library:
    """The library of an argument that must be an array."""
    library = find_library(value)
    if library is None:
        raise TypeError(
            f"{label} is a {type(value).__name__}, not an array. "
            "Pass an array of NumPy, torch, JAX or another array API library."
        )
    return library


@functools.cache
def _standard(xp: Any) -> Library:
    return Library(xp.__name__, xp)
