"""Opens and closes the scope."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable
from typing import Any
from unittest import mock

import torch
from torch.utils._contextlib import _DecoratorContextManager

from samebits.arrays.library import within_compile


class _ProcessSettings:
    """Torch's process-wide settings that the scope changes. They hold while any scope is open."""

    def __init__(self) -> None:
        self._lock, self._count, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    def hold(self) -> None:
        with self._lock:
            if not self._count:
                self._undo.enter_context(torch.compiler.set_stance("force_eager"))
                attention = torch.backends.mha
                self._undo.callback(
                    attention.set_fastpath_enabled, attention.get_fastpath_enabled()
                )
                attention.set_fastpath_enabled(False)
                # By default some optimizers would use other formulas on a GPU than on a CPU.
                devices = "torch.optim.optimizer._get_foreach_kernels_supported_devices"
                self._undo.enter_context(mock.patch(devices, list))
            self._count += 1

    def release(self) -> None:
        with self._lock:
            self._count -= 1
            if not self._count:
                self._undo.close()


_SETTINGS = _ProcessSettings()


class reproducible(_DecoratorContextManager):
    """A scope in which torch's operations give the same bits on every machine.

    Each operation on floats is let through because it is exact, or computed by samebits, or
    refused with a NotImplementedError that names it. Make the model, run it, call `backward` and
    step, all within the scope. Like `torch.no_grad`, it is also a decorator, it nests, and it holds
    for the thread that opens it. While it is open, `torch.compile` runs eagerly.

    Args:
        allow: Operations to let through unchecked, by the names that a refusal gives. A name
            covers its `_backward` operations. An inner scope also allows what the outer one does.

    Example:
        >>> import torch, samebits.torch
        >>> with samebits.torch.reproducible():
        ...     _ = torch.manual_seed(0)
        ...     print(torch.nn.Linear(64, 1)(torch.randn(64)).item())
        0.3394888639450073
    """

    def __init__(self, allow: Iterable[Any] = ()) -> None:
        from samebits.torch.scope.refusals import allowed_names

        if callable(allow):
            raise TypeError(
                "reproducible takes no function or model. Write `with reproducible():`, or "
                "`@reproducible()` with brackets, and any allow=[...] within them."
            )
        self._allow = allowed_names(allow)

    def clone(self) -> reproducible:
        """What a decorated function opens at each call."""
        return self

    def __enter__(self) -> None:
        if within_compile():
            raise RuntimeError(
                "reproducible() cannot be opened within torch.compile. Open it around the call of "
                "the compiled function."
            )
        from samebits.torch.scope import mode

        _SETTINGS.hold()
        mode.push(self._allow)

    def __exit__(self, *error: object) -> None:
        from samebits.torch.scope import mode

        try:
            mode.pop()
        finally:
            _SETTINGS.release()
