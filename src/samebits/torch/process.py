"""What `samebits run` does to each process of Python, before its script starts."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from pathlib import Path
from typing import Any

from samebits.torch.recording import record
from samebits.torch.scope import reproducible

_RECORDED = "SAMEBITS_RECORDED_RANK"


def cover(is_stock: bool, allow: list[str], record_to: str | None) -> None:
    """Open the scope in this thread and in every later one, and start the record."""
    if not is_stock:
        _hold(scope := reproducible(allow))
        start = threading.Thread.start

        def start_in_scope(thread: Any) -> None:
            thread.run = scope(thread.run)
            start(thread)

        threading.Thread.start = start_in_scope  # type: ignore[method-assign, assignment]
    if record_to and (path := _claim(Path(record_to))):
        _hold(record(path))


def _hold(context: contextlib.AbstractContextManager[Any]) -> None:
    """Enter a context until the process ends, after the script's own exit handlers."""
    context.__enter__()
    atexit.register(context.__exit__, None, None, None)


def _claim(path: Path) -> Path | None:
    """The file of this process, if it is the first of its rank and no worker of a pool."""
    rank, above = (
        os.environ.get("RANK", os.environ.get("LOCAL_RANK", "-")),
        os.environ.get(_RECORDED),
    )
    if rank == above or sys.argv[0] == "-c":
        return None
    os.environ[_RECORDED] = rank
    is_alone = rank == "-" or os.environ.get("WORLD_SIZE", "1") == "1"
    return path if is_alone and above is None else path.with_stem(f"{path.stem}.{rank}")
