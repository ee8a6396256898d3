"""The quick way through the gate: sees that arrays are plain, and reads where they lie.

This runs for every array on every call, since any of them may have been given new memory.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from samebits.arrays.library import NUMPY, WRITE_FLAGS, Array, HostLibrary
from samebits.arrays.memory import pack_addresses
from samebits.targets.machine import expose_python, host, shipped
from samebits.targets.target import Arguments


@functools.cache
def surveyor(library: HostLibrary) -> Callable[[list[Array]], Arguments | None]:
    """The `inspect` of a target for this library."""
    return _survey_numpy if library is NUMPY else _TorchSurvey()


def _survey_numpy(arrays: list[Array]) -> Arguments | None:
    if set(map(type, arrays)) != {np.ndarray}:
        return None
    layout = tuple([(a.dtype, a.shape, a.strides, a.flags.num & WRITE_FLAGS) for a in arrays])
    return Arguments(arrays, layout, pack_addresses(list(map(NUMPY.address, arrays))))


class _Layouts(bytes):
    """Bytes that compare in full but hash by a sample: hashing costs ten times as much."""

    def __hash__(self) -> int:
        return hash(self[:: 1 + len(self) // 1024 * 8])


class _TorchSurvey:
    """Inspects torch's tensors in one native loop, some hundred times faster than Python can."""

    def __init__(self) -> None:
        import torch

        from samebits.arrays.torch import plain_keys

        self._plain_keys, self._types = plain_keys, (torch.Tensor, torch.nn.Parameter)
        self._cpu_keys = plain_keys(torch.device("cpu"))
        words = _export(torch.Tensor), *map(id, self._types), *_fields(torch)
        self._torch = all(words) and pack_addresses(words)
        expose_python("PyList_GetItem", "PyObject_Type", "Py_DecRef", "PyErr_Clear")
        self._code = host().compile(shipped("survey.ll"))
        size, pointer = ctypes.c_int64, ctypes.c_void_p
        signature = ctypes.PYFUNCTYPE(size, ctypes.py_object, size, pointer, size, pointer, size)
        self._survey = signature(self._code.address("survey"))

    def __call__(self, arrays: list[Array]) -> Arguments | None:
        if not self._torch or type(arrays[0]) not in self._types:
            return None
        count = len(arrays)
        keys = self._cpu_keys if arrays[0].is_cpu else self._plain_keys(arrays[0].device)
        room = 12 * count + 16  # Five dimensions each, on average.
        buffer = bytes(8 * (count + room))  # C may fill bytes that nothing else has seen.
        used = self._survey(arrays, count, self._torch, keys, buffer, room)
        if used < 0:
            return None
        layout = buffer[8 * count : 8 * (count + used)]
        return Arguments(arrays, _Layouts(layout) if count > 16 else layout, buffer[: 8 * count])


def _export(tensor: Any) -> int:
    """DLPack 1's `dltensor_from_py_object_no_sync`, or 0 under any other version."""
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(
        tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api"
    )
    major_version = ctypes.c_uint32.from_address(table).value
    return int((ctypes.c_uint64 * 6).from_address(table)[5]) if major_version == 1 else 0


def _fields(torch: Any) -> list[int]:
    """The offsets, in words, of the fields of torch's structures that survey.ll reads.

    Each is found by searching a known tensor's structures for its value, or else is given as 0.
    """
    tensor = torch.empty(777, dtype=torch.int16, device="cpu")
    storage, keys = tensor.untyped_storage(), torch._C._dispatch_keys(tensor).raw_repr()

    def find(address: int, words: int, value: int) -> int:
        struct = (ctypes.c_uint64 * words).from_address(address)
        return next((i for i in range(words) if struct[i] == value), 0)

    return [
        find(id(tensor), 6, tensor._cdata),
        find(tensor._cdata, 26, keys),
        find(tensor._cdata, 26, storage._cdata),
        find(storage._cdata, 10, storage.data_ptr()),
        find(storage._cdata, 10, storage.nbytes()),
    ]
