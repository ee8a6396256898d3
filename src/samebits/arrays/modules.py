"""Looks for the optional libraries that the program has imported, and imports none."""

from __future__ import annotations

import sys
from typing import Any


def imported(name: str) -> Any:
    """A module whose import has finished, or None.

    A module is in `sys.modules` from the start of its import, which another thread may be running.
    Until the end its attributes may be missing, and nobody has an object of its classes.
    """
    module = sys.modules.get(name)
    return None if module is None or getattr(module.__spec__, "_initializing", False) else module
