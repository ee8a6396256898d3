"""Outsiders: modules that the loop calls but was not given. They may not communicate or change."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn

from samebits.torch.batches import changes, parallel
from samebits.torch.batches.peers import quietly

_REMEDY = (
    "Pass micro_batches every model that the loop calls, as in nn.ModuleList([first, second])."
)
_watching: list[Outsiders] = []
_installed = contextlib.ExitStack()


def _hook(module: nn.Module, _: Any) -> None:
    if not torch.compiler.is_compiling():
        for outsiders in _watching:
            outsiders.note(module)


def _install() -> None:
    """Install the hook under a fixed key.

    `register_module_forward_pre_hook` takes a new key each time, so each step would recompile.
    """
    base = nn.modules.module
    base._global_forward_pre_hooks[-1] = _hook
    _installed.callback(base._global_forward_pre_hooks.pop, -1, None)
    # Or a compiled module would warn that it calls the hook twice, which does no harm.
    _installed.enter_context(mock.patch.object(base, "_has_any_global_hook", bool))


class Outsiders:
    """The outsiders of one step."""

    def __init__(self, model: nn.Module, refuse: Callable[[str], NoReturn]) -> None:
        self._known, self._refuse, self._thread = (
            set(model.modules()),
            refuse,
            threading.get_ident(),
        )
        self._buffers: list[tuple[str, Tensor, Hashable]] = []

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Within this context every module's forward pass is noted, unless it is compiled."""
        if not _watching:
            _install()
        _watching.append(self)
        try:
            yield
        finally:
            _watching.remove(self)
            if not _watching:
                _installed.close()

    def note(self, module: nn.Module) -> None:
        """Before an outsider's first forward pass, mark its buffers. Refuse a wrapper."""
        if module in self._known or threading.get_ident() != self._thread:
            return
        kind = type(module).__name__
        if parallel.is_wrapper(module):
            self._refuse(f"The loop has called a {kind} that it was not given. {_REMEDY}")
        self._known.add(module)
        with quietly():
            for key, x in changes.own_saved_buffers(module).items():
                self._buffers.append((f"{key!r} of a {kind}", x, changes.mark(x)))

    def require_unchanged(self) -> None:
        """Raise if a micro-batch has written to an outsider's buffer."""
        for name, x, before in self._buffers:
            if changes.mark(x) != before:
                self._refuse(
                    f"The buffer {name} that the loop was not given has changed, so it would "
                    f"depend on which process ran which micro-batch. {_REMEDY}"
                )
