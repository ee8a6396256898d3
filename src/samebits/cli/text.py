"""The text that the small model learns, which may be larger than memory."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from samebits.arrays.library import Array

MIN_BYTES = 180
MAX_STREAM = 1 << 30
"""The most bytes taken from a pipe or a device, which must be kept in memory."""
SMALL = 1 << 24
"""A file of at most this size is read into memory, since pipes, /proc and /sys misreport theirs."""


class Text:
    """The bytes of a file that can seek."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size = file, file.seek(0, os.SEEK_END)
        if self.size < MIN_BYTES:
            raise ValueError(f"it has {self.size} bytes. Give a file of at least {MIN_BYTES}.")

    def windows(self, starts: Array, length: int) -> tuple[Array, Array]:
        """The tokens, `length` bytes from each of `starts`, and their labels, one byte later."""
        data = b"".join(self._read(start, length + 1) for start in starts.tolist())
        if len(data) < (length + 1) * len(starts):
            raise OSError("The text file has shrunk. Train on a copy that nothing writes to.")
        rows = np.frombuffer(data, np.uint8).reshape(len(starts), -1)
        return rows[:, :-1].astype(np.int32), rows[:, 1:].astype(np.int32)

    def _read(self, start: int, count: int) -> bytes:
        self._file.seek(start)
        return self._file.read(count)


@contextlib.contextmanager
def opening(path: Path | None) -> Iterator[Text]:
    """A file's text, or Python's documentation. Raises ValueError if its length will not do."""
    if path is None:
        from pydoc_data.topics import topics

        yield Text(io.BytesIO("\n".join(topics.values()).encode()))
    else:
        with open(path, "rb", buffering=0) as file:
            yield Text(file if os.fstat(file.fileno()).st_size > SMALL else _in_memory(file))


def _in_memory(file: BinaryIO) -> BinaryIO:
    copy = io.BytesIO()
    while piece := file.read(1 << 16):
        if copy.tell() + len(piece) > MAX_STREAM:
            raise ValueError(
                f"it is a pipe or a device with more than {MAX_STREAM:,} bytes. Write the text to "
                "a file, which may have any size."
            )
        copy.write(piece)
    return copy
