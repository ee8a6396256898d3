"""Compares two checkpoints tensor by tensor, in a fixed amount of memory."""

from __future__ import annotations

import dataclasses

import ml_dtypes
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
    """How the two tensors of one name differ. The counts are set only if `dtype` is.

    Attributes:
        name: The name.
        a: Its dtype and shape in the first file, or None if it is not there.
        b: The same for the second.
        dtype: The dtype in which their elements were compared, or None if they were not.
        differing: The elements whose bits differ, except where both are NaN.
        nan_mismatches: Those of them that are NaN on one side only.
        max_ulps: The largest distance between two elements that are not NaN, in ulps of `dtype`.
    """

    name: str
    a: Form | None
    b: Form | None
    dtype: str | None = None
    differing: int = 0
    nan_mismatches: int = 0
    max_ulps: int = 0


def compare(a: PathLike, b: PathLike, across_dtypes: bool = False) -> tuple[list[Difference], int]:
    """The tensors that differ, by name, and the number of names in either file."""
    with reading(a) as first, reading(b) as second:
        names = first.forms | second.forms  # In the order of the first file's data.
        found = [_compare(name, first, second, across_dtypes) for name in names]
    differences = [d for d in found if not d.dtype or d.differing]
    return sorted(differences, key=lambda d: d.name), len(names)


def _compare(name: str, first: Reader, second: Reader, across_dtypes: bool) -> Difference:
    a, b = first.forms.get(name), second.forms.get(name)
    if not (a and b and a.shape == b.shape and (across_dtypes or a == b)):
        return Difference(name, a, b)
    result = Difference(name, a, b, dtype := _common(a.dtype, b.dtype))
    if dtype:
        widths = elements.width(a.dtype), elements.width(b.dtype)
        left, right = (PIECE * width // max(widths) for width in widths)
        for x, y in zip(first.pieces(name, left), second.pieces(name, right), strict=True):
            if x.size and not (a == b and np.array_equal(x, y)):
                _count(result, _parts(x, a.dtype, dtype), _parts(y, b.dtype, dtype), dtype)
    return result


def _common(a: str, b: str) -> str | None:
    """Of two floating dtypes the one with fewer digits, and for integers one that holds both."""
    if a == b:
        return a
    if {a, b} <= set(dtypes.INTEGERS):
        both = np.promote_types(a, b).name
        return both if both in dtypes.INTEGERS else None
    if {a, b} <= set(dtypes.COMPONENTS):
        return "complex64"
    if {a, b} <= {*dtypes.FLOATS, *elements.EIGHT_BITS} - {"float8_e8m0fnu"}:
        return min(sorted([a, b]), key=lambda x: ml_dtypes.finfo(dtypes.NUMPY[x]).nmant)
    return None


def _parts(data: Host, stored: str, dtype: str) -> Host:
    """The real numbers in a piece, each rounded once to the nearest of `dtype`."""
    x, real = elements.from_bytes(data, dtypes.real(stored)), dtypes.real(dtype)
    if stored == dtype or not elements.is_float(real):
        return x.astype(dtypes.NUMPY[real], copy=False)
    with np.errstate(all="ignore"):
        single = x.astype(np.float32)
        if stored == "float64" and real != "float32":  # Round to odd, against double rounding.
            single = (single.view(np.uint32) - (abs(single) > abs(x)) | (single != x)).view("f4")
        return single.astype(dtypes.NUMPY[real])


def _count(result: Difference, x: Host, y: Host, dtype: str) -> None:
    """Add two pieces to the counts. A complex number differs if either of its parts does."""
    real = dtypes.real(dtype)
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
