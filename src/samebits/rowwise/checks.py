"""What the functions of rows require of their arguments."""

from __future__ import annotations

from samebits.arrays import dtypes
from samebits.arrays.library import Array, Shape
from samebits.targets.program import Spec


def require_float(name: str, spec: Spec) -> None:
    """Raise TypeError unless an array holds real floating-point numbers."""
    if spec.dtype not in dtypes.FLOATS:
        raise TypeError(f"{name} has dtype {spec.dtype}. Convert it to {', '.join(dtypes.FLOATS)}.")


def require_integer(name: str, array: Array, remedy: str = "Pass integers.") -> None:
    """Raise TypeError unless an array holds integers."""
    if (dtype := dtypes.name_of(array.dtype)) not in dtypes.INTEGERS:
        raise TypeError(f"{name} has dtype {dtype}. {remedy}")


def axis_of(name: str, shape: Shape, axis: int) -> int:
    """An axis counted from the front."""
    if not -len(shape) <= axis < len(shape):
        remedy = f"from {-len(shape)} to {len(shape) - 1}" if shape else "after giving it an axis"
        raise ValueError(f"{name} has shape {shape}, and so no axis {axis}. Choose one {remedy}.")
    return axis % len(shape)


def require_countable(name: str, length: int) -> None:
    """Raise ValueError for a row whose positions an int32 cannot hold."""
    if length > 2**31 - 64:
        raise ValueError(f"{name} has rows of {length} elements. Split them to stay below 2^31.")
