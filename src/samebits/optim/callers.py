"""Inspects the call stack, to find other libraries' wrappers that would silently spoil a step."""

from __future__ import annotations

import os
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


def within(package: str) -> Iterator[Mapping[str, Any]]:
    """The local variables of each function of a package or module that led to this call."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)) if package in sys.modules else ():
        if f"{frame.f_globals.get('__name__')}.".startswith(f"{package}."):
            yield frame.f_locals


def warn(message: str) -> None:
    """Warn at the nearest caller outside samebits."""
    ours = f"{Path(__file__).parents[1]}{os.sep}"
    frames = enumerate(traceback.walk_stack(sys._getframe()), 1)
    level = next((i for i, (f, _) in frames if not f.f_code.co_filename.startswith(ours)), 1)
    warnings.warn(message, RuntimeWarning, stacklevel=level)
