"""Keeps a forward pass and its backward pass on one side of the scope."""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

_OVERLAPPING = "expand", "unfold", "as_strided"
"""The views whose gradients are sums."""
_next_node = torch._C._autograd._get_sequence_nr


class _Thread(threading.local):
    closed_at = 0
    """The number of the first node that autograd made after this thread's last scope."""


_THREAD = _Thread()


class Guard:
    """That of an outermost scope. `is_open` tells whether any scope is open when it is called."""

    def __init__(self, is_open: Callable[[], object]) -> None:
        self._outside = range(_THREAD.closed_at, _next_node())
        self._results: collections.deque[Callable[[], Any]] = collections.deque(maxlen=64)
        """The latest. Autograd gives them their nodes only after we have seen them."""

        def require_scope(grads: object) -> None:
            if not is_open():
                raise RuntimeError(
                    "This graph was built under samebits.torch.reproducible(), but its backward "
                    "pass runs outside, where torch's own kernels would compute the gradients. "
                    "Call backward() or autograd.grad() within the scope too."
                )

        self._hook = require_scope

    def note(self, op: OpOverload, args: Any, result: Any) -> None:
        """See to it that no gradient flows through a result outside the scope."""
        if not torch.is_grad_enabled():
            # Otherwise this is the forward pass of an autograd.Function, such as a checkpoint.
            if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
                return
        elif torch._C._any_requires_grad(*args) and (not op.is_view or op._opname in _OVERLAPPING):
            self._hook_results()
            self._refuse_recomputing()
        else:
            return
        first = result[0] if isinstance(result, tuple | list) and result else result
        if isinstance(first, Tensor):
            self._results.append(weakref.ref(first))

    def close(self) -> None:
        """Call it when the scope has ended."""
        self._hook_results()
        _THREAD.closed_at = _next_node()

    def _hook_results(self) -> None:
        while self._results:
            if (x := self._results.pop()()) is not None and x.requires_grad:
                # A write to a view puts its node on the base.
                for own in (x, x._base if x._version else None):
                    if own is not None and (node := own.grad_fn):
                        node.register_prehook(self._hook)

    def _refuse_recomputing(self) -> None:
        node = torch._C._current_autograd_node()
        if node and node._sequence_nr() in self._outside:
            raise RuntimeError(
                "This graph was built outside samebits.torch.reproducible(), but its backward pass "
                "runs within, where a checkpoint would be recomputed with other numbers. Run the "
                "forward pass within the scope too."
            )
