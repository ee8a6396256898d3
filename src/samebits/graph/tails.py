"""Exponential and Gaussian tails that keep their digits down to the smallest normal number.

Activations are made of these, so they spend few operations: each is a ratio of short polynomials,
left undivided, so that a whole formula needs one division. The argument `u` is never positive.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

from samebits.arrays import dtypes
from samebits.graph.elementary import LN2, by_dtype, nearest_integer, power_of_two
from samebits.graph.pairs import horner, monic, on_grid
from samebits.graph.value import Operand, Value, maximum

ROOT_TWO_PI = 2.5066282746310007
_HEADROOM = 24
LIFT = 2.0**_HEADROOM
"""The factor by which `lifted_exp` scales exp, so that a subnormal exp becomes normal."""
LOGISTIC_LIMITS = 100, 724
"""Limits `a` for `folded`, in float32 and float64: a e^-a is 0, but `lifted_exp` is in range."""

# r coth(r / 2) in powers of r^2: minimax fits for the relative error of the exp below, which is
# 2e-9 for |r| up to 0.42, and 2e-19 up to 0.35.
_COTH = {
    "float32": [2, 0.16666561444251018, -0.0027604993735385946],
    "float64": [
        2,
        0.16666666666666544,
        -0.0027777777776611663,
        6.613756228911529e-05,
        -1.6533815761009439e-06,
        4.1352957884297403e-08,
    ],
}
# exp(-a^2 / 2) / Phi(-a) = sqrt(2 pi) a + P(a) / Q(a). These are P, and Q less its leading 1:
# minimax fits that are exact at 0, with relative errors of 4.3e-8 up to 13.3 and 4e-18 up to 37.8.
_MILLS = {
    "float32": (
        [177.09766, 87.57064, 22.47869, 2.5042489],
        [88.54883, 84.11292, 37.451054, 8.93358],
    ),
    "float64": (
        [
            3515076.3876868566,
            4348119.265325965,
            2751027.1860026373,
            1129973.1759379434,
            327231.64176683145,
            68770.50650454764,
            10459.809943207092,
            1111.5662489360016,
            75.29904189177547,
            2.506628274404337,
        ],
        [
            1757538.1938434283,
            2974494.5079898755,
            2490071.899144128,
            1334799.3540540757,
            503047.5572351086,
            138711.9536331219,
            28316.366777707528,
            4232.94030153908,
            445.4507755893436,
            30.03997146752859,
        ],
    ),
}


class Ratio(NamedTuple):
    """`top / bottom`, left undivided so that it cannot underflow before a factor scales it up."""

    top: Value
    bottom: Value

    @property
    def value(self) -> Value:
        """The number."""
        return self.top / self.bottom

    def times(self, factor: Operand) -> Value:
        """Its product with a factor of ordinary size."""
        return factor * self.top / self.bottom

    def compounded(self, other: Ratio) -> Ratio:
        """Its product with another."""
        return Ratio(self.top * other.top, self.bottom * other.bottom)


def folded(x: Value, float32: float, float64: float) -> Value:
    """-|x|, with |x| held below the limit for its dtype. NaN stays NaN.

    A limit must lie where the caller's tail has underflowed, but within the range of `lifted_exp`.
    """
    return maximum(-by_dtype(x, float32, float64), -abs(x))


def lifted_exp(x: Value, rate: Fraction = Fraction(1), rest: Value | None = None) -> Ratio:
    """LIFT * exp(rate * (x + rest)), for an exponent from -103 in float32 or -725 in float64 to 0.

    `rest` holds the digits that do not fit `x`, and adds at most 0.07 to the exponent.
    """
    step = LN2 / rate
    whole, n = nearest_integer(x * float(1 / step), plus=_HEADROOM)
    unit = Fraction(2) ** (math.frexp(step)[1] - dtypes.FORMATS[x.dtype].fraction_bits)
    unit *= by_dtype(x, 2**7, 2**10)
    first = round(step / unit) * unit  # So short that `whole` multiplies it exactly.
    small = whole * float(first - step)
    r = (x - whole * float(first)) + (small if rest is None else rest + small)
    return _reduced_exp(r, rate, n)


def lifted_exp2(x: Value) -> Ratio:
    """LIFT * 2^x, within the range of `lifted_exp`."""
    whole, n = nearest_integer(x, plus=_HEADROOM)
    return _reduced_exp(x - whole, LN2, n)


def _reduced_exp(r: Value, rate: Fraction, n: Value) -> Ratio:
    """exp(rate * r) * 2^n for a small exponent."""
    even = horner(r * r, [Fraction(c) * rate ** (2 * k - 1) for k, c in enumerate(_COTH[r.dtype])])
    return Ratio((even + r) * power_of_two(n, r.dtype), even - r)


def logistic(t: Ratio) -> Ratio:
    """sigmoid(v), from `lifted_exp` of v."""
    return Ratio(t.top, t.bottom * LIFT + t.top)


def lifted_gaussian(u: Value, rate: Fraction) -> Ratio:
    """LIFT * exp(-rate * u^2), without the error that the rounding of u^2 would bring."""
    head = leading_digits(u)
    return lifted_exp(head * head, -rate, (u - head) * (u + head))


def leading_digits(u: Value) -> Value:
    """`u` so short that its square is exact, for |u| below 16 in float32 and 64 in float64."""
    return on_grid(u, by_dtype(u, -8, -20))


def mills(u: Value) -> Ratio:
    """Phi(u) / (LIFT * exp(-u^2 / 2)), where Phi is the normal distribution."""
    p, q = ([c * (-1) ** k for k, c in enumerate(fit)] for fit in _MILLS[u.dtype])
    top = monic(u, q)  # Its degree is even.
    return Ratio(top, horner(u, [c * LIFT for c in p]) - u * (ROOT_TWO_PI * LIFT) * top)
