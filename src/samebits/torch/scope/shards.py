"""Operations whose results would depend on how a DTensor is sharded. They run on it gathered."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map

from samebits.arrays.modules import imported
from samebits.optim import callers
from samebits.torch.sharding import is_distributed, whole

_NORMS = "_foreach_norm", "_foreach_powsum", "linalg__powsum", "dot", "vdot"
_PRODUCTS = "mm", "addmm", "bmm", "baddbmm"


def _split_axes(x: Any) -> set[int]:
    return {p.dim for p in x.placements if hasattr(p, "dim")} if is_distributed(x) else set()


def _gathered(x: Any) -> Any:
    if not _split_axes(x):
        return x
    copy = imported("torch.distributed.tensor").Replicate()
    return x.redistribute(placements=[copy if hasattr(p, "dim") else p for p in x.placements])


def _by_name(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip((x.name for x in op._schema.arguments), args, strict=False), **kwargs)


def route_of(op: OpOverload, args: Any, kwargs: Any) -> Callable[..., Any] | None:
    """The handler for an operation on sharded DTensors, or None to leave it to the subclass."""
    name = getattr(op, "_opname", "")
    if not (name and any(map(_split_axes, tree_leaves((args, kwargs))))):
        return None
    # A model's products and attention are split on purpose, by tensor parallelism.
    if name in _PRODUCTS:
        return _on_wholes if any(callers.within("torch.optim")) else None
    if torch.Tag.nondeterministic_seeded in op.tags:
        return None if "attention" in name else _drawn_whole
    if name in _NORMS:
        return _on_wholes
    if torch.Tag.reduction not in op.tags or not (split := _split_axes(args[0])):
        return None
    dim = _by_name(op, args, kwargs).get("dim")
    axes = [x % args[0].ndim for x in tree_leaves(dim) if x is not None]
    return _on_wholes if not axes or split.intersection(axes) else None


def _on_wholes(op: OpOverload, args: Any, kwargs: Any) -> Any:
    if op._opname.startswith("_foreach_") and len(args[0]) > 1:  # One whole at a time.
        return [op([x], *args[1:], **kwargs)[0] for x in args[0]]
    return op(*tree_map(_gathered, args), **kwargs)


def _drawn_whole(op: OpOverload, args: Any, kwargs: Any) -> Any:
    given = _by_name(op, args, kwargs)
    like, wholes = next(filter(is_distributed, given.values())), tree_map(whole, given)
    drawn, written = op(**wholes), {}
    for name in (x.name for x in op._schema.arguments if x.is_write):
        written[wholes[name]] = given[name].copy_(_spread(wholes[name], given[name]))
    return tree_map(lambda x: written[x] if x in written else _spread(x, like), drawn)


def _spread(x: torch.Tensor, like: Any) -> Any:
    """`x` sharded as `like` is, or replicated if their shapes differ."""
    if not is_distributed(like):
        return x
    return imported("torch.distributed.tensor").distribute_tensor(
        x, like.device_mesh, like.placements if x.shape == like.shape else None, src_data_rank=None
    )
