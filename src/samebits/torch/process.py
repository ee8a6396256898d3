"""What `samebits run` does to each process of Python, before its script starts."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

from samebits.checkpoint.records import may_be_overwritten
from samebits.torch.recording import record
from samebits.torch.scope import reproducible

_RECORDING = "SAMEBITS_RECORDING"
"""The environment variable with the id, rank and file of the nearest ancestor that records."""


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
    """The record file of this process. None for a pool's worker, or if its rank already has one."""
    rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK"))
    process, its_rank, its_path = json.loads(os.environ.get(_RECORDING, "[null, null, null]"))
    if process == os.getpid():  # The script has started itself again.
        return Path(its_path)
    if process and (rank in (None, its_rank) or sys.argv[0] == "-c"):
        return None
    if rank and (process or os.environ.get("WORLD_SIZE", "1") != "1"):
        path = path.with_stem(f"{path.stem}.{rank}")
    if path.is_file() and not may_be_overwritten(path):
        raise ValueError(f"--record would overwrite {path}, which is no record. Name another file.")
    os.environ[_RECORDING] = json.dumps([os.getpid(), rank, str(path)])
    return path
