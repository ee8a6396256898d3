"""Reads the tensors of safetensors files, ours or anyone's, and verifies ours."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np

from samebits.checkpoint import container, elements, folders, manifest
from samebits.checkpoint.elements import Host
from samebits.checkpoint.files import PathLike, path_of
from samebits.checkpoint.flaws import FileFlaw, corrupted, truncated


class _File:
    """An open file. Any flaw in it raises a ValueError that names it."""

    def __init__(self, file: BinaryIO, path: str) -> None:
        self._file, self._path = file, path
        with self._naming():
            self._entries, self._checksums = manifest.interpret(*container.read_header(file))
        self.forms = {name: entry.form for name, entry in self._entries.items()}

    def pieces(self, name: str, limit: int) -> Iterator[Host]:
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


class Reader:
    """The tensors of one or more open files."""

    def __init__(self, files: Iterable[_File]) -> None:
        self._files = {name: file for file in files for name in file.forms}
        self.forms = {name: file.forms[name] for name, file in self._files.items()}
        """Each tensor's dtype and shape, in the order of the data."""

    def tensor(self, name: str) -> Host:
        """A whole tensor, in memory of its own."""
        form = self.forms[name]
        (data,) = self.pieces(name, form.bits // 8)
        return elements.from_bytes(data, form.dtype).reshape(form.shape)

    def pieces(self, name: str, limit: int) -> Iterator[Host]:
        """A tensor's bytes, `limit` at a time. A bad checksum raises before the last piece."""
        return self._files[name].pieces(name, limit)


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[Reader]:
    """Open a file, or those of a folder or an index, and check the headers.

    A `save` to the same path meanwhile does no harm.
    """
    path = path_of(path)
    path = folders.model_in(path) if os.path.isdir(path) else path
    with contextlib.ExitStack() as stack:
        yield Reader(_shards(path, stack) if folders.is_index(path) else [_open(path, stack)])


def _open(path: str, stack: contextlib.ExitStack) -> _File:
    mode = os.stat(path).st_mode
    if not stat.S_ISREG(mode):  # Opening a pipe could wait for ever.
        kind = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device"
        raise ValueError(f"{path} is {kind}. Give the path of a safetensors file.")
    return _File(stack.enter_context(open(path, "rb")), path)


def _shards(index: str, stack: contextlib.ExitStack) -> Iterator[_File]:
    for path, names in sorted(folders.read_index(index).items()):
        if not os.path.exists(path):
            problem = f"{index} names a shard that is missing. Copy it too"
            raise FileNotFoundError(errno.ENOENT, problem, path)
        file = _open(path, stack)
        if disputed := file.forms.keys() ^ names:
            raise ValueError(
                f"{index} and {path} disagree on whether that shard holds {min(disputed)!r}. Take "
                "all files from one save, or give the path of one shard."
            )
        yield file
