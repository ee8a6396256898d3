"""Repeats a small operation without the checks in Python, which take longer than its arithmetic.

The handlers of `tables.BY_LAYOUT` decide everything from layouts and options, never from values.
So if one has left an operation to torch, or has made a single native call on the operation's own
tensors, it would do so again for the same layouts and options. A `_Repeat` then does just that.
"""

from __future__ import annotations

import enum
import operator
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits.arrays import memory
from samebits.arrays.caches import ByArrays
from samebits.arrays.torch import TORCH
from samebits.autodiff.torch import is_direct
from samebits.targets import dispatch
from samebits.targets.llvm.target import NativeCall
from samebits.targets.survey import surveyor
from samebits.torch.scope.operands import is_constant
from samebits.torch.scope.tables import STOCK


class _Repeat:
    """A native call again, on the tensors at some other addresses."""

    def __init__(self, call: dispatch.Logged, tensors: list[Tensor], result: Tensor) -> None:
        assert isinstance(call.executable, NativeCall)
        self._run, self._numbers = call.executable.run, call.numbers
        self._constants = list(filter(is_constant, call.arguments.arrays))
        self._fixed = memory.pack_addresses(_addresses(self._constants))
        places = _addresses([*tensors, *self._constants])
        picks = map(places.index, _addresses(call.arguments.arrays))
        self._spans = [slice(8 * i, 8 * i + 8) for i in picks]
        self._allocators = list(map(TORCH.allocator_like, [result, *call.results[1:]]))
        self._pack = struct.Struct(f"{len(self._allocators)}Q").pack

    @staticmethod
    def fits(call: dispatch.Logged, tensors: list[Tensor], result: Tensor) -> bool:
        """Whether the call read only `tensors` and constants, and `result` is all of its first."""
        executable, (arrays, *_), _, (first, *_) = call
        places = _addresses([*tensors, *filter(is_constant, arrays)])
        return (
            isinstance(executable, NativeCall)
            and executable.needs_only_addresses
            and all(place and places.count(place) == 1 for place in _addresses(arrays))
            and (result.data_ptr(), result.nbytes) == (first.data_ptr(), first.nbytes)
            and memory.is_dense(TORCH.region(result))
        )

    def __call__(self, addresses: bytes) -> Tensor:
        with torch._C._DisableTorchDispatch():
            fresh: list[Tensor] = list(map(operator.call, self._allocators))
        arguments = b"".join(map((addresses + self._fixed).__getitem__, self._spans))
        self._run(arguments, self._pack(*map(Tensor.data_ptr, fresh)), self._numbers)
        return fresh[0]


class _Other(enum.Enum):
    """What else may be known of an operation with some layouts and options."""

    IS_STOCK = enum.auto()
    NEEDS_HANDLER = enum.auto()


_IS_STOCK, _NEEDS_HANDLER = _Other
_known: ByArrays[_Repeat | _Other] = ByArrays()


def with_repeats(compute: Callable[[Any, Any, Any], Any]) -> Callable[[Any, Any, Any], Any]:
    """A function like `compute`, which takes the scope's mode, arguments and keywords."""

    def run(mode: Any, args: Any, kwargs: Any) -> Any:
        tensors = [x for x in args if isinstance(x, Tensor)]
        if not (tensors and (plain := surveyor(TORCH)(tensors))):
            return compute(mode, args, kwargs)
        # As text, 1, 1.0 and True differ, and so do 0.0 and -0.0.
        options = (kwargs or len(tensors) < len(args)) and repr(
            [kwargs, *[... if isinstance(x, Tensor) else x for x in args]]
        )
        key = compute, plain.layout, options, torch.get_default_dtype(), dispatch.diversion()
        known = _known.get(key)
        if known is _IS_STOCK:
            return STOCK
        if known is _NEEDS_HANDLER or not is_direct(tensors):
            return compute(mode, args, kwargs)
        if known:
            return known(plain.addresses)  # type: ignore[operator]
        with dispatch.logged() as calls:
            result = compute(mode, args, kwargs)
        _known.keep(key, _learned(calls, tensors, result), len(tensors))
        return result

    return run


def _learned(calls: list[dispatch.Logged], tensors: list[Tensor], result: Any) -> _Repeat | _Other:
    if result is STOCK:
        return _IS_STOCK
    is_one_call = len(calls) == 1 and _Repeat.fits(calls[0], tensors, result)
    return _Repeat(calls[0], tensors, result) if is_one_call else _NEEDS_HANDLER


def _addresses(tensors: list[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))
