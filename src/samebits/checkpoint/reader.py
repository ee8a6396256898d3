"""Reads the tensors of a safetensors file, ours or anyone's, and verifies ours."""

from __future__ import annotations

import contextlib
import os
import stat
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from samebits.checkpoint import container, elements, manifest
from samebits.checkpoint.elements import Host
from samebits.checkpoint.files import PathLike, path_of
from samebits.checkpoint.flaws import FileFlaw, corrupted, truncated


class Reader:
    """An open file. Any flaw in it raises a ValueError that names it."""

    def __init__(self, file: BinaryIO, path: str) -> None:
        self._file, self._path = file, path
        with self._naming():
            self._entries, self._checksums = manifest.interpret(*container.read_header(file))
        self.forms = {name: entry.form for name, entry in self._entries.items()}
        """Each tensor's dtype and shape, in the order of the data."""

    def tensor(self, name: str) -> Host:
        """A whole tensor, in memory of its own."""
        form = self.forms[name]
        (data,) = self.pieces(name, form.bits // 8)
        return elements.from_bytes(data, form.dtype).reshape(form.shape)

    def pieces(self, name: str, limit: int) -> Iterator[Host]:
        """A tensor's bytes, `limit` at a time. The last piece comes only if all were sound."""
        form, start = self._entries[name]
        end = start + form.bits // 8
        checksum = manifest.initial_checksum(name, form)
        with self._naming():
            for position in range(start, end, limit) if end > start else [start]:
                piece = np.empty(min(limit, end - position), np.uint8)
                self._file.seek(position)
                count = self._file.readinto(piece.data)  # type: ignore[attr-defined]
                if count < piece.size:
                    raise truncated(os.fstat(self._file.fileno()).st_size, end)
                if self._checksums:
                    checksum = zlib.crc32(piece.data, checksum)
                    if position + count == end and checksum != self._checksums[name]:
                        raise corrupted(f"{name!r} does not match its checksum")
                yield piece

    @contextlib.contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except FileFlaw as flaw:
            raise ValueError(f"{self._path} {flaw}") from None


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[Reader]:
    """Open a file and check its header. A `save` to the same path meanwhile does no harm."""
    path = path_of(path)
    mode = os.stat(path).st_mode
    if not stat.S_ISREG(mode):  # Opening a pipe could wait for ever.
        kind = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device"
        raise ValueError(f"{path} is {kind}. Give the path of a safetensors file.")
    with open(path, "rb") as file:
        yield Reader(file, path)
