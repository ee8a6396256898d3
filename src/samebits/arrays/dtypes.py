"""Dtypes by name. Inside the package a dtype is always its NumPy-style name, such as "bfloat16"."""

from __future__ import annotations

import array
import functools
from typing import Any, NamedTuple

import numpy as np

HALVES = ("bfloat16", "float16")
WIDE = ("float32", "float64")
FLOATS = HALVES + WIDE
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
COMPONENTS = {"complex64": "float32", "complex128": "float64"}
"""The dtype of the real and imaginary parts of each complex dtype."""

NAMES = ("bool", *INTEGERS, *FLOATS, *COMPONENTS)


class _NumPyDtypes(dict[str, np.dtype[Any]]):
    def __missing__(self, name: str) -> np.dtype[Any]:
        import ml_dtypes  # It takes several times as long to import as all the rest.

        return self.setdefault(name, np.dtype(getattr(ml_dtypes, name)))


NUMPY = _NumPyDtypes({name: np.dtype(name) for name in NAMES if name != "bfloat16"})
"""NumPy's dtype for each name, those of ml_dtypes included."""


class Format(NamedTuple):
    """The layout of a binary floating-point type."""

    fraction_bits: int
    bias: int
    integer: str
    """The signed integer dtype of the same width."""

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal number."""
        return 1 - self.bias


FORMATS = {
    "bfloat16": Format(7, 127, "int16"),
    "float16": Format(10, 15, "int16"),
    "float32": Format(23, 127, "int32"),
    "float64": Format(52, 1023, "int64"),
}


def name_of(dtype: Any) -> str:
    """The name of a dtype given as a name, or as any library's dtype object or scalar type."""
    if isinstance(dtype, str):
        return dtype
    if isinstance(dtype, type | np.dtype):
        return _numpy_name(np.dtype(dtype))
    return str(dtype).rpartition(".")[2]


# A byte-swapped dtype prints as ">f4", so it matches none of `NAMES`.
_numpy_name = functools.lru_cache(maxsize=64)(str)


def itemsize(dtype: str) -> int:
    """Bytes in one element."""
    return 2 if dtype in HALVES else NUMPY[dtype].itemsize


def real(dtype: str) -> str:
    """The dtype of a complex dtype's parts. Any other dtype is returned as it is."""
    return COMPONENTS.get(dtype, dtype)


def compute_dtype(*names: str) -> str:
    """The dtype in which arithmetic on values of these dtypes runs."""
    return "float64" if "float64" in names or "complex128" in names else "float32"


def rounded(number: float, dtype: str) -> float:
    """`number` rounded to the nearest value of a compute dtype."""
    return float(number) if dtype == "float64" else array.array("f", [number])[0]
