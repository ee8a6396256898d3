"""Repeats a small operation without Python's checks, which take longer than its arithmetic.

The handlers of `tables.BY_LAYOUT` decide everything from layouts and options, never from values.
So if one has left an operation to torch, or has made a single native call on the operation's own
tensors, it would do so again for the same layouts and options. A shortcut then does just that.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.arrays import memory
from samebits.arrays.caches import ByArrays
from samebits.arrays.torch import TORCH
from samebits.autodiff.torch import is_direct
from samebits.targets import dispatch
from samebits.targets.survey import surveyor
from samebits.torch.scope.operands import is_constant
from samebits.torch.scope.tables import STOCK

Shortcut = Callable[[bytes], Any]
"""From the addresses of an operation's tensors to what its handler would return."""
_NEW: Any = object()
_known: ByArrays[Shortcut | None] = ByArrays()


def with_shortcuts(compute: Callable[[Any, Any, Any], Any]) -> Callable[[Any, Any, Any], Any]:
    """A function like `compute`, which takes the scope's mode, arguments and keywords."""

    def run(mode: Any, args: Any, kwargs: Any) -> Any:
        tensors = [x for x in args if isinstance(x, Tensor)]
        found = tensors and surveyor(TORCH)(tensors)
        if not found:
            return compute(mode, args, kwargs)
        # As text, 1, 1.0 and True differ, and so do 0.0 and -0.0.
        has_options = kwargs or len(tensors) < len(args)
        options = has_options and repr(
            ([... if isinstance(x, Tensor) else x for x in args], kwargs)
        )
        key = compute, found.layout, options, torch.get_default_dtype(), dispatch.diversion()
        shortcut = _known.get(key, _NEW)
        if shortcut is STOCK:
            return STOCK
        if shortcut is None or not is_direct(tensors):
            return compute(mode, args, kwargs)
        if shortcut is not _NEW:
            return shortcut(found.addresses)
        with dispatch.logged() as calls:
            result = compute(mode, args, kwargs)
        _known.keep(key, _shortcut(tensors, calls, result), len(tensors))
        return result

    return run


def _shortcut(
    tensors: list[Tensor], calls: Sequence[dispatch.Logged], result: Any
) -> Shortcut | None:
    if result is STOCK:
        return STOCK
    if len(calls) != 1 or not isinstance(result, Tensor):
        return None
    ((executable, arguments, numbers, (first, *hints)),) = calls
    if not getattr(executable, "needs_only_addresses", False) or arguments.originals:
        return None
    is_whole = result.nbytes == first.nbytes and memory.is_dense(TORCH.region(result))
    constants = [x for x in arguments.arrays if is_constant(x)]
    places = [x.data_ptr() for x in (*tensors, *constants)]
    wanted = [x.data_ptr() for x in arguments.arrays]
    if not is_whole or result.data_ptr() != first.data_ptr():
        return None
    if not all(place and places.count(place) == 1 for place in wanted):
        return None
    allocators = [TORCH.allocator_like(x) for x in (result, *hints)]
    spans = [slice(8 * i, 8 * i + 8) for i in map(places.index, wanted)]
    pack, run = struct.Struct(f"{len(allocators)}Q").pack, executable.run
    fixed = memory.pack_addresses(places[len(tensors) :])
    picks = operator.itemgetter(*spans, slice(0))

    def shortcut(addresses: bytes, kept: object = constants) -> Tensor:
        with torch._C._DisableTorchDispatch():
            fresh = list(map(operator.call, allocators))
        run(b"".join(picks(addresses + fixed)), pack(*map(Tensor.data_ptr, fresh)), numbers)
        return fresh[0]

    return shortcut
