"""Keeps a forward pass and its backward pass on one side of the scope."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

_OVERLAPPING = "expand", "unfold", "as_strided"
"""The views whose gradients are sums."""
_MOST_KEYS = 1 << 16
_KEYS: collections.OrderedDict[tuple[int, ...], None] = collections.OrderedDict()
"""The keys of the latest random draws within any scope."""


class Guard:
    """The guard of an outermost scope. `is_open()` tells whether any scope is open."""

    def __init__(self, is_open: Callable[[], object]) -> None:
        self._results: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        """Results that still need the hook. Autograd sets a `grad_fn` only after `note` has run."""

        def require_scope(grads: object) -> None:
            if not is_open():
                raise RuntimeError(
                    "This graph was built under samebits.torch.reproducible(), but its backward "
                    "pass runs outside, where torch's own kernels would compute the gradients. "
                    "Call backward() or autograd.grad() within the scope too."
                )

        self._hook = require_scope

    def note(self, op: OpOverload, args: Any, result: Any) -> None:
        """Note an operation's results, so that a backward pass through them needs an open scope."""
        if not torch.is_grad_enabled():
            # Otherwise this is the forward pass of an autograd.Function, such as a checkpoint.
            if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
                return
        elif not torch._C._any_requires_grad(*args):
            return
        else:
            self.hook_results()  # A view may outlive the result that it was taken from.
            if op.is_view and op._opname not in _OVERLAPPING:
                return
        for x in result if isinstance(result, tuple | list) else [result]:
            if isinstance(x, Tensor):
                self._results[id(x)] = x

    def hook_results(self) -> None:
        """Put the hook on the `grad_fn` of each noted result. Call it also when the scope ends."""
        results = [x for x in self._results.values() if x.requires_grad]
        self._results.clear()
        for x in results:
            for own in (x, x._base if x._version else None):  # A write to a view is the base's.
                if own is not None and (node := own.grad_fn):
                    node.register_prehook(self._hook)


def note_draw(key: tuple[int, ...]) -> None:
    """Remember a draw's key. Raise if a checkpoint is recomputed with one that is not known."""
    is_recomputing = torch._C._current_autograd_node() is not None and torch.is_grad_enabled()
    if not is_recomputing:
        _KEYS.pop(key, None)
        _KEYS[key] = None
        if len(_KEYS) > _MOST_KEYS:
            _KEYS.popitem(last=False)
    elif key not in _KEYS:
        raise RuntimeError(
            "This checkpoint would be recomputed with other random numbers than it first had. It "
            "was built outside samebits.torch.reproducible(), or with preserve_rng_state=False. "
            "Run the forward pass within the scope too, and let it restore the generator."
        )
