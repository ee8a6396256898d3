"""Compares two safetensors files tensor by tensor, in a fixed amount of memory."""

from __future__ import annotations

import dataclasses

import numpy as np

from samebits.arrays import dtypes
from samebits.checkpoint import elements
from samebits.checkpoint.elements import Form, Host
from samebits.checkpoint.files import PathLike
from samebits.checkpoint.reader import Reader, reading

PIECE = 3 << 16
"""Bytes compared at a time: whole elements of any dtype, and few enough for the cache."""


@dataclasses.dataclass
class Difference:
    """How the two tensors of one name differ. The counts are set only if their forms agree.

    Attributes:
        name: The name.
        a: Its form in the first file, or None if it is not there.
        b: The same for the second.
        differing: The elements whose bits differ, except where both are NaN.
        nan_mismatches: Those of them that are NaN on one side only.
        max_ulps: The most steps from one value of the dtype to the next that part two numbers.
    """

    name: str
    a: Form | None
    b: Form | None
    differing: int = 0
    nan_mismatches: int = 0
    max_ulps: int = 0


def compare(a: PathLike, b: PathLike) -> tuple[list[Difference], int]:
    """The tensors that differ, by name, and the number of names in either file."""
    with reading(a) as first, reading(b) as second:
        names = first.forms | second.forms  # In the order of the first file's data.
        found = [_compare(name, first, second) for name in names]
    differences = [d for d in found if d.a != d.b or d.differing]
    return sorted(differences, key=lambda d: d.name), len(names)


def _compare(name: str, first: Reader, second: Reader) -> Difference:
    result = Difference(name, first.forms.get(name), second.forms.get(name))
    if result.a and result.a == result.b:
        for x, y in zip(first.pieces(name, PIECE), second.pieces(name, PIECE), strict=True):
            if not np.array_equal(x, y):
                _count(result, x, y, result.a.dtype)
    return result


def _count(result: Difference, x: Host, y: Host, dtype: str) -> None:
    """Add two pieces to the counts. A complex number differs if either of its parts does."""
    real = dtypes.real(dtype)
    x, y = elements.from_bytes(x, real), elements.from_bytes(y, real)
    words = f"u{x.itemsize}"
    differs = x.view(words) != y.view(words)
    ranks = _rank(x, real), _rank(y, real)
    ulps = np.maximum(*ranks) - np.minimum(*ranks)
    if elements.is_float(real):
        nans = elements.is_nan(x), elements.is_nan(y)
        differs &= ~(nans[0] & nans[1])
        ulps *= ~(nans[0] | nans[1])
        result.nan_mismatches += _elements(nans[0] != nans[1], dtype)
    result.differing += _elements(differs, dtype)
    result.max_ulps = max(result.max_ulps, int(ulps.max()))


def _elements(parts: Host, dtype: str) -> int:
    return int(np.count_nonzero(parts[::2] | parts[1::2] if dtype in dtypes.COMPONENTS else parts))


def _rank(values: Host, dtype: str) -> Host:
    """Unsigned integers that count the values of a dtype in order, with the two zeros as one."""
    bits = values.view(f"u{values.itemsize}")
    sign = bits.dtype.type(1 << (elements.width(dtype) - 1))
    if dtype.startswith("int"):
        return np.asarray(bits ^ sign)
    if elements.is_float(dtype) and not dtype.endswith("fnu"):  # "u" is for unsigned.
        return np.asarray(np.where(bits & sign, sign - (bits ^ sign), sign | bits))
    return bits
