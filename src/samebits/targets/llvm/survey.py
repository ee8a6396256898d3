"""Reads the addresses and layouts of a call's arrays, as fast as their library allows.

This runs for every array on every call, since any of them may have been given new memory.
"""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable, Hashable

import numpy as np

from samebits.arrays.library import NUMPY, Array, HostLibrary
from samebits.targets.llvm.machine import host
from samebits.targets.llvm.runtime import expose_python, source
from samebits.targets.target import Arguments, Task, describe


def surveyor(library: HostLibrary) -> Callable[[list[Array], Task], Arguments]:
    """The function that inspects arrays of this library."""
    quick = _survey_numpy if library is NUMPY else _DLPackSurvey()

    def survey(arrays: list[Array], task: Task) -> Arguments:
        if arguments := quick(arrays):
            return arguments
        specs = describe(library, arrays, task)  # Subclasses come here, and all bad input.
        regions = [library.region(array) for array in arrays]
        layout = specs, tuple((region.strides, region.writable) for region in regions)
        return Arguments(arrays, layout, pack_addresses([region.address for region in regions]))

    return survey


def pack_addresses(addresses: list[int]) -> bytes:
    """Addresses as the runtime takes them."""
    return struct.pack(f"{len(addresses)}Q", *addresses)


def _survey_numpy(arrays: list[Array]) -> Arguments | None:
    if set(map(type, arrays)) != {np.ndarray}:
        return None
    layout = tuple([(a.dtype, a.shape, a.strides, a.flags.writeable) for a in arrays])
    return Arguments(arrays, layout, pack_addresses(list(map(NUMPY.address, arrays))))


class _Layouts(bytes):
    """Bytes that compare in full but hash by a sample: hashing costs ten times as much."""

    def __hash__(self) -> int:
        return hash(self[:: 1 + len(self) // 1024 * 8])


class _DLPackSurvey:
    """Inspects torch's tensors in one native loop, some ten times faster than Python can."""

    _EXPORT = (
        5  # The word of DLPack 1's exchange table that holds `dltensor_from_py_object_no_sync`.
    )

    def __init__(self) -> None:
        torch = sys.modules["torch"]
        self._types = torch.Tensor, torch.nn.Parameter
        unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(
            torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api"
        )
        major_version = ctypes.c_uint32.from_address(table).value
        self._export = (
            major_version == 1 and (ctypes.c_uint64 * 6).from_address(table)[self._EXPORT]
        )
        expose_python("PyList_GetItem", "PyObject_Type", "Py_DecRef", "PyErr_Clear")
        self._code = host().compile(source("survey.ll"))
        size, pointer, item = ctypes.c_int64, ctypes.c_void_p, ctypes.py_object
        signature = ctypes.PYFUNCTYPE(size, item, size, pointer, item, item, pointer, pointer, size)
        self._survey = signature(self._code.address("survey"))

    def __call__(self, arrays: list[Array]) -> Arguments | None:
        count = len(arrays)
        if count <= 4 or not self._export:
            return self._in_python(arrays)
        room = 12 * count + 16  # Five dimensions each, on average.
        buffer = np.empty(count + room, np.uint64)
        start = ctypes.addressof(ctypes.c_char.from_buffer(buffer.data))
        used = self._survey(
            arrays, count, self._export, *self._types, start, start + 8 * count, room
        )
        if used < 0:
            return None
        layout: Hashable = _Layouts(buffer[count : count + used].data)
        return Arguments(arrays, layout, buffer[:count].tobytes())

    def _in_python(self, arrays: list[Array]) -> Arguments | None:
        layout, addresses = [], []
        try:
            for x in arrays:
                if type(x) not in self._types:
                    return None
                layout.append((x.dtype, x.shape, x.stride(), x.get_device(), x.is_cpu))
                addresses.append(x.data_ptr())
        except RuntimeError:  # It is sparse, or in some other way has no plain memory.
            return None
        return Arguments(arrays, tuple(layout), pack_addresses(addresses))
