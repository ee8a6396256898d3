"""Records: a line of JSON for each operation of a run, and where two runs first differ."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from samebits.checkpoint.files import PathLike

FORMAT, VERSION = "samebits record", 1
_LONGEST_LINE = 1 << 26


class Tensor(NamedTuple):
    """What a record keeps of a tensor."""

    dtype: str
    shape: list[int]
    hash: str | None
    """None if it holds no values."""


@dataclasses.dataclass
class Operation:
    """One line of a record. Only the last four fields are compared."""

    step: int
    """How many steps optimizers have finished."""
    backward: bool
    module: str | None
    line: str | None
    """The caller's file and line. In a backward pass, this and `module` are the forward op's."""
    stock: bool
    """Whether it ran outside the scope, or was let through by `allow`."""
    name: str
    options: str
    """The arguments that are not tensors."""
    inputs: list[Tensor]
    results: list[Tensor]

    def __post_init__(self) -> None:
        self.inputs, self.results = (
            [Tensor(*x) for x in own] for own in (self.inputs, self.results)
        )


def header(**about: str) -> dict[str, Any]:
    """A record's first line."""
    return {"format": FORMAT, "version": VERSION, **about}


def is_record(path: PathLike) -> bool:
    """Whether a file begins as JSON does. A safetensors file begins with a small number."""
    with open(path, "rb") as file:
        start = file.read(16)
    return start.removeprefix(b"\xef\xbb\xbf").startswith(b"{") and 0 not in start


def may_be_overwritten(path: PathLike) -> bool:
    """Whether a file is empty or begins as a record does."""
    start = json.dumps({"format": FORMAT})[:-1].encode()
    with open(path, "rb") as file:
        return start.startswith(file.read(len(start)))


def read(path: PathLike) -> Iterator[Operation]:
    """The operations of a record. A last line that was cut short, as by a kill, is left out."""
    with open(path, "rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 1):
            try:
                if number == 1:
                    _require_header(json.loads(line) if b"{" in line[:4] else None)
                elif line.strip():
                    yield Operation(**json.loads(line))
            except (ValueError, TypeError, RecursionError) as error:
                if number == 1 or line.endswith(b"\n") or file.read(1):
                    raise ValueError(
                        f"{path}, line {number}, is no line of a record: {error}"
                    ) from None


def _require_header(first: Any) -> None:
    if not isinstance(first, dict) or first.get("format") != FORMAT:
        raise ValueError(
            "A record can be compared only with another, from `samebits run --record`."
        )
    if first.get("version") != VERSION:
        raise ValueError(f"It has version {first.get('version')}. Upgrade samebits to read it.")


class Parting(NamedTuple):
    """A place where two records differ."""

    kind: str
    """"results" from equal inputs, "inputs", another "operation", or the "end" of one record."""
    number: int
    """How many operations come before it."""
    a: Operation | None
    b: Operation | None


def compare(a: PathLike, b: PathLike) -> tuple[list[Parting], int, int]:
    """Where two records differ, the count of operations compared, and of backward ones among them.

    The search stops at the first operation whose inputs agree and whose results do not, or where
    the records have different operations or one ends. Of the earlier operations whose inputs
    differ, only the first is reported.
    """
    found: list[Parting] = []
    count = backward = 0
    for count, (x, y) in enumerate(itertools.zip_longest(read(a), read(b)), 1):
        if x is None or y is None or x.name != y.name:
            kind = "operation" if x and y else "end"
            return [*found, Parting(kind, count - 1, x, y)], count - 1, backward
        backward += x.backward is True
        if (x.options, x.inputs) != (y.options, y.inputs):
            found = found or [Parting("inputs", count - 1, x, y)]
        elif x.results != y.results:
            return [*found, Parting("results", count - 1, x, y)], count, backward
    if not count:
        raise ValueError(
            f"{a} and {b} hold no operation. A record has those of the thread that opened it."
        )
    return found, count, backward
