"""Elementary functions that torch or JAX has and `ops` lacks, built from those in `ops`.

Each is within 4 ulp unless it says otherwise. Torch and JAX supply their derivatives.
"""

from __future__ import annotations

import math
from fractions import Fraction

from samebits.arrays import dtypes
from samebits.graph import pairs
from samebits.graph.elementary import INF, LN2, NAN, by_dtype, exp, log, log_pair
from samebits.graph.pairs import horner
from samebits.graph.special import erf, erf_slope, erf_tail, expm1, log1p
from samebits.graph.value import (
    Value,
    apply,
    bits_of,
    const,
    is_finite,
    maximum,
    minimum,
    sqrt,
    where,
)

LN10 = Fraction("2.3025850929940456840179914546843642076011")


def _signed_as(x: Value, magnitude: Value) -> Value:
    return apply("copysign", magnitude, x)


def _is_huge(x: Value) -> Value:
    """Whether `x` is so large that 1 is negligible beside x^2."""
    return x > 2.0 ** dtypes.FORMATS[x.dtype].fraction_bits


def nearest(x: Value, *, ties_to_even: bool = True) -> Value:
    """The nearest integer. A tie goes to the even one, or else away from zero."""
    size, unit = abs(x), 2.0 ** dtypes.FORMATS[x.dtype].fraction_bits
    whole = where(size < unit, (size + unit) - unit, size)  # The sum has no digits for a fraction.
    return _signed_as(x, whole if ties_to_even else where(size - whole == 0.5, whole + 1, whole))


def floor(x: Value) -> Value:
    """The largest integer that is not above `x`."""
    return where(nearest(x) > x, nearest(x) - 1, nearest(x))


def ceil(x: Value) -> Value:
    """The smallest integer that is not below `x`."""
    return -floor(-x)


def cbrt(x: Value) -> Value:
    """The cube root: an estimate, and a step of Newton's method."""
    size = abs(x)
    rough = exp(log(size) / 3)
    root = rough + (size / (rough * rough) - rough) / 3
    return where((size > 0) & (size < INF), _signed_as(x, root), x)


def log_over(x: Value, log_of_base: Fraction) -> Value:
    """The logarithm to another base. It is exact when `x` is a power of that base."""
    ordinary = log_pair(x) * pairs.constant(1 / log_of_base, x.dtype)
    return where((x > 0) & (x < INF), ordinary.hi, log(x))


def hypot(a: Value, b: Value) -> Value:
    """sqrt(a^2 + b^2), which overflows only if the result does."""
    large, small = maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
    ratio = where(large == 0, 0, small / large)
    return where((abs(a) == INF) | (abs(b) == INF), INF, large * sqrt(1 + ratio * ratio))


def atan2(y: Value, x: Value) -> Value:
    """The angle of the point (x, y), with C's rules for zeros and infinities."""
    large, small = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
    t = where(large == 0, 0, where(small == INF, 1, small / large))
    is_far = t > 0.5
    r = where(is_far, (t - 1) / (t + 1), t)
    series = [Fraction((-1) ** k, 2 * k + 1) for k in range(1, by_dtype(x, 12, 26))]
    angle = r + r * (r * r * horner(r * r, series))
    angle = where(is_far, math.pi / 4 + angle, angle)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return _signed_as(y, where((bits_of(x) < 0) & (x == x), math.pi - angle, angle))


def atan(x: Value) -> Value:
    """The inverse of the tangent."""
    return atan2(x, const(1, x.dtype))


def asin(x: Value) -> Value:
    """The inverse of the sine."""
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Value) -> Value:
    """The inverse of the cosine."""
    return atan2(sqrt((1 - x) * (1 + x)), x)


def _half_exp(x: Value) -> Value:
    """e^x / 2, also where e^x overflows."""
    root = exp(x * 0.5)
    return where(is_finite(exp(x)), exp(x) * 0.5, root * 0.5 * root)


def sinh(x: Value) -> Value:
    """The hyperbolic sine."""
    t = expm1(abs(x))
    return _signed_as(x, where(abs(x) > 40, _half_exp(abs(x)), (t + t / (t + 1)) * 0.5))


def cosh(x: Value) -> Value:
    """The hyperbolic cosine."""
    return _half_exp(abs(x)) + 0.25 / _half_exp(abs(x))


def asinh(x: Value) -> Value:
    """The inverse of `sinh`."""
    a = abs(x)
    near = log1p(a + a * a / (1 + sqrt(1 + a * a)))
    return _signed_as(x, where(_is_huge(a), log(a) + float(LN2), near))


def acosh(x: Value) -> Value:
    """The inverse of `cosh`."""
    near = log1p((x - 1) + sqrt((x - 1) * (x + 1)))
    return where(x < 1, NAN, where(_is_huge(x), log(x) + float(LN2), near))


def atanh(x: Value) -> Value:
    """The inverse of `tanh`."""
    return _signed_as(x, log1p(2 * abs(x) / (1 - abs(x))) * 0.5)


def erfc(x: Value) -> Value:
    """1 - erf(x), with its digits far into the tail. There it is within 8 ulp."""
    return where(x < 0.5, 1 - erf(x), erf_tail(x))


def erfinv(x: Value) -> Value:
    """The inverse of `erf`: Winitzki's estimate, and then steps of Halley's method."""
    a = abs(x)
    w = -log1p(-(a * a)) / 0.147
    half = 2 / (math.pi * 0.147) - w * 0.0735
    root = sqrt(half * half + w)
    y = where(a < 2.0**-20, a * (math.sqrt(math.pi) / 2), sqrt(root - half))
    for _ in range(by_dtype(x, 2, 3)):
        step = where(a < 0.6, erf(y) - a, (1 - a) - erf_tail(y)) / erf_slope(y)
        y = y - step / (1 + y * step)
    return _signed_as(x, where(a == 1, INF, y))
