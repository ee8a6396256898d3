"""What functions require of their arguments."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from samebits.arrays import arguments, dtypes
from samebits.arrays.finding import find_library, library_of
from samebits.arrays.library import NUMPY, Array, Library, Shape, under_dynamo
from samebits.arrays.modules import imported
from samebits.autodiff.tape import untracked
from samebits.targets.program import Spec

MOST_POSITIONS = 2**31 - 64
"""An int32 holds this many, and those of a last vector that reaches past them."""


def adopt(arrays: dict[str, Any], indices: Collection[str]) -> Library:
    """The library of a call. Raises TypeError for an array of another library.

    Converts in `arrays` the `indices` that are Python's or NumPy's, and for JAX any NumPy array.
    """
    name, first = next(iter(arrays.items()))
    library = find_library(first) or _refuse(name, first)
    for name, x in arrays.items():
        if (other := find_library(x)) is library:
            continue
        if library is NUMPY and other and other.name == "JAX":
            adopted = {name: x, **arrays}
            adopt(adopted, indices)
            arrays.update(adopted)
            return other
        if name in indices and other in (None, NUMPY):
            host = _on_host(name, x, library.widest_float(first))
            arrays[name] = library.from_numpy(host, library.device(first))
        elif other is NUMPY and library.name == "JAX":  # As JAX's own functions do.
            arrays[name] = library.from_numpy(NUMPY.to_numpy(x))
        else:
            raise TypeError(
                f"{name} is an array of {(other or _refuse(name, x)).name}, but "
                f"{next(iter(arrays))} is one of {library.name}. Convert them to one library."
            )
    return library


def _refuse(name: str, value: Any) -> Library:
    if isinstance(value, int | float | tuple):
        raise TypeError(
            f"{name} is a {type(value).__name__}, not an array. Only arrays go by position; "
            "numbers and flags go by keywords that follow a `*`."
        )
    return library_of(value, name)


def beside(first: Any, name: str, indices: Any) -> Array:
    """`indices` in the library of `first`, as `adopt` converts them, but traceable by Dynamo."""
    if under_dynamo():
        return imported("torch").as_tensor(indices, device=first.device)
    arrays = {"The first array": untracked(first), name: indices}
    adopt(arrays, [name])
    return arrays[name]


def _on_host(name: str, value: Any, widest_float: str) -> Array:
    NUMPY.require(value, name)
    host = np.asarray(value, np.int32 if isinstance(value, list) and not value else None)
    if host.dtype.kind in "iu":  # JAX may have no int64. What does not fit is out of range.
        if (host.astype(np.int32) != host).any():
            raise ValueError(f"{name} holds {max(host.flat, key=abs)}, which is out of range.")
        return host.astype(np.int32)
    if host.dtype.kind not in "bf" and dtypes.name_of(host.dtype) != "bfloat16":
        raise TypeError(
            f"{name} is a {type(value).__name__} of {host.dtype}. Pass integers or bools."
        )
    dtype = widest_float if host.itemsize > 4 else host.dtype.newbyteorder("=")
    return host.astype(dtype, copy=False)


def number(library: Library, name: str, value: Any, limits: arguments.Interval | None) -> Any:
    """A keyword's number as a float, or as it is if it cannot be read or autodiff follows it."""
    if type(value) is not float and library.is_followed(value):
        return value
    return (
        arguments.hyperparameter(name, value, limits) if limits else arguments.scalar(name, value)
    )


def result_dtype(specs: Mapping[str, Spec], indices: Collection[str], dtype: Any) -> Any:
    """The dtype of the results. Raises if an array has a dtype that no formula can take."""
    for i, (name, spec) in enumerate(specs.items()):
        if i == 0 and spec.dtype == "bool" and len(specs) > 1 and name not in indices:
            raise TypeError(f"{name} has dtype bool, but the first array must hold floats.")
        if (i == 0 and name not in indices) or spec.dtype not in ("bool", *dtypes.INTEGERS):
            require_float(name, spec)
    for each in dtype if isinstance(dtype, tuple) else [dtype or "float32"]:
        arguments.choice("dtype", each, dtypes.FLOATS)
    return dtype or next(iter(specs.values())).dtype


def require_float(name: str, spec: Spec) -> None:
    """Raise TypeError unless an array holds real floating-point numbers."""
    if spec.dtype not in dtypes.FLOATS:
        raise TypeError(f"{name} has dtype {spec.dtype}. Convert it to {', '.join(dtypes.FLOATS)}.")


def require_integer(name: str, spec: Spec, remedy: str = "Pass integers.") -> None:
    """Raise TypeError unless an array holds integers."""
    if spec.dtype not in dtypes.INTEGERS:
        raise TypeError(f"{name} has dtype {spec.dtype}. {remedy}")


def unless(name: str, number: Any, default: float) -> Any:
    """`number`, or None if it is `default`, so that the formula skips work that changes no bit."""
    if type(number) is float and number == default:  # Dynamo must branch here.
        return None
    return arguments.scalar(name, None) if number is None else number


def either(name: str, value: Any, unset: Any, alias: str, other: Any) -> Any:
    """`value`, or `other` if the caller used torch's name `alias`. Raises if both were given."""
    if other is not None and value is not unset:
        raise TypeError(f"{alias} is another name for {name}. Pass only one of them.")
    return value if other is None else other


def integer_axis(axis: Any) -> int:
    """An axis as Python's int."""
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"axis must be an integer, got {axis!r}.")
    return operator.index(axis)


def axis_of(name: str, shape: Shape, axis: int) -> int:
    """An axis counted from the front."""
    if not -len(shape) <= axis < len(shape):
        remedy = f"from {-len(shape)} to {len(shape) - 1}" if shape else "after giving it an axis"
        raise ValueError(f"{name} has shape {shape}, and so no axis {axis}. Choose one {remedy}.")
    return axis % len(shape)


def require_countable(name: str, length: int) -> None:
    """Raise ValueError for a row whose positions an int32 cannot hold."""
    if length > MOST_POSITIONS:
        raise ValueError(f"{name} has rows of {length} elements. Split them to stay below 2^31.")
