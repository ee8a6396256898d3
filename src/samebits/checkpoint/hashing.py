"""A hash that tells whether two trees hold the same bits."""

from __future__ import annotations

import hashlib
import json

import numpy as np

from samebits.arrays import dtypes
from samebits.arrays.trees import Tree
from samebits.checkpoint import elements
from samebits.checkpoint.elements import Host
from samebits.checkpoint.leaves import readable_leaves


def digest(tree: Tree) -> str:
    """A SHA-256, in hex, of the names, dtypes, shapes and bits of any tree that `save` takes.

    It does not depend on the library, the device, the memory layout or the kind of container.
    All NaNs count as one; 0.0 and -0.0 differ.
    """
    leaves = readable_leaves(tree)
    hasher = hashlib.sha256()
    for name in sorted(leaves):
        hasher.update(json.dumps([name, *leaves[name].form]).encode())
        hasher.update(canonical_bits(leaves[name].to_host()).data)
    return hasher.hexdigest()


def canonical_bits(host: Host) -> Host:
    """The elements in row-major order as little-endian integers, every NaN as all ones."""
    dtype = dtypes.real(dtypes.name_of(host.dtype))
    parts = np.ascontiguousarray(host).reshape(-1).view(dtypes.NUMPY[dtype])
    bits = parts.view(f"i{parts.itemsize}")
    if elements.is_float(dtype):
        # An "fnuz" dtype has a single NaN already, and there all ones is a number.
        bits = bits if dtype.endswith("fnuz") else np.where(elements.is_nan(parts), -1, bits)
    return bits.astype(f"<i{parts.itemsize}", copy=False)
