"""Writes a tree to a file."""

from __future__ import annotations

import zlib

from samebits.arrays.trees import Tree
from samebits.checkpoint import container, elements, manifest
from samebits.checkpoint.files import PathLike, path_of, replacing
from samebits.checkpoint.leaves import readable_leaves


def save(path: PathLike, tree: Tree) -> None:
    """Write a tree of arrays to one safetensors file, bit for bit.

    The file replaces any other at `path` only once all of it is on the disk, so a crash or a full
    disk leaves the old one whole. Arrays are copied to the host one at a time. The same names and
    bits give the same file from any library.

    Args:
        path: The file to write, in a folder that exists.
        tree: Arrays of any libraries, Python numbers and JAX random keys, in any containers. Each
            is stored under its path joined with dots, as in "params.block.0.w".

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
        file.seek(room)
        for name in order:
            data = elements.to_bytes(leaves[name].to_host()).data
            checksums[name] = zlib.crc32(data, checksums[name])
            file.write(data)
            del data  # Before the next one is made.
        file.seek(0)
        file.write(manifest.encode_header(forms, checksums))
