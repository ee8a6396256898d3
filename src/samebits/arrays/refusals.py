"""The error that `reproducible` raises for an operation that it cannot make reproducible."""

from __future__ import annotations

import linecache
import sysconfig
from collections.abc import Sequence


def cannot(what: str, places: Sequence[tuple[str, int]], allowance: str) -> NotImplementedError:
    """The error. `places` are the files and lines that led to the operation, innermost first."""
    own = [place for place in places if not place[0].startswith(sysconfig.get_path("purelib"))]
    lines = [
        f'  File "{file}", line {line}\n    {linecache.getline(file, line).strip()}\n'
        for file, line in dict.fromkeys([*own[:1], *places[:1]])
    ]
    return NotImplementedError(
        f"samebits cannot make {what} give the same bits on every machine.\n{''.join(lines)}"
        f"Write it with other operations, or let it through unchecked with {allowance}."
    )
