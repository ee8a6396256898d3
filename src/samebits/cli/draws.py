"""Random integers from a hash, which unlike a generator is the same in every version."""

from __future__ import annotations

import hashlib

import numpy as np

from samebits.arrays.library import Array


def integers(key: str, count: int, below: int) -> Array:
    """Integers from 0 up to `below`, hashed from a key."""
    words = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * count), "<i8")
    return words % np.int64(below)
