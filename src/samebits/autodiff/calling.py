"""Runs a function so that its library can differentiate and compile it."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from samebits.arrays.finding import find_library, library_of
from samebits.arrays.library import NUMPY, Array, Library, under_dynamo
from samebits.autodiff.function import INDICES, Function, make


def call(plain: tuple[Any, ...], arrays: list[Any], numbers: list[Any]) -> Sequence[Array]:
    """The results of the task that `make(*plain)` gives."""
    if under_dynamo():
        from samebits.autodiff import torch

        return torch.trace(plain, arrays, numbers)
    function = make(*plain)
    library = find_library(arrays[0]) or library_of(arrays[0], function.slots[0])
    for i in range(1, len(arrays)):
        if find_library(arrays[i]) is not library:
            arrays[i] = _adopt(library, arrays[0], arrays[i], function.slots[i])
    return _runner(library)(library, function, arrays, numbers)


def _adopt(library: Library, first: Array, value: Any, name: str) -> Array:
    """Labels, lengths and masks may be Python's or NumPy's, whatever the library of the rest."""
    if name in INDICES and find_library(value) in (None, NUMPY):
        NUMPY.require(value, name)
        host = np.asarray(value)
        if host.dtype.kind in "iu":  # JAX may have no int64. What does not fit is out of range.
            if (host.astype(np.int32) != host).any():
                raise ValueError(f"{name} holds {max(host.flat, key=abs)}, which is out of range.")
            host = host.astype(np.int32)
        if host.dtype.kind in "biuf":
            host = host.astype(np.float32) if host.dtype.kind == "f" else host
            return library.from_numpy(host, library.device(first))
    other = library_of(value, name)
    raise TypeError(f"{name} is an array of {other.name}. Convert it to {library.name}.")


@functools.cache
def _runner(library: Library) -> Callable[..., Sequence[Array]]:
    if library.name in ("torch", "JAX"):
        return importlib.import_module(f"{__package__}.{library.name.lower()}").run  # type: ignore[no-any-return]
    return _run


def _run(library: Library, function: Function, arrays: list[Array], numbers: list[Any]) -> Any:
    return function.run(*function.admitted(library, arrays, numbers))
