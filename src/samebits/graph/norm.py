"""A Euclidean norm whose bits do not depend on how its elements are ordered or split.

Every element is scaled by one power of two and squared, and the squares are added as fixed-point
integers, which is exact in any order. A first pass guesses that power, and finds the largest
element. If the guess let a square overflow or left the sum too few digits, a second pass takes the
power from that element, and then nothing can overflow or underflow.
"""

from __future__ import annotations

from samebits.graph.elementary import exponent_of, ldexp
from samebits.graph.value import (
    Value,
    apply,
    bits_of,
    const,
    convert,
    is_finite,
    is_nan,
    sqrt,
    where,
    word,
)

LIMBS = 3
"""How many 24-bit integers hold one square: enough for 2^36 elements' norm to be within 1e-6."""

_OFFSET = 1024  # Makes every exponent positive.
_INFINITE = 0x7F800000  # A larger code stands for NaN.


def peak(x: Value) -> Value:
    """A code for the largest magnitude: its exponent plus `_OFFSET`, or more for inf and NaN."""
    if x.dtype == "float32":  # The bits of what is not finite serve as its code.
        return apply("peak", where(is_finite(x), exponent_of(x) + _OFFSET, bits_of(abs(x))))
    special = where(is_nan(x), _INFINITE + 1, const(_INFINITE, "int32"))
    return apply("peak", where(is_finite(x), exponent_of(x) + _OFFSET, special))


def all_finite(code: Value) -> Value:
    """Whether `peak` met only finite values."""
    return code < _INFINITE


def shift(code: Value) -> Value:
    """The exponent of the power of two that brings the largest magnitude into [2, 4)."""
    return (_OFFSET + 1) - code


def guess(unit: Value) -> Value:
    """A code that suits magnitudes below 4 to 8 times `unit`, as gradients mostly are."""
    return exponent_of(unit) + (_OFFSET + 2)


def suits(guessed: Value, code: Value, totals: list[Value]) -> Value:
    """Whether totals scaled by `guessed` have enough digits and no overflow. `code` is `peak`'s."""
    return (code <= guessed) & (scaled_norm(totals, guessed) >= 2.0**-6)


def square_totals(x: Value, code: Value) -> list[Value]:
    """The sums of each limb of the scaled squares, the highest first."""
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
    return where(code > _INFINITE, float("nan"), where(code == _INFINITE, float("inf"), root))


def _to_float(total: Value) -> Value:
    low, high = word(total, 0), word(total, 1)
    return convert(high, "float32") * 2.0**32 + (
        convert(low >> 16, "float32") * 2.0**16 + convert(low & 0xFFFF, "float32")
    )
