"""PyTorch as a `Library`. Imported only once a tensor has been seen."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import array_api_compat.torch
import numpy as np
import torch
from torch._C import _functorch

from samebits.arrays import dtypes, torch_modes
from samebits.arrays.library import FIRST_PROCESS, Array, HostLibrary, Shape
from samebits.arrays.memory import Region

_CPU = torch.device("cpu")
_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter
_HUGE = 1 << 22  # Bytes.


def named_keys(*names: str) -> int:
    """The bit mask of the named dispatch keys, less any that this version of torch lacks."""
    keys = [key for key in map(torch._C._parse_dispatch_key, names) if key is not None]
    return sum(torch._C.DispatchKeySet(key).raw_repr() for key in keys)


_ZERO = named_keys("ZeroTensor")
_LAZY = _ZERO | named_keys("Conjugate", "Negative")
"""The dispatch keys of a tensor whose values differ from its memory until it is copied."""


class Torch(HostLibrary):
    """PyTorch, on any device."""

    def widest_float(self, like: Array) -> str:
        return "float32" if like.is_mps else "float64"

    def flaw(self, array: Array) -> str | None:
        if torch_modes.has_subclass([type(array)]):
            return f"is a {type(array).__name__}, which is not supported; pass a plain tensor"
        if torch.nn.parameter.is_lazy(array):
            return "is lazy and holds no values yet; run its module once"
        with torch._C.DisableTorchFunction():
            return _flaw(_functorch.unwrap_if_dead(array))

    def is_lazy(self, array: Array) -> bool:
        return bool(keys_of(array) & _LAZY)

    def plain(self, array: Array) -> Array:
        if _is_plain(array):
            return array
        with torch_modes.unwatched():
            array = _functorch.unwrap_if_dead(array).detach()
            if not self.is_lazy(array):
                return array
            copy = torch.empty(array.shape, dtype=array.dtype, device=array.device)
            return copy.zero_() if array._is_zerotensor() else copy.copy_(array)

    is_watched = staticmethod(torch_modes.is_watched)
    unwatched = staticmethod(torch_modes.unwatched)

    def is_traced(self, array: Array) -> bool:
        return torch_modes.is_recorded() or (
            torch_modes.is_transformed() and _functorch.is_functorch_wrapped_tensor(array)
        )

    def is_followed(self, value: Any) -> bool:
        if not isinstance(value, torch.Tensor):
            return isinstance(value, torch.SymInt | torch.SymFloat)
        has_tangent = torch.autograd.forward_ad.unpack_dual(value).tangent is not None
        return not value.ndim and (has_tangent or (value.requires_grad and torch.is_grad_enabled()))

    def shape(self, array: Array) -> Shape:
        return torch_modes.untraced_shape(array) if torch._C._is_tracing() else tuple(array.shape)

    def is_readable(self, array: Array) -> bool:
        return bool(array.is_cpu) and not self.is_traced(array)

    def threads(self) -> int:
        return torch.get_num_threads()

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        return torch_modes.within(torch_modes.unwatched(), torch.no_grad())

    def from_numpy(self, host: np.ndarray[Any, Any], device: Any = None) -> Array:
        if dtypes.name_of(host.dtype) == "bfloat16":
            return self.from_numpy(host.view(np.int16), device).view(torch.bfloat16)
        return torch.from_numpy(host.copy()).to(device)

    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        """Always a copy: torch would never again resize a storage that NumPy has seen."""
        self.require(array, "A tensor")
        with torch_modes.unwatched():
            return _copied(self.plain(array))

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

    def writer(self, target: Array, source: Array) -> Callable[[], object]:
        with torch._C.DisableTorchFunction():  # `.data` bumps no version; `mark_written` does.
            return functools.partial(target.data.copy_, source.detach())

    writing = staticmethod(torch_modes.writing)

    def region(self, array: Array) -> Region:
        size, shape = array.element_size(), tuple(array.shape)
        strides = tuple(step * size for step in array.stride())
        return Region(array.data_ptr(), shape, strides, size, not array._is_zerotensor())

    def layout(self, array: Array) -> Hashable:
        return array.dtype, None if array.is_contiguous() else array.stride()

    def blank(self, layout: Any, like: Array) -> Array:
        dtype, strides = layout
        if strides is None:
            return torch.empty(like.shape, dtype=dtype, device=like.device)
        return torch.empty_strided(like.shape, strides, dtype=dtype, device=like.device)

    address = staticmethod(torch.Tensor.data_ptr)  # type: ignore[assignment]

    def allocator(self, shape: Shape, dtype: str) -> Callable[[], Array]:
        allocate = functools.partial(
            torch.empty, *shape or [()], dtype=self.dtype(dtype), device=_CPU
        )
        return _paged(allocate, math.prod(shape) * dtypes.itemsize(dtype))

    def allocator_like(self, array: Array) -> Callable[[], Array]:
        """A function that makes uninitialised CPU tensors in the layout of this dense one."""
        allocate = functools.partial(
            torch.empty_strided, array.shape, array.stride(), dtype=array.dtype, device=_CPU
        )
        return _paged(allocate, array.nbytes)

    def zeros(self, shape: Shape, dtype: str, like: Array) -> Array:
        if like.is_cpu and like.is_contiguous():
            return self.allocator(shape, dtype)().zero_()
        return super().zeros(shape, dtype, like)

    def openmp(self) -> int | None:
        # No team survives a fork.
        return _gomp_parallel() if os.getpid() == FIRST_PROCESS else None

    def mark_written(self, arrays: Sequence[Array]) -> None:
        torch.autograd.graph.increment_version(arrays)


def keys_of(array: torch.Tensor) -> int:
    """The bits of a tensor's dispatch keys."""
    return torch._C._dispatch_keys(array).raw_repr()


