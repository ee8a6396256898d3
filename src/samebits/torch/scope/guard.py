"""Keeps a forward pass and its backward pass on one side of the scope."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

_OVERLAPPING = "expand", "unfold", "as_strided"
"""The views whose gradients are sums."""


class Guard:
    """That of an outermost scope. `is_open` tells whether any scope is open when it is called."""

    def __init__(self, is_open: Callable[[], object]) -> None:
        self._results: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        """Autograd gives them their nodes only after we have seen them."""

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
            self.hook_results()
            _refuse_a_checkpoint_from_outside()
        else:
            return
        for x in result if isinstance(result, tuple | list) else [result]:
            if isinstance(x, Tensor):
                self._results[id(x)] = x

    def hook_results(self) -> None:
        """Call it also when the scope has ended."""
        results = [x for x in self._results.values() if x.requires_grad]
        self._results.clear()
        for x in results:
            for own in (x, x._base if x._version else None):  # A write to a view is the base's.
                node: Any = None if own is None else own.grad_fn
                if node:
                    node.register_prehook(self._hook)
                    if _is_checkpoint(node):
                        node.metadata["samebits"] = True


def _is_checkpoint(node: Any) -> bool:
    """A reentrant one. For the other kind, torch sees that dropout has saved other tensors."""
    return type(node).__name__ == "CheckpointFunctionBackward"


def _refuse_a_checkpoint_from_outside() -> None:
    node: Any = torch._C._current_autograd_node()
    if _is_checkpoint(node) and "samebits" not in node.metadata:
        raise RuntimeError(
            "This checkpoint was built outside samebits.torch.reproducible(), but its backward "
            "pass runs within, where it would be recomputed with other random numbers. Run the "
            "forward pass within the scope too."
        )
