"""A hash that tells whether two trees hold the same bits."""

from __future__ import annotations

import hashlib
import json
from typing import Any

import numpy as np

from samebits.arrays import dtypes, trees
from samebits.arrays.library import library_of
from samebits.arrays.trees import Tree


def digest(tree: Tree) -> str:
    """A SHA-256, in hex, of the names, dtypes, shapes and bits of a tree's arrays.

    It does not depend on the library, the device, the memory layout or the kind of container.
    All NaNs count as one; 0.0 and -0.0 differ.
    """
    leaves, structure = trees.flatten(tree)
    trees.require_distinct(structure.names)
    named = dict(zip(structure.names, leaves, strict=True))
    hasher = hashlib.sha256()
    for name in sorted(named):
        host = to_host(named[name], f"The leaf {name!r}")
        hasher.update(json.dumps([name, dtypes.name_of(host.dtype), host.shape]).encode())
        hasher.update(canonical_bits(host).data)
    return hasher.hexdigest()


def to_host(leaf: Any, label: str) -> np.ndarray[Any, Any]:
    """A leaf as a NumPy array of a dtype that we know."""
    library = library_of(leaf, label)
    if flaw := library.flaw(leaf):
        raise TypeError(f"{label} {flaw}.")
    if dtypes.name_of(leaf.dtype) not in dtypes.NUMPY:
        raise TypeError(f"{label} has dtype {leaf.dtype}. Convert it to a plain numeric dtype.")
    return library.to_numpy(leaf)


def canonical_bits(host: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """The elements in row-major order as little-endian integers, every NaN as all ones."""
    dtype = dtypes.real(dtypes.name_of(host.dtype))
    size = dtypes.itemsize(dtype)
    bits = np.ascontiguousarray(host).reshape(-1).view(f"i{size}")
    if dtype in dtypes.FLOATS:
        infinity = np.array(np.inf, dtypes.NUMPY[dtype]).view(bits.dtype)
        bits = np.where(bits & np.iinfo(bits.dtype).max > infinity, -1, bits)
    return bits.astype(f"<i{size}", copy=False)
