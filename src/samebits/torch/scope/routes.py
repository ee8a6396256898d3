"""Decides, once for each operation, how the scope runs it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from samebits.arrays.torch_modes import count_writes
from samebits.torch.scope import (  # noqa: F401  (They fill the tables.)
    algebra,
    collectives,
    draws,
    indexing,
    layers,
    losses,
    norms,
    optimizers,
    ordering,
    pointwise,
    preconditions,
    products,
    recurrent,
    reductions,
    windows,
)
from samebits.torch.scope import tables as t
from samebits.torch.scope.operands import Pointwise, holds_floats, is_ordinary
from samebits.torch.scope.refusals import explained, refusal
from samebits.torch.scope.repeats import with_repeats

Route: TypeAlias = Callable[[Any, Any, Any], Any]
"""Takes the scope's mode, which is off, and an operation's arguments and keywords."""

_IMPLICIT, _EXPLICIT = DispatchKey.CompositeImplicitAutograd, DispatchKey.CompositeExplicitAutograd


@functools.cache
def route_of(op: OpOverload) -> Route | None:
    """The route of an operation, or None if it is exact whatever it is given."""
    name = t.name_of(op)
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    names = [name, name[:-1]] if name.endswith("_") and not name.endswith("__") else [name]
    if t.EXACT.intersection(names) or op.namespace == "samebits":
        return None
    if not torch._C._dispatch_has_kernel(op.name()):  # A question of TorchScript's, such as a size.
        return None
    if has(_IMPLICIT) and not has(DispatchKey.CPU):
        return within(functools.partial(op._op_dk, _IMPLICIT))
    for key in names:
        if handler := t.KERNELS.get(key):
            return _in_form(op, key, _outside(handler))
        if handler := t.COMPOSED.get(key) or t.LAYERS.get(key):
            return _in_form(op, key, within(handler))
    if has(_EXPLICIT) and (name in t.MADE_OF_OTHERS or name.startswith("_foreach_")):
        return within(functools.partial(_by_others, op))
    for key in t.DECOMPOSED.intersection(names):
        if key != name or any(argument.is_out for argument in op._schema.arguments):
            return _in_form(op, key, within(getattr(torch.ops.aten, key)))
        if op in decomposition_table:
            return _in_form(op, key, within(decomposition_table[op]))
    if op.namespace == "prims" and hasattr(op, "impl_aten"):  # What decompositions are made of.
        return within(op.impl_aten)
    return None if op.is_view else functools.partial(_only_on_integers, op)


def functional_overloads(name: str) -> list[OpOverload]:
    """The overloads of an operation that write to no argument."""
    packet = getattr(torch.ops.aten, name)
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    known = (op for op in overloads if torch._C._dispatch_has_kernel(op.name()))
    return [op for op in known if not op._schema.is_mutable and op._overloadname != "vec"]


def _by_others(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    count_writes(op, args)
    return op._op_dk(_EXPLICIT, *args, **kwargs)


def _outside(handler: t.Handler) -> Route:
    return lambda mode, args, kwargs: handler(*args, **kwargs)


def within(handler: t.Handler) -> Route:
    """The route that calls a handler with the scope on, so that all it calls is routed in turn."""

    def route(mode: Any, args: Any, kwargs: Any) -> Any:
        torch._C._push_on_torch_dispatch_stack(mode)
        try:
            return handler(*args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    return route


def _in_form(op: OpOverload, name: str, compute: Route) -> Route:
    """The route of `op`, the plain, in-place or `out=` form of `name`. `compute` runs the plain."""
    outs = [argument.name for argument in op._schema.arguments if argument.is_out]
    is_in_place, check = name != t.name_of(op), t.PRECONDITIONS.get(name)

    def computed(mode: Any, args: Any, kwargs: Any) -> Any:
        if not all(map(is_ordinary, args)):
            return _only_on_integers(op, mode, args, kwargs, " on sparse or nested tensors")
        given = {k: x for k, x in kwargs.items() if k not in outs} if outs else kwargs
        if outs and name in t.TYPED_BY_OUT and given.get("dtype") is None:
            given["dtype"] = kwargs[outs[0]].dtype
        if check:
            explained(op, check, args, {})
        result = explained(op, compute, (mode, args, given), {})
        if result is t.STOCK:
            return result
        if type(result) is Pointwise:
            if is_in_place and result.overwrites(args[0]):
                return args[0]
            result = explained(op, result.result, (), {})
        if is_in_place:
            return _written(op, args[0], result)
        if len(outs) > 1:
            pairs = zip(outs, result, strict=True)
            return tuple(_written(op, kwargs[k].resize_(x.shape), x) for k, x in pairs)
        return _written(op, kwargs[outs[0]].resize_(result.shape), result) if outs else result

    is_quick = name in t.BY_LAYOUT and not (is_in_place or outs)
    run = with_repeats(computed) if is_quick else computed

    def route(mode: Any, args: Any, kwargs: Any) -> Any:
        if sys.float_info.min / 2 == 0:
            raise RuntimeError(
                "torch.set_flush_denormal(True) changes the results of only some threads, so it "
                "cannot be on under samebits.torch.reproducible(). Turn it off."
            )
        result = run(mode, args, kwargs)
        return op._op(*args, **kwargs) if result is t.STOCK else result

    return route


def _written(op: OpOverload, target: Tensor, result: Tensor) -> Tensor:
    if target.shape != result.shape or not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(
            f"{t.name_of(op)} cannot write a {result.dtype} result of shape {list(result.shape)} "
            f"to a {target.dtype} tensor of shape {list(target.shape)}."
        )
    return target.copy_(result)


def _only_on_integers(op: OpOverload, mode: Any, args: Any, kwargs: Any, case: str = "") -> Any:
    """Run an operation that no table has, if it is on integers or meta tensors. Else refuse it."""
    given = tree_leaves((args, kwargs))
    if any(isinstance(x, Tensor) and x.is_meta for x in given):
        return op._op(*args, **kwargs)
    is_inexact = torch.Tag.nondeterministic_seeded in op.tags or t.name_of(op) in t.NEVER_EXACT
    if not (is_inexact or any(map(holds_floats, given))):
        result = op._op(*args, **kwargs)
        if not any(map(holds_floats, tree_leaves(result))):
            return result
    raise refusal(op, case)