@functools.lru_cache(maxsize=64)
def plain_keys(device: torch.device) -> int:
    """The dispatch keys of an ordinary dense tensor. Any further key changes its meaning."""
    with torch.inference_mode(False), torch_modes.unwatched():
        return keys_of(torch.empty(0, device=device)) | named_keys("Named")


def _is_plain(array: torch.Tensor) -> bool:
    return type(array) in _PLAIN_TYPES and not keys_of(array) & ~plain_keys(array.device)


def _flaw(array: torch.Tensor) -> str | None:
    if array.is_meta:
        return "is on the meta device and holds no values; move it to a real device"
    if not (keys := keys_of(array)) & ~(plain_keys(array.device) | _LAZY):
        is_whole = keys & _ZERO or _has_its_memory(array)
        return (
            None if is_whole else "has had its storage freed or shrunk; restore the storage first"
        )
    if array.layout is not torch.strided or array.is_nested:
        return "is a sparse or nested tensor; make it dense (for an Embedding, sparse=False)"
    if array.is_quantized:
        return "is quantized; dequantize it"
    return (
        "is wrapped by a transform, such as those of torch.func, and has no memory of its own; "
        "make this call outside the transform"
    )


def _has_its_memory(array: torch.Tensor) -> bool:
    count, storage = array.numel(), array.untyped_storage()
    if not count:
        return True
    if (array.is_cpu or array.is_cuda) and not storage.data_ptr():
        return False
    if not array.is_contiguous():
        count = 1 + sum((n - 1) * step for n, step in zip(array.shape, array.stride(), strict=True))
    return bool((array.storage_offset() + count) * array.element_size() <= storage.nbytes())


def _copied(array: torch.Tensor) -> np.ndarray[Any, Any]:
    copy = array.detach().clone() if array.is_cpu else array.detach().cpu()
    if copy.dtype is torch.bfloat16:
        return copy.view(torch.int16).numpy().view(dtypes.NUMPY["bfloat16"])
    return copy.numpy()


def _paged(allocate: Callable[[], torch.Tensor], size: int) -> Callable[[], torch.Tensor]:
    if size < _HUGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return allocate
    return lambda: _in_huge_pages(allocate())


def _in_huge_pages(array: torch.Tensor) -> torch.Tensor:
    """Ask for huge pages, as NumPy does: faulting in small ones takes longer than filling them."""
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
