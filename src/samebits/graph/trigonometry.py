"""The sine and cosine of any finite angle."""

from __future__ import annotations

import functools
import math
from fractions import Fraction

from samebits.arrays import dtypes
from samebits.graph import pairs
from samebits.graph.elementary import NAN, by_dtype, exponent_of, nearest_integer
from samebits.graph.pairs import Pair, horner
from samebits.graph.value import (
    Value,
    apply,
    at_least,
    bitcast,
    bits_of,
    composite,
    const,
    convert,
    is_finite,
    maximum,
    where,
)

_NEAR = 20
"""Up to 2^_NEAR, an angle is reduced by subtracting pieces of pi/2."""
_LIMBS, _COLUMNS = 3, 6
"""How many `_width`-bit digits a larger angle has, and how many its product with 2/pi has."""


def _arctan_of_inverse(n: int, bits: int = 1280) -> Fraction:
    terms = (
        (-1) ** k * ((1 << bits) // (n ** (2 * k + 1) * (2 * k + 1))) for k in range(bits // 4)
    )
    return Fraction(sum(terms), 1 << bits)


PI = 16 * _arctan_of_inverse(5) - 4 * _arctan_of_inverse(239)
"""By Machin's formula, to the 1,200 bits that the largest float64 needs and some more."""


def sin_cos_pair(r: Pair) -> tuple[Pair, Pair]:
    """The sine and cosine of an angle of at most pi/4."""
    dtype, square = r.hi.dtype, r * r

    def series(first: int) -> Pair:
        """1 - r^2/first! + r^4/(first + 2)! - ..., with the first two terms in pairs."""
        orders = range(first + 2, by_dtype(r.hi, 13, 21), 2)
        rest = [Fraction((-1) ** i, math.factorial(k)) for i, k in enumerate(orders)]
        inner = pairs.constant(Fraction(-1, math.factorial(first)), dtype)
        return square * (inner + square.hi * horner(square.hi, rest)) + const(1, dtype)

    return r * series(3), series(2)


def _window(table: list[int], start: Value, length: int, dtype: str) -> list[Value]:
    """`table[start : start + length]`, moved into place by one bit of `start` at a time."""
    items = [const(item, dtype) for item in table]
    for bit in reversed(range((len(table) - length).bit_length())):
        step = 1 << bit
        moved = [
            where((start & step) == 0, a, b) for a, b in zip(items, items[step:], strict=False)
        ]
        items = (moved + items[len(moved) :])[: length + step - 1]
    return items


@functools.cache
def _digits_of_two_over_pi(width: int, first: int, last: int) -> list[int]:
    """Digits `first` to `last` of 2/pi in base 2^width. Digit 1 is the first after the point."""
    return [int(2 / PI * Fraction(2) ** (width * j)) % 2**width for j in range(first, last + 1)]


def _quarter_turns(angle: Value) -> list[Value]:
    """angle * 2/pi modulo 4 for an angle of 2^_NEAR or more: its integer part, then the digits.

    This is Payne and Hanek's method: digits of 2/pi that only add whole turns are skipped. The
    digits are so short that a column of the long multiplication fits an integer of the float's
    size. They are left with their carries, and good to 2^-59 in float32 and 2^-119 in float64.
    """
    layout, width = dtypes.FORMATS[angle.dtype], _width(angle)
    place = apply("floordiv", exponent_of(angle), width)
    shift = convert(place * width, layout.integer) << layout.fraction_bits
    rest, limbs = at_least(bitcast(bits_of(angle) - shift, angle.dtype), 0), []
    for _ in range(_LIMBS):
        limb = convert(rest, "int32")
        limbs.append(convert(limb, layout.integer))
        rest = (rest - convert(limb, angle.dtype)) * 2.0**width
    lowest, highest = _NEAR // width, (layout.bias + 1) // width
    table = _digits_of_two_over_pi(width, lowest - _LIMBS + 1, highest + _COLUMNS - 1)
    digits = _window(table, place - lowest, _LIMBS + _COLUMNS - 1, layout.integer)
    low, middle, high = reversed(limbs)
    return [
        low * digits[i] + middle * digits[i + 1] + high * digits[i + 2] for i in range(_COLUMNS)
    ]


def _width(angle: Value) -> int:
    """The bits in a digit."""
    return by_dtype(angle, 15, 30)


def _reduce_far(angle: Value) -> tuple[Pair, Value]:
    """What `_reduce_near` gives, for an angle of 2^_NEAR or more."""
    columns, width = _quarter_turns(angle), _width(angle)
    half = 1 << (width - 1)
    columns[1] += half  # So that the integer part is the nearest one.
    for i in reversed(range(1, _COLUMNS)):
        columns[i - 1] += columns[i] >> width
        columns[i] &= 2 * half - 1
    columns[1] -= half
    quadrant, *digits = (convert(column, "int32") for column in columns)
    hi, *terms = (convert(x, angle.dtype) * 2.0 ** (-width * i) for i, x in enumerate(digits, 1))
    errors = []
    for term in terms:  # A sum that cancels is exact.
        total = pairs.ordered_sum(hi, term)
        hi = total.hi
        errors.append(total.lo)
    return Pair(hi, sum(errors[1:], errors[0])) * pairs.constant(PI / 2, angle.dtype), quadrant


def _reduce_near(angle: Value) -> tuple[Pair, Value]:
    """`r` within about pi/4 and an int32 `n`, with angle = r + n * pi/2 modulo 2 pi."""
    whole, quadrant = nearest_integer(angle * float(2 / PI))
    r = pairs.exact(angle)
    for piece in pairs.pieces(PI / 2, angle.dtype, 4):
        product = pairs.two_product(whole, const(piece, angle.dtype))
        r = r - product.hi - product.lo
    return r, quadrant


def _turned_sine(x: Value, quarter_turns: int) -> Value:
    """sin(|x| + quarter_turns * pi/2)."""
    angle, is_near = abs(x), abs(x) <= 2.0**_NEAR
    near, near_quadrant = _reduce_near(angle)
    far, far_quadrant = _reduce_far(maximum(2.0**_NEAR, angle))
    sine, cosine = sin_cos_pair(pairs.select(is_near, near, far))
    quadrant = where(is_near, near_quadrant, far_quadrant) + quarter_turns
    value = where((quadrant & 1) == 0, sine.hi, cosine.hi)
    return where(is_finite(x), where((quadrant & 2) == 0, value, -value), NAN)


@composite(lambda library, x: library.xp.sin(x), lambda y, x: [cos(x)])
def sin(x: Value) -> Value:
    """The sine, within 0.6 ulp for every finite number."""
    sine = _turned_sine(x, 0)
    return where(abs(x) < 2.0**-30, x, where(x < 0, -sine, sine))


@composite(lambda library, x: library.xp.cos(x), lambda y, x: [-sin(x)])
def cos(x: Value) -> Value:
    """The cosine, within 0.6 ulp for every finite number."""
    return _turned_sine(x, 1)
