"""Rounding noise: a counter-based hash, so that no generator has a state to save or to share."""

from __future__ import annotations

import hashlib

from samebits.graph.value import Value, where, word


def identity(name: str) -> int:
    """The int32 that stands for a name in the hash: the first four bytes of its SHA-256."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:4], "little", signed=True)


def _mix(x: Value) -> Value:
    """A bijection of int32 in which every bit affects every other (Wellons's lowbias32)."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


def _keys(seed: Value, *words: Value | int) -> tuple[Value, Value]:
    """Two words that depend on the 64-bit seed and on all of `words`."""
    a, b = word(seed, 0), word(seed, 1)
    for x in (0x9E3779B9, *words):
        a = _mix((a ^ x) + b)
        b = _mix(b + 0x9E3779B9) ^ a
    return a, b


def noise(seed: Value, leaf: Value, step: Value, buffer: str, index: Value) -> Value:
    """16 uniform bits for the element at row-major position `index` of a leaf's buffer.

    One hash serves two neighbouring elements. The second key enters halfway through, so that no
    stream is a shifted or permuted copy of another.
    """
    first, second = _keys(seed, leaf, step, identity(buffer))
    x = ((index >> 1) ^ first) * 0x9E3779B1
    x = ((x ^ (x >> 16)) + second) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    x = x ^ (x >> 16)
    return where((index & 1) == 0, x & 0xFFFF, x >> 16)
