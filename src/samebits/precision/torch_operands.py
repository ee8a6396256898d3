"""Casts the operands of those torch functions that refuse mixed dtypes to a single dtype.

A layer casts its inputs and weights, but its forward pass can make wider tensors, as by adding a
float32 buffer. Only a call that torch would refuse is changed, unlike under `torch.autocast`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.nn import functional
from torch.overrides import _get_current_function_mode_stack

from samebits.arrays import dtypes
from samebits.arrays.library import under_dynamo
from samebits.arrays.torch_modes import ABOVE, OwnFunctionMode
from samebits.precision.casts import cast_tree

Rule = Callable[[Any, Sequence[Any], dict[str, Any], str], Any]
"""Calls a function, given its arguments and the layer's `compute` dtype."""


def _dtypes(operands: Sequence[Any]) -> set[str]:
    """The dtypes of the floating tensors among the operands, or in lists among them."""
    flat = [x for y in operands for x in (y if isinstance(y, list | tuple) else [y])]
    return {dtypes.name_of(x.dtype) for x in flat if isinstance(x, Tensor)} & set(dtypes.FLOATS)


def _widest(args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    return dtypes.compute_dtype(*_dtypes([*args, *kwargs.values()]))


def _call(function: Any, args: Sequence[Any], kwargs: dict[str, Any], dtype: str) -> Any:
    args, kwargs = cast_tree((args, kwargs), dtype, variables=False)
    return function(*args, **kwargs)


def _product(function: Any, args: Sequence[Any], kwargs: dict[str, Any], compute: str) -> Any:
    """All operands get the `compute` dtype."""
    return _call(function, args, kwargs, compute)


def _wide(function: Any, args: Sequence[Any], kwargs: dict[str, Any], compute: str) -> Any:
    """All operands are widened."""
    return _call(function, args, kwargs, _widest(args, kwargs))


def _given(args: Sequence[Any], kwargs: dict[str, Any], names: Sequence[str]) -> list[Any]:
    """The first arguments of a call, however they were passed."""
    return [args[i] if i < len(args) else kwargs.get(name) for i, name in enumerate(names)]


def _product_of(*factors: str) -> Rule:
    """For a product whose bias or mask torch accepts in a wider dtype than the `factors`."""

    def rule(function: Any, args: Sequence[Any], kwargs: dict[str, Any], compute: str) -> Any:
        found = _dtypes(_given(args, kwargs, factors))
        if len(found) > 1:
            return _product(function, args, kwargs, compute)
        if _widest(args, kwargs) in found:
            return _wide(function, args, kwargs, compute)
        return function(*args, **kwargs)

    return rule


def _linear(function: Any, args: Sequence[Any], kwargs: dict[str, Any], compute: str) -> Any:
    """For some layouts torch takes a bias of another dtype, and adds it in this way."""
    x, weight, bias = _given(args, kwargs, ["input", "weight", "bias"])
    if x.dtype == weight.dtype:
        return function(x, weight).add_(bias)
    return _product(function, args, kwargs, compute)


def _einsum(function: Any, args: Sequence[Any], kwargs: dict[str, Any], compute: str) -> Any:
    """Torch refuses two dtypes only where it sums their products.

    With more than two operands it may widen a partial product first, so then all are widened.
    """
    equation, *operands = args
    operands = list(operands[0]) if isinstance(operands[0], list | tuple) else operands
    terms, arrow, kept = equation.replace(" ", "").partition("->")
    summed: dict[str, list[Tensor]] = {}
    for term, x in zip(terms.split(","), operands, strict=False):
        head, _, tail = term.partition("...")
        letters = [*head, *["."] * (x.ndim - len(head + tail)), *tail]
        for letter, length in zip(letters, x.shape, strict=False):
            if length != 1 and letter not in (kept if arrow else "."):
                summed.setdefault(letter, []).append(x)
    if any(len(_dtypes(group)) > 1 for group in summed.values()):
        return (_product if len(operands) == 2 else _wide)(function, args, kwargs, compute)
    return function(*args, **kwargs)


def _norm(place: int) -> Rule:
    """Widens only the weight, argument `place`, and the bias. Torch then accepts a half input."""

    def rule(function: Any, args: Sequence[Any], kwargs: dict[str, Any], compute: str) -> Any:
        affine = args[place : place + 2], {k: kwargs[k] for k in ("weight", "bias") if k in kwargs}
        wide = _widest(args, kwargs)
        unnamed, named = cast_tree(affine, wide, variables=False)
        return function(*args[:place], *unnamed, *args[place + 2 :], **kwargs | named)

    return rule


def _of_labels(function: Any, args: Sequence[Any], kwargs: dict[str, Any], compute: str) -> Any:
    """Torch accepts mixed dtypes with soft labels, and `reproducible` does with any labels."""
    _, labels = _given(args, kwargs, ["input", "target"])
    is_reproducible = not under_dynamo() and torch._C._dispatch_tls_is_dispatch_key_included(ABOVE)
    if labels.is_floating_point() or is_reproducible:
        return function(*args, **kwargs)
    return _wide(function, args, kwargs, compute)


def _inner(function: Any, args: Sequence[Any], kwargs: dict[str, Any], compute: str) -> Any:
    """With a scalar it is a plain multiplication, which takes any dtypes."""
    if all(x.ndim for x in _given(args, kwargs, ["input", "other"])):
        return _product(function, args, kwargs, compute)
    return function(*args, **kwargs)


def _binary(function: Any, args: Sequence[Any], kwargs: dict[str, Any], compute: str) -> Any:
    """Torch takes a weight of any dtype."""
    if len(_dtypes(_given(args, kwargs, ["input", "target"]))) > 1:
        return _wide(function, args, kwargs, compute)
    return function(*args, **kwargs)


def _for(rule: Rule, names: str) -> dict[Any, Rule]:
    """A rule for the functions and methods that have these names."""
    homes = torch, Tensor, functional, torch.linalg
    return {
        getattr(home, name): rule for name in names.split() for home in homes if hasattr(home, name)
    }


_RULES = {
    **_for(_product, "matmul __matmul__ __rmatmul__ mm bmm mv dot vdot vecdot tensordot"),
    **_for(_product, "addmm addmv addbmm baddbmm multi_dot conv1d conv2d conv3d conv_tbc prelu"),
    **_for(_product_of("input", "weight"), "conv_transpose1d conv_transpose2d conv_transpose3d"),
    **_for(_product_of("query", "key", "value"), "scaled_dot_product_attention"),
    **_for(_linear, "linear"),
    **_for(_einsum, "einsum"),
    **_for(_norm(2), "layer_norm group_norm"),
    functional.batch_norm: _norm(3),
    **_for(_of_labels, "cross_entropy nll_loss"),
    **_for(_wide, "bilinear grid_sample cdist"),
    **_for(_inner, "inner"),
    **_for(_binary, "binary_cross_entropy"),
}


def _is_plain(types: Sequence[type], kwargs: dict[str, Any]) -> bool:
    """A tensor's subclass and `torch.autocast` have their own rules, and `out` cannot be cast."""
    is_cast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    return not is_cast and kwargs.get("out") is None and all(kind is Tensor for kind in types)


class _Mode(OwnFunctionMode):
    def __init__(self, compute: str) -> None:
        self.compute = compute

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is tag_activation_checkpoint:  # Dynamo would trace its body without the mode.
            args = [functools.partial(matched, self.compute, args[0]), *args[1:]]
        rule = _RULES.get(function)
        if rule and len(_dtypes([*args, *kwargs.values()])) > 1 and _is_plain(types, kwargs):
            return rule(function, args, kwargs, self.compute)
        return function(*args, **kwargs)


_MODES = {name: _Mode(name) for name in dtypes.FLOATS}


def current() -> str | None:
    """The `compute` dtype of our innermost mode, or None if there is none."""
    modes = reversed(_get_current_function_mode_stack())
    return next((mode.compute for mode in modes if isinstance(mode, _Mode)), None)


def _on_top() -> str | None:
    """As `current`, but None if a foreign mode lies above ours, which then cannot be popped."""
    count = torch._C._len_torch_function_stack()
    top = torch._C._get_function_stack_at(count - 1) if count else None
    return top.compute if isinstance(top, _Mode) else None


def matched(compute: str | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function under our mode for `compute`. With None, our mode is popped if on top."""
    outer = _on_top()
    if outer == compute:
        return function(*args, **kwargs)
    _replace(outer, compute)
    try:
        return function(*args, **kwargs)
    finally:
        _replace(compute, outer)


def unmatched(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function of ours without the mode, which would only slow it down."""
    if under_dynamo():
        return function(*args, **kwargs)
    return matched(None, function, *args, **kwargs)


def _replace(old: str | None, new: str | None) -> None:
    if old is not None:
        torch._C._pop_torch_function_stack()
    if new is not None:
        torch._C._push_on_torch_function_stack(_MODES[new])
