"""Keeps signal handlers from running between writes that belong together.

A handler may raise, as Ctrl-C's does, or save a checkpoint. It must never see half of a step.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` takes 20 times as long, for its enums.
import contextlib
import ctypes
import operator
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_sigaction: Any = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: None


def together(calls: Sequence[Callable[[], Any]]) -> list[Any]:
    """Call functions written in C, in order. No Python runs between them, so no handler can."""
    return list(map(operator.call, calls))


@contextlib.contextmanager
def held() -> Iterator[Sequence[object]]:
    """Put off Python's signal handlers to the end of the block. Yields the signals that wait.

    This serves writes that are made in Python, which `together` cannot join.
    """
    waiting: list[tuple[int, Any]] = []
    is_main = threading.current_thread() is threading.main_thread()  # Only it runs handlers.
    numbers = range(1, _signal.NSIG) if is_main else ()
    handlers = {n: handler for n in numbers if callable(handler := _signal.getsignal(n))}
    is_over = False

    def hold(number: int, frame: Any) -> None:
        if is_over:  # Another handler has raised before this one was put back.
            handlers[number](number, frame)
        else:
            waiting.append((number, frame))

    with contextlib.ExitStack() as late:
        try:
            for number in handlers:
                _install(number, hold)
            yield waiting
        finally:
            is_over = True
            for number, frame in reversed(waiting):
                late.callback(handlers[number], number, frame)
            for number, handler in handlers.items():
                _install(number, handler)


def _install(number: int, handler: Callable[..., object]) -> None:
    """Set the Python-level handler only, and keep any `sigaction` that C code has installed."""
    action = ctypes.create_string_buffer(256)
    _sigaction(number, None, action)
    _signal.signal(number, handler)
    _sigaction(number, action, None)
