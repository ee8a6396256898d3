"""Where arrays lie in memory, and the checks on those that are written in place."""

from __future__ import annotations

import math
import struct
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Region(NamedTuple):
    """Where an array lies in memory. Strides are in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    writable: bool


def is_row_major(region: Region) -> bool:
    """Whether the array is C-contiguous."""
    return _is_packed(region, range(len(region.shape) - 1, -1, -1))


def is_dense(region: Region) -> bool:
    """Whether the array is contiguous under some permutation of its axes."""
    return _is_packed(region, sorted(range(len(region.shape)), key=region.strides.__getitem__))


def _is_packed(region: Region, axes: Sequence[int]) -> bool:
    expected = region.itemsize
    for axis in axes:
        if region.shape[axis] != 1 and region.strides[axis] != expected:
            return 0 in region.shape
        expected *= region.shape[axis]
    return True


class WriteGuard:
    """Refuses to write arrays that are read-only or that overlap any other argument.

    It is built once for a layout; `check` then needs only the addresses of a call.
    """

    def __init__(
        self, regions: Sequence[Region], written: Sequence[int], label: Callable[[int], str]
    ) -> None:
        for i in written:
            if not regions[i].writable:
                raise ValueError(
                    f"{label(i)} is read-only, so it cannot be updated in place. "
                    "Pass a writable array, or step without donating."
                )
            if _overlaps_itself(regions[i]):
                raise ValueError(
                    f"{label(i)} has elements that share memory (strides {regions[i].strides}), "
                    "so it cannot be updated in place. Pass a copy of it."
                )
        self._regions, self._label, self._passed = regions, label, b""
        self._filled = np.flatnonzero([math.prod(region.shape) for region in regions])
        self._is_written = np.isin(self._filled, written)
        extents = [extent(regions[i]) for i in self._filled.tolist()]
        self._low, self._high = np.array(extents, dtype=np.int64).reshape(-1, 2).T.copy()

    def check(self, packed: bytes) -> None:
        """Raise ValueError if, at these addresses, a written array overlaps another array."""
        if packed == self._passed:
            return
        addresses = np.frombuffer(packed, np.int64)
        firsts = addresses[self._filled]
        order = np.argsort(firsts + self._low)
        starts, ends = (firsts + self._low)[order], (firsts + self._high)[order]
        touches = np.zeros(len(order), bool)  # Arrays that are only read may overlap at will.
        touches[1:] = starts[1:] < np.maximum.accumulate(ends[:-1])
        touches[:-1] |= starts[1:] < ends[:-1]
        for one in np.flatnonzero(touches & self._is_written[order]).tolist():
            for other in np.flatnonzero((starts < ends[one]) & (ends > starts[one])).tolist():
                i, j = sorted(self._filled[order[[one, other]]].tolist())
                if i != j and np.shares_memory(
                    _phantom(self._regions[i], addresses[i]),
                    _phantom(self._regions[j], addresses[j]),
                ):
                    raise ValueError(
                        f"{self._label(i)} and {self._label(j)} share memory, so they cannot be "
                        "updated in place. List a tied weight once, and copy any other array."
                    )
        self._passed = packed


def pack_addresses(addresses: Sequence[int]) -> bytes:
    """Addresses as native code takes them."""
    return struct.pack(f"{len(addresses)}Q", *addresses)


def extent(region: Region) -> tuple[int, int]:
    """The range of bytes that an array touches, counted from its first element."""
    if 0 in region.shape:
        return 0, 0
    spans = [(n - 1) * step for n, step in zip(region.shape, region.strides, strict=True)]
    return sum(min(s, 0) for s in spans), sum(max(s, 0) for s in spans) + region.itemsize


def _overlaps_itself(region: Region) -> bool:
    """Whether elements may overlap: a stride is below the span of the axes with smaller ones."""
    covered = region.itemsize
    for step, n in sorted(zip(map(abs, region.strides), region.shape, strict=True)):
        if n > 1 and step < covered:
            return 0 not in region.shape
        covered += (n - 1) * step
    return False


def _phantom(region: Region, address: int) -> np.ndarray[Any, Any]:
    """A NumPy array with this layout, for NumPy's exact overlap test. It is never read."""
    interface = {
        "version": 3,
        "data": (int(address), True),
        "shape": region.shape,
        "strides": region.strides,
        "typestr": f"|V{region.itemsize}",
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
