"""PyTorch as a `Library`. Imported only once a tensor has been seen."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import array_api_compat.torch
import numpy as np
import torch

from samebits.arrays import dtypes, memory
from samebits.arrays.library import FIRST_PROCESS, Array, HostLibrary, Region, Shape

_CPU = torch.device("cpu")
_HUGE = 1 << 22  # Bytes.


class Torch(HostLibrary):
    """PyTorch, on any device."""

    can_lose_memory = True

    def flaw(self, array: Array) -> str | None:
        if array.layout is not torch.strided or array.is_nested:
            return "is a sparse or nested tensor; make it dense (for an Embedding, sparse=False)"
        if array.is_meta:
            return "is on the meta device and holds no values; move it to a real device"
        if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return f"is a {type(array).__name__}, which is not supported; pass a plain tensor"
        if array.numel() and next(self.room([array])) < memory.extent(self.region(array))[1]:
            return "has had its storage freed or shrunk; restore the storage first"
        return None

    def room(self, arrays: Sequence[Array]) -> Iterator[int]:
        # Gradients move on every step, and there may be thousands, so no loop is Python's.
        sizes = map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, arrays))
        offsets = map(torch.Tensor.storage_offset, arrays), map(torch.Tensor.element_size, arrays)
        return map(operator.sub, sizes, map(operator.mul, *offsets))

    def is_lazy(self, array: Array) -> bool:
        return bool(array.is_conj() or array.is_neg())

    def is_readable(self, array: Array) -> bool:
        return bool(array.is_cpu)

    def threads(self) -> int:
        return torch.get_num_threads()

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        return torch.no_grad()

    def from_numpy(self, host: np.ndarray[Any, Any], device: Any = None) -> Array:
        if dtypes.name_of(host.dtype) == "bfloat16":
            return self.from_numpy(host.view(np.int16), device).view(torch.bfloat16)
        return torch.from_numpy(host.copy()).to(device)

    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        if array.dtype is torch.bfloat16:
            return self.to_numpy(self.bitcast(array.detach(), "int16")).view(
                dtypes.NUMPY["bfloat16"]
            )
        return np.asarray(array.numpy(force=True))

    def convert(self, array: Array, dtype: str) -> Array:
        return array.to(self.dtype(dtype))

    def bitcast(self, array: Array, dtype: str) -> Array:
        return array.resolve_neg().view(self.dtype(dtype))

    def sqrt(self, array: Array) -> Array:
        if not array.is_cpu:
            return array.sqrt()
        # On the CPU torch calls MKL, whose root is off by one ulp for some 17% of inputs.
        with np.errstate(all="ignore"):
            return torch.from_numpy(np.asarray(np.sqrt(self.to_numpy(array))))

    def split_complex(self, array: Array) -> Array:
        return torch.view_as_real(array.resolve_conj())

    def join_complex(self, parts: Array, dtype: str) -> Array:
        return torch.complex(parts[..., 0], parts[..., 1])

    def finish(self, array: Array) -> Array:
        return array.detach().clone()

    def assign(self, target: Array, source: Array) -> None:
        target.detach().copy_(source.detach())

    def region(self, array: Array) -> Region:
        size = array.element_size()
        strides = tuple(step * size for step in array.stride())
        return Region(array.data_ptr(), tuple(array.shape), strides, size, writable=True)

    address = staticmethod(torch.Tensor.data_ptr)  # type: ignore[assignment]

    def allocator(self, shape: Shape, dtype: str) -> Callable[[], Array]:
        allocate = functools.partial(
            torch.empty, *shape or [()], dtype=self.dtype(dtype), device=_CPU
        )
        if math.prod(shape) * dtypes.itemsize(dtype) < _HUGE or not hasattr(mmap, "MADV_HUGEPAGE"):
            return allocate
        return lambda: _in_huge_pages(allocate())

    def zeros(self, shape: Shape, dtype: str, like: Array) -> Array:
        if like.is_cpu and like.is_contiguous():
            return self.allocator(shape, dtype)().zero_()
        return super().zeros(shape, dtype, like)

    def openmp(self) -> int | None:
        return (
            _gomp_parallel() if os.getpid() == FIRST_PROCESS else None
        )  # No team survives a fork.

    def mark_written(self, arrays: Sequence[Array]) -> None:
        torch.autograd.graph.increment_version(arrays)


def _in_huge_pages(array: torch.Tensor) -> torch.Tensor:
    """Advise Linux as NumPy does: faulting in small pages takes longer than filling them."""
    skipped = -array.data_ptr() % mmap.PAGESIZE
    start, size = array.data_ptr() + skipped, array.nbytes - skipped
    _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return array


@functools.cache
def _gomp_parallel() -> int | None:
    if "parallel backend: OpenMP" not in torch.__config__.parallel_info():
        return None
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


_libc = functools.cache(lambda: ctypes.CDLL(None))

TORCH = Torch("torch", array_api_compat.torch)
