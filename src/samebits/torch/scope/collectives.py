"""Sums over processes. Each process gathers the terms, and adds them in the order of the ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.torch.scope.operands import is_integral
from samebits.torch.scope.tables import STOCK, Unsupported, composed

_SUM, _MEAN, _, _MIN, _MAX = range(5)


def _reduce(out: Tensor, x: Tensor, group: Any, how: Any, scatters: bool) -> Any:
    """Returns a work that has ended. DDP reads the result from its future."""
    if how.op() not in (_SUM, _MEAN, _MIN, _MAX):
        raise Unsupported("with this ReduceOp")
    group = torch.distributed.ProcessGroup.unbox(group)
    terms, own = x.new_empty(group.size(), out.numel()), x.reshape(-1).contiguous()
    if scatters:
        torch.distributed.all_to_all_single(terms.view(-1), own, group=group)
    else:
        torch.distributed.all_gather(list(terms), own, group)
    reduce: Any = {_SUM: torch.sum, _MEAN: torch.mean, _MIN: torch.amin, _MAX: torch.amax}[how.op()]
    out.copy_(reduce(terms, 0).view(out.shape))
    future: Any = torch.futures.Future()
    future.set_result([out])
    bindings: Any = torch._C._distributed_c10d
    return bindings._create_work_from_future(future).boxed()


@composed("c10d::allreduce_")
def _all_reduce(tensors: Sequence[Tensor], group: Any, how: Any, *_: Any) -> Any:
    if is_integral(tensors[0].dtype):
        return STOCK
    (x,) = tensors
    return tensors, _reduce(x, x, group, how, False)


@composed("c10d::_reduce_scatter_base_")
def _reduce_scatter(out: Tensor, x: Tensor, group: Any, how: Any, *_: Any) -> Any:
    return STOCK if is_integral(x.dtype) else (out, _reduce(out, x, group, how, True))
