"""Collectives. For a sum, a process gathers the terms, and adds them in the order of the ranks.

Each waits for its work to end. A callback would otherwise run on a thread that has no scope.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samebits.torch.scope.operands import is_integral
from samebits.torch.scope.tables import COMPOSED, KERNELS, Handler, Unsupported

_SUM, _MEAN, _, _MIN, _MAX = range(5)
_MOVING = """
    allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_ alltoall_
    alltoall_base_ barrier broadcast_ gather_ scatter_
"""


def _awaited(name: str, *args: Any, **kwargs: Any) -> Any:
    result = getattr(torch.ops.c10d, name)(*args, **kwargs)
    if (work := result[-1] if isinstance(result, tuple) else result) is not None:
        work.wait()
    return result


for _name in _MOVING.split():
    KERNELS[f"c10d::{_name}"] = functools.partial(_awaited, _name)


def _reduction(name: str) -> Callable[[Handler], Handler]:
    """Registers a handler for floats. Integers are the backend's, as no order can matter."""

    def register(of_floats: Handler) -> Handler:
        def handler(first: Any, *rest: Any) -> Any:
            if not is_integral((first if isinstance(first, Tensor) else first[0]).dtype):
                return of_floats(first, *rest)
            with torch._C._DisableTorchDispatch():
                return _awaited(name, first, *rest)

        COMPOSED[f"c10d::{name}"] = handler
        return of_floats

    return register


def _total(x: Tensor, group: Any, how: Any, parts: int = 1) -> Tensor:
    """`x` reduced over all processes, flat. With several `parts`, only this process's part."""
    if how.op() not in (_SUM, _MEAN, _MIN, _MAX):
        raise Unsupported("with this ReduceOp")
    group, own = dist.ProcessGroup.unbox(group), x.reshape(-1).contiguous()
    terms = x.new_empty(group.size(), len(own) // parts)
    if parts > 1:
        dist.all_to_all_single(terms.view(-1), own, group=group)
    else:
        dist.all_gather(list(terms), own, group)
    reduce: Any = {_SUM: torch.sum, _MEAN: torch.mean, _MIN: torch.amin, _MAX: torch.amax}[how.op()]
    return reduce(terms, 0)  # type: ignore[no-any-return]


def _ended(results: Sequence[Tensor]) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(list(results))
    bindings: Any = torch._C._distributed_c10d
    return bindings._create_work_from_future(future).boxed()


@_reduction("allreduce_coalesced_")
def _all_reduce_each(tensors: Sequence[Tensor], group: Any, how: Any, *_: Any) -> Any:
    for x, total in [(x, _total(x, group, how)) for x in tensors]:  # A tensor may be listed twice.
        x.copy_(total.view(x.shape))
    return _ended(tensors)


@_reduction("allreduce_")
def _all_reduce(tensors: Sequence[Tensor], group: Any, how: Any, *_: Any) -> Any:
    if len(tensors) > 1:
        raise Unsupported("of several tensors in one process")
    _all_reduce_each(tensors, group, how)
    # The broadcast changes no value. DDP's own hooks need the future of a real `Work`.
    return torch.ops.c10d.broadcast_([tensors[0].contiguous()], group, 0, 0, True)


@_reduction("reduce_")
def _reduce(tensors: Sequence[Tensor], group: Any, how: Any, root: int, *_: Any) -> Any:
    is_root = dist.ProcessGroup.unbox(group).rank() == root
    return _all_reduce_each(tensors if is_root else [x.clone() for x in tensors], group, how)


@_reduction("reduce_scatter_tensor_coalesced_")
def _scatter_each(outs: Sequence[Tensor], tensors: Any, group: Any, how: Any, *_: Any) -> Any:
    count = dist.ProcessGroup.unbox(group).size()
    for out, x in zip(outs, tensors, strict=True):
        out.copy_(_total(x, group, how, count).view(out.shape))
    return _ended(outs)


@_reduction("_reduce_scatter_base_")
def _scatter(out: Tensor, x: Tensor, group: Any, how: Any, *_: Any) -> Any:
    return out, _scatter_each([out], [x], group, how)


@_reduction("reduce_scatter_")
def _scatter_list(outs: Sequence[Tensor], lists: Any, group: Any, how: Any, *_: Any) -> Any:
    if len({x.numel() for x in lists[0]}) > 1:
        raise Unsupported("of parts with different sizes")
    return outs, _scatter_each(outs, [torch.cat([x.flatten() for x in lists[0]])], group, how)
