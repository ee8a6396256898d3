"""What the array API standard leaves out, behind one interface for every array library."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from samebits.arrays import dtypes
from samebits.arrays.memory import Region, extent
from samebits.arrays.modules import imported

Array: TypeAlias = Any
"""An array of NumPy, torch, JAX or any library that follows the array API standard."""
Shape: TypeAlias = tuple[int, ...]

FIRST_PROCESS = os.getpid()
"""The id of the process that imported samebits. A different id means a forked child."""
WRITE_FLAGS = 0x400 | 1 << 31
"""The bits of `ndarray.flags.num` for WRITEABLE (0x400) and for warning on a write."""


class Library:
    """An array library known only through the standard. Subclasses know NumPy, torch and JAX."""

    mutable = True
    """Whether arrays can be written in place."""

    def __init__(self, name: str, xp: Any) -> None:
        self.name = name
        self.xp = xp

    def dtype(self, name: str) -> Any:
        """The library's dtype object of this name."""
        if not hasattr(self.xp, name):
            raise TypeError(f"{self.name} has no {name} dtype; choose a dtype that it has.")
        return getattr(self.xp, name)

    def widest_float(self, like: Array) -> str:
        """The widest float dtype that an array beside `like` can have."""
        return "float64"

    def device(self, array: Array) -> Any:
        """Where `array` lives, or None if the library places arrays by itself."""
        return array.device

    def flaw(self, array: Array) -> str | None:
        """Why we cannot compute with `array`, and the remedy; None if we can."""
        return None

    def require(self, array: Array, label: str) -> None:
        """Raise TypeError if `array` has a flaw."""
        if flaw := self.flaw(array):
            raise TypeError(f"{label} {flaw}.")

    def is_lazy(self, array: Array) -> bool:
        """Whether the values cannot be read in place: a NumPy scalar, a conjugate view, etc."""
        return False

    def plain(self, array: Array) -> Array:
        """`array`, which has no flaw, as an ordinary array: a view, or a copy if it is lazy."""
        return array

    def is_watched(self) -> bool:
        """Whether a tracer, a mode or a transform is active, so that a call must be an op."""
        return False

    def unwatched(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which no tracer, mode or transform sees operations."""
        return contextlib.nullcontext()

    def is_traced(self, array: Array) -> bool:
        """Whether `array` stands for values that a graph will be given later."""
        return False

    def is_followed(self, value: Any) -> bool:
        """Whether a number is symbolic or being differentiated, so that Python must not read it."""
        return False

    def shape(self, array: Array) -> Shape:
        """The shape, read so that `torch.jit.trace` does not turn its lengths into tensors."""
        return tuple(array.shape)

    def is_mapped(self) -> bool:
        """Whether several devices run this code, each on its own part of the arrays."""
        return False

    def varying_axes(self, array: Array) -> frozenset[Hashable] | None:
        """The mesh axes along which `array` differs between devices. None if unknown."""
        return frozenset()

    def is_readable(self, array: Array) -> bool:
        """Whether Python can read the values now, without waiting for an accelerator."""
        return True

    def threads(self) -> int:
        """How many threads the user lets this library take."""
        setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        return int(setting) if setting.isdigit() and int(setting) > 0 else cores()

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        """A context for our own arithmetic, in which overflow is no cause for a warning."""
        return np.errstate(all="ignore")

    def traps(self, number: float) -> bool:
        """Whether the user has made it an error for any array to hold this inf or NaN."""
        return False

    def from_numpy(self, host: np.ndarray[Any, Any], device: Any = None) -> Array:
        """A copy of a NumPy array in this library, bit for bit."""
        dtype = self.dtype(dtypes.name_of(host.dtype))
        return self.xp.asarray(host, dtype=dtype, device=device, copy=True)

    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        """The same bits as a NumPy array, which may share the memory."""
        return np.from_dlpack(array)

    def zeros(self, shape: Shape, dtype: str, like: Array) -> Array:
        """Zeros on the device of `like`, and in its layout if they have its shape."""
        if shape == tuple(like.shape):
            return self.xp.zeros_like(like, dtype=self.dtype(dtype))
        return self.xp.zeros(shape, dtype=self.dtype(dtype), device=self.device(like))

    def convert(self, array: Array, dtype: str) -> Array:
        """The library's own conversion of values."""
        return self.xp.astype(array, self.dtype(dtype), copy=False)

    def bitcast(self, array: Array, dtype: str) -> Array:
        """The same bits read as another dtype of the same width."""
        return self.from_numpy(self.to_numpy(array).view(dtypes.NUMPY[dtype]), self.device(array))

    def with_part(self, array: Array, slices: tuple[slice, ...], values: Array) -> Array:
        """A copy of an array with other values in one part."""
        copy = self.xp.asarray(array, copy=True)
        copy[slices] = values
        return copy

    def bits(self, array: Array) -> Array:
        """An array of real floats as the integers with its bits. Any other as it is."""
        layout = dtypes.FORMATS.get(dtypes.name_of(array.dtype))
        return self.bitcast(array, layout.integer) if layout else array

    def sqrt(self, array: Array) -> Array:
        """The correctly rounded square root."""
        return self.xp.sqrt(array)

    def split_complex(self, array: Array) -> Array:
        """Real and imaginary parts along a new last axis."""
        return self.xp.stack([self.xp.real(array), self.xp.imag(array)], axis=-1)

    def join_complex(self, parts: Array, dtype: str) -> Array:
        """The inverse of `split_complex`. `re + 1j * im` would spread NaN and lose signs."""
        host = np.ascontiguousarray(self.to_numpy(parts)).view(dtypes.NUMPY[dtype])
        return self.from_numpy(host[..., 0], self.device(parts))

    def finish(self, array: Array) -> Array:
        """A result of the eager target as the user gets it: a copy, unless it is immutable."""
        return self.xp.asarray(array, copy=True)

    def writer(self, target: Array, source: Array) -> Callable[[], object]:
        """A function that copies `source` into `target`, written in C if the library is."""
        return functools.partial(operator.setitem, target, ..., source)

    def writing(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which writers are called."""
        return contextlib.nullcontext()

    def mark_written(self, arrays: Sequence[Array]) -> None:
        """Tell the library's autodiff that `arrays` are about to change behind its back."""

    def layout(self, array: Array) -> Hashable:
        """The dtype and memory layout of `array`, in the form that `blank` takes."""
        return (array.dtype,)

    def blank(self, layout: Any, like: Array) -> Array:
        """An array of arbitrary values in `layout`, with the shape and device of `like`."""
        return self.xp.zeros_like(like, dtype=layout[0])

    def region(self, array: Array) -> Region:
        """Where `array` lies in memory."""
        host = self.to_numpy(array)
        address = host.__array_interface__["data"][0]
        return Region(address, host.shape, host.strides, host.itemsize, host.flags.writeable)


class HostLibrary(Library):
    """A library whose CPU arrays our native kernels can read and write directly."""

    def address(self, array: Array) -> int:
        """The address of the first element."""
        raise NotImplementedError

    def allocator(self, shape: Shape, dtype: str) -> Callable[[], Array]:
        """A function that makes uninitialised row-major arrays on the CPU."""
        raise NotImplementedError

    def empty_like(self, array: Array, dtype: str) -> Array:
        """An uninitialised array with the shape and memory order of a dense `array`."""
        return self.xp.empty_like(array, dtype=self.dtype(dtype))

    def openmp(self) -> int | None:
        """The address of `GOMP_parallel`, if the library's own threads are an OpenMP team.

        Our kernels then run on that team. It spins for a while after each operation of the
        library, so separate threads would find the cores taken.
        """
        return None


class NumPy(HostLibrary):
    """NumPy, with bfloat16 from ml_dtypes."""

    def dtype(self, name: str) -> Any:
        return dtypes.NUMPY[name]

    def flaw(self, array: Array) -> str | None:
        if isinstance(array, np.ndarray) and hasattr(array, "mask"):
            return "is a masked array, whose mask would be ignored; pass `array.filled(...)`"
        return None

    def is_lazy(self, array: Array) -> bool:
        return isinstance(array, np.generic)

    def plain(self, array: Array) -> Array:
        return np.asarray(array)

    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        self.require(array, "An array")
        return np.asarray(array)

    def convert(self, array: Array, dtype: str) -> Array:
        return array.astype(dtypes.NUMPY[dtype], copy=False)

    def bitcast(self, array: Array, dtype: str) -> Array:
        return array.view(dtypes.NUMPY[dtype])

    def region(self, array: Array) -> Region:
        # A scalar has no memory to point to, and asking `writeable` of a broadcast array warns.
        address = 0 if self.is_lazy(array) else self.address(array)
        writable = bool(address) and array.flags.num & WRITE_FLAGS == 0x400
        return Region(address, array.shape, array.strides, array.itemsize, writable)

    def layout(self, array: Array) -> Hashable:
        return array.dtype, self.region(self.plain(array))._replace(address=0)

    def blank(self, layout: Any, like: Array) -> Array:
        dtype, region = layout
        low, high = extent(region)
        memory = np.zeros(max(0, high - low), np.uint8)
        memory.flags.writeable = region.writable
        return np.ndarray(region.shape, dtype, memory, -low, region.strides)

    def address(self, array: Array) -> int:
        # PyArray_DATA of NumPy's C interface. `array.ctypes.data` takes ten times as long.
        return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value

    def allocator(self, shape: Shape, dtype: str) -> Callable[[], Array]:
        return functools.partial(np.empty, shape, dtypes.NUMPY[dtype])


NUMPY = NumPy("NumPy", np)


def cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def surely(condition: Any) -> bool:
    """Whether a comparison of lengths is known to hold. False if it depends on traced data."""
    if type(condition) is bool:
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def differ(a: Shape, b: Shape) -> bool:
    """Whether two shapes are `surely` not the same."""
    return len(a) != len(b) or any(surely(m != n) for m, n in zip(a, b, strict=True))


def under_dynamo() -> bool:
    """Whether `torch.compile` is tracing the caller."""
    torch = imported("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def within_compile() -> bool:
    """Whether `torch.compile` would trace what the caller calls, even if it skips the caller."""
    torch = imported("torch")
    return torch is not None and bool(
        torch.compiler.is_dynamo_compiling()
        or torch._C._dynamo.eval_frame.get_eval_frame_callback()
    )


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, wrapped so that `torch.compile` breaks the graph and traces none of it."""
    return imported("torch").compiler.disable(function)  # type: ignore[no-any-return]
