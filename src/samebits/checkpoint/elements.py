"""The element types of safetensors: ours except complex128, and floats of 8 bits or fewer."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from samebits.arrays import dtypes
from samebits.arrays.library import Shape

Host: TypeAlias = np.ndarray[Any, Any]

EIGHT_BITS = {
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
PACKED = {"float4_e2m1fn": "F4", "float6_e2m3fn": "F6_E2M3", "float6_e3m2fn": "F6_E3M2"}
"""The types whose elements share bytes."""

CODES = {
    "bool": "BOOL",
    **{name: f"{name[0].upper()}{8 * dtypes.itemsize(name)}" for name in dtypes.INTEGERS},
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
    **EIGHT_BITS,
    **PACKED,
}
"""What a header calls each dtype."""


class Form(NamedTuple):
    """The dtype and shape of a tensor."""

    dtype: str
    shape: Shape

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def bits(self) -> int:
        """The length of its data in bits."""
        return self.size * width(self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def width(dtype: str) -> int:
    """The bits that one element takes in a file."""
    return int(PACKED[dtype][1]) if dtype in PACKED else 8 * dtypes.itemsize(dtype)


def is_float(dtype: str) -> bool:
    """Whether a dtype is a real floating-point one."""
    return "float" in dtype


def is_nan(host: Host) -> Host:
    """Where a floating-point array is NaN, with no warning for a signalling one."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.isnan(host))


def to_bytes(host: Host) -> Host:
    """An array's elements as a file holds them: row-major and little-endian."""
    size = width(dtypes.real(dtypes.name_of(host.dtype))) // 8
    words = np.ascontiguousarray(host).reshape(-1).view(f"u{size}")
    return words.astype(f"<u{size}", copy=False).view(np.uint8)


def from_bytes(data: Host, dtype: str) -> Host:
    """The inverse of `to_bytes`, as a flat array. Packed elements are read lowest bit first."""
    if dtype in PACKED:
        bits = np.unpackbits(data, bitorder="little").reshape(-1, width(dtype))
        return np.packbits(bits, axis=1, bitorder="little").reshape(-1).view(dtypes.NUMPY[dtype])
    size = width(dtypes.real(dtype)) // 8
    return data.view(f"<u{size}").astype(f"u{size}", copy=False).view(dtypes.NUMPY[dtype])
