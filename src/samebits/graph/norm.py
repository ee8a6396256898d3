"""A Euclidean norm whose bits do not depend on how its elements are ordered or split.

One pass finds the largest exponent. A second scales every element by that power of two, squares
it and adds the squares as fixed-point integers, which is exact in any order. The scaling is also
why nothing overflows or underflows on the way.
"""

from __future__ import annotations

from samebits.graph.elementary import exponent_of, ldexp
from samebits.graph.value import Value, apply, const, convert, is_finite, is_nan, sqrt, where, word

LIMBS = 3
"""Integers of 24 bits in a square: enough for 2^39 elements to sum to float32's precision."""

_OFFSET = 1024  # Makes every exponent positive.
_INFINITE, _NAN = 4096, 4097


def peak(x: Value) -> Value:
    """The first pass: a code for the largest magnitude, which also tells of inf and NaN."""
    special = where(is_nan(x), _NAN, const(_INFINITE, "int32"))
    return apply("peak", where(is_finite(x), exponent_of(x) + _OFFSET, special))


def all_finite(code: Value) -> Value:
    """Whether the first pass met only finite values."""
    return code < _INFINITE


def shift(code: Value) -> Value:
    """The power of two that brings the largest magnitude into [2, 4)."""
    return (_OFFSET + 1) - code


def square_totals(x: Value, code: Value) -> list[Value]:
    """The second pass: the sums of each limb of the scaled squares, the highest first."""
    scaled = convert(ldexp(x, shift(code)), "float32")
    rest, totals = scaled * scaled * 2.0**20, []
    for _ in range(LIMBS):
        limb = convert(rest, "int32")
        totals.append(apply("total", limb))
        rest = (rest - convert(limb, "float32")) * 2.0**24
    return totals


def scaled_norm(totals: list[Value], code: Value) -> Value:
    """The norm times 2^shift(code), as a float32. It is inf or NaN if an element was."""
    total = _to_float(totals[-1])
    for limb in reversed(totals[:-1]):
        total = total * 2.0**-24 + _to_float(limb)
    root = sqrt(total * 2.0**-20)
    return where(code == _NAN, float("nan"), where(code == _INFINITE, float("inf"), root))


def _to_float(total: Value) -> Value:
    low, high = word(total, 0), word(total, 1)
    return convert(high, "float32") * 2.0**32 + (
        convert(low >> 16, "float32") * 2.0**16 + convert(low & 0xFFFF, "float32")
    )
