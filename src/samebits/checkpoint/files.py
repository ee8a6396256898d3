"""Replaces a file so that, whatever happens, its path holds the old contents or the new."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Iterator
from typing import BinaryIO, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


def path_of(path: PathLike) -> str:
    """An argument that must be a path."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"path must be a str or a Path, got a {type(path).__name__}. It is the first argument."
        )
    return os.fsdecode(path)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block has ended and it is on the disk.

    As with `open(path, "wb")`, a symbolic link is followed, a file keeps its permissions, and a
    read-only file is refused. That holds for root too.
    """
    target = os.path.realpath(path)
    old = os.stat(target).st_mode if os.path.lexists(target) else None
    if not os.path.basename(path) or not (old is None or stat.S_ISREG(old)):
        raise ValueError(f"{path!r} names a folder, a pipe or a device. Give the path of a file.")
    if old is not None and not (old & 0o222 and os.access(target, os.W_OK)):
        problem = "The file is read-only, so nothing was saved. Make it writable, or save elsewhere"
        raise PermissionError(errno.EACCES, problem, path)
    folder, name = os.path.split(target)
    temporary = os.path.join(folder, f".{name[:48]}.{os.urandom(6).hex()}.partial")
    try:
        with open(temporary, "xb") as file:
            if old is not None:
                os.chmod(temporary, stat.S_IMODE(old))
            yield file
            file.flush()
            _sync(file.fileno())
        os.replace(temporary, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.remove(temporary)
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, f"{error.strerror}, so nothing was saved", path) from None
        raise
    _sync_folder(folder)


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, fsync stops at the drive's cache.
        import fcntl

        with _unless_unsupported():
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _sync_folder(folder: str) -> None:
    """Make a rename last through a loss of power. Windows cannot open a folder."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with _unless_unsupported():
                _sync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _unless_unsupported() -> Iterator[None]:
    """Some network file systems have no such operation."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
