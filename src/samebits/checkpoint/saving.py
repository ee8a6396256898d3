"""Writes a tree to a file."""

from __future__ import annotations

import zlib
from typing import BinaryIO

from samebits.arrays.trees import Tree
from samebits.checkpoint import container, elements, manifest
from samebits.checkpoint.elements import Host
from samebits.checkpoint.files import PathLike, path_of, replacing
from samebits.checkpoint.leaf import Leaf
from samebits.checkpoint.leaves import readable_leaves

PIECE = 16 << 20
"""Bytes written at a time: enough that a saving thread seldom waits for the interpreter's lock."""


def save(path: PathLike, tree: Tree) -> None:
    """Write a tree of arrays to one safetensors file, bit for bit.

    The file replaces any other at `path` only once all of it is on the disk, so a crash or a full
    disk leaves the old one whole. Arrays are copied to the host one at a time. The same names and
    bits give the same file from any library.

    Args:
        path: The file to write, in a folder that exists.
        tree: Arrays of any libraries, Python numbers and JAX random keys, in any containers. Each
            is stored under its path joined with dots, as in "params.block.0.w".

    Raises:
        RuntimeError: A leaf changed meanwhile, as it does when another thread steps in place.
        PermissionError: The file at `path` is read-only.

    Example:
        >>> import tempfile, numpy as np, samebits as sb
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     sb.save(f"{folder}/run.safetensors", {"w": [np.ones(2)], "epoch": 3})
        ...     sb.load(f"{folder}/run.safetensors")
        {'epoch': array(3), 'w.0': array([1., 1.])}
    """
    path, leaves = path_of(path), readable_leaves(tree)
    for name in leaves:
        if name == container.METADATA or not container.is_text(name):
            raise ValueError(f"safetensors cannot hold a tensor named {name!r}. Rename the leaf.")
    # With the widest elements first, every tensor is aligned for readers that map the file.
    order = sorted(leaves, key=lambda name: (-elements.width(leaves[name].form.dtype), name))
    forms = {name: leaves[name].form for name in order}
    checksums = {name: manifest.initial_checksum(name, form) for name, form in forms.items()}
    room = len(manifest.encode_header(forms, checksums))

    with replacing(path) as file:
        # If no leaf changes between two passes, there was a moment when all had these bits.
        expected = {
            name: zlib.crc32(_read(name, leaves[name]).data, checksums[name])
            for name in order
            if not leaves[name].is_immutable
        }
        file.seek(room)
        for name in order:
            checksums[name] = _write(file, _read(name, leaves[name]), checksums[name])
            if name in expected and checksums[name] != expected[name]:
                raise _changed(name)
        file.seek(0)
        file.write(manifest.encode_header(forms, checksums))


def _read(name: str, leaf: Leaf) -> Host:
    """A leaf's bytes, which may be its own memory."""
    try:
        return elements.to_bytes(leaf.to_host())
    except (RuntimeError, ValueError) as error:
        if leaf.flaw():  # It had none at the start, so it has been donated since.
            raise _changed(name) from error
        raise


def _write(file: BinaryIO, data: Host, checksum: int) -> int:
    """Write `data` and extend its checksum. Both read one copy, since `data` may be changing."""
    for start in range(0, data.size, PIECE):
        piece = data[start : start + PIECE].tobytes()
        checksum = zlib.crc32(piece, checksum)
        file.write(piece)
    return checksum


def _changed(name: str) -> RuntimeError:
    return RuntimeError(
        f"The leaf {name!r} changed while it was being saved, so nothing was saved. To save while "
        "training goes on, copy the tree between two steps and save the copy."
    )
