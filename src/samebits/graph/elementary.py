"""exp and log, built from the basic operations so that they cannot differ by vendor."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import TypeVar

from samebits.arrays import dtypes
from samebits.graph import pairs
from samebits.graph.pairs import Pair, horner
from samebits.graph.value import (
    Value,
    apply,
    at_least,
    bitcast,
    bits_of,
    clip,
    composite,
    const,
    convert,
    maximum,
    where,
)

_T = TypeVar("_T")

INF, NAN = math.inf, math.nan
LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680009493393622")

# (exp(r) - 1 - r) / r^2 on |r| <= ln(2) / 2: a Chebyshev fit for float32, Taylor's for float64.
_EXP_TAIL: dict[str, list[Fraction | float]] = {
    "float32": [0.5, 0.166665768946066, 0.0416665544984137, 0.00836319488241904, 0.00139262033616],
    "float64": [Fraction(1, math.factorial(n)) for n in range(2, 14)],
}


def by_dtype(x: Value, float32: _T, float64: _T) -> _T:
    """The choice for the dtype of `x`."""
    return float32 if x.dtype == "float32" else float64


def nearest_integer(x: Value, plus: int = 0) -> tuple[Value, Value]:
    """round(x) as a float, and round(x) + `plus` as an int32, for |x| < 2^22."""
    layout = dtypes.FORMATS[x.dtype]
    # The sum has no room for a fraction, and its low bits are the exponent field of 2^result.
    low = (1 << (layout.fraction_bits - 1)) + layout.bias
    magic = 2.0**layout.fraction_bits + low + plus
    bits = ((layout.bias + layout.fraction_bits) << layout.fraction_bits) + low
    return (x + magic) - magic, convert(bits_of(x + magic) - bits, "int32")


def power_of_two(n: Value, dtype: str) -> Value:
    """2^n for an int32 in the range of normal exponents."""
    layout = dtypes.FORMATS[dtype]
    bits = convert(n + layout.bias, layout.integer) << layout.fraction_bits
    return at_least(bitcast(bits, dtype), layout.min_exponent)


def ldexp(x: Value, n: Value) -> Value:
    """x * 2^n. `n` is clipped to twice the range of normal exponents."""
    layout = dtypes.FORMATS[x.dtype]
    n = clip(n, 2 * layout.min_exponent, 2 * layout.bias)
    half = apply("sar", n, 1)
    return x * power_of_two(half, x.dtype) * power_of_two(n - half, x.dtype)


def exponent_of(x: Value) -> Value:
    """floor(log2 |x|) as an int32: one below the normal range for 0, one above for inf and NaN."""
    layout = dtypes.FORMATS[x.dtype]
    return convert(bits_of(abs(x)) >> layout.fraction_bits, "int32") - layout.bias


def _ln2_pieces(dtype: str) -> list[float]:
    """ln 2 as a sum of three floats. An exponent times either of the first two is exact."""
    digits = dtypes.FORMATS[dtype].fraction_bits - (8 if dtype == "float32" else 11)
    first = Fraction(round(LN2 * 2**digits), 2**digits)
    second = Fraction(round((LN2 - first) * 4**digits), 4**digits)
    return [float(first), float(second), float(LN2 - first - second)]


def exp_limit(dtype: str) -> float:
    """A bound past which exp is zero or infinite."""
    return (dtypes.FORMATS[dtype].bias + 3) * float(LN2)


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """A small `e` and an int32 `n` with exp(x) = (1 + e) * 2^n, for |x| within the range of exp."""
    whole, n = nearest_integer(x * float(1 / LN2))
    first, *rest = _ln2_pieces(x.dtype)
    r = (x - whole * first) - whole * sum(rest)
    return r + r * r * horner(r, _EXP_TAIL[x.dtype]), n


@composite(lambda library, x: library.xp.exp(x), lambda y, x: [y])
def exp(x: Value) -> Value:
    """e^x, within 1.2 ulp."""
    e, n = _exp_parts(clip(x, -exp_limit(x.dtype), exp_limit(x.dtype)))
    return ldexp(1 + e, n)


def _decay_parts(x: Value) -> tuple[Value, Value]:
    """`e` and 2^n with exp(x) = (1 + e) * 2^n, for x <= 0. At the lowest `n`, 2^n reads as 0."""
    e, n = _exp_parts(maximum(-dtypes.FORMATS[x.dtype].bias * float(LN2), x))
    return e, power_of_two(n, x.dtype)


@composite(lambda library, x: library.xp.exp(x), lambda y, x: [y])
def exp_nonpositive(x: Value) -> Value:
    """`exp`, to the bit and in fewer operations, for x <= 0 or NaN."""
    e, scale = _decay_parts(x)
    return (1 + e) * scale


@composite(
    lambda library, a, b, x: a - b * library.xp.exp(x),
    lambda y, a, b, x: [1, -exp_nonpositive(x), -b * exp_nonpositive(x)],
)
def minus_times_exp(a: Value, b: Value, x: Value) -> Value:
    """a - b * exp(x) for x <= 0, which keeps its digits even if a equals b and x is tiny."""
    e, scale = _decay_parts(x)
    return (a - b * scale) - b * scale * e


def exp_terms(x: Pair) -> tuple[Value, Value, Value]:
    """An exact `r`, a rounded `small` and an int32 `n` with exp(x) = (1 + r + small) * 2^n."""
    whole, n = nearest_integer(x.hi * float(1 / LN2))
    first, *rest = _ln2_pieces(x.hi.dtype)
    r, small = x.hi - whole * first, x.lo - whole * sum(rest)
    return r, small + (r + small) * (r + small) * horner(r + small, _EXP_TAIL[r.dtype]), n


def expm1_parts(x: Pair) -> tuple[Pair, Value]:
    """A small pair `e` and an int32 `n` with exp(x) = (1 + e) * 2^n, for |x| below 2^8 ln 2
    in float32 and 2^11 ln 2 in float64."""
    whole, n = nearest_integer(x.hi * float(1 / LN2))
    first, second, third = _ln2_pieces(x.hi.dtype)
    r = pairs.two_sum(x.hi - whole * first, whole * -second) + (x.lo - whole * third)
    square = r * r
    series = [Fraction(1, math.factorial(k)) for k in range(3, by_dtype(x.hi, 9, 16))]
    return r + square.scaled(0.5) + square.hi * r.hi * horner(r.hi, series), n


def _mantissa(x: Value) -> tuple[Value, Value]:
    """`m` between sqrt(1/2) and sqrt(2), and a whole float `n`, with x = m * 2^n."""
    shift = dtypes.FORMATS[x.dtype].fraction_bits
    n = apply("sar", bits_of(x) - bits_of(const(math.sqrt(0.5), x.dtype)), shift)
    m = bitcast(bits_of(x) - (n << shift), x.dtype)
    return at_least(m, -1), convert(convert(n, "int32"), x.dtype)


def log_pair(x: Value) -> Pair:
    """The logarithm of a positive finite number, to about 12 bits more than a float holds."""
    m, whole = _mantissa(x)
    # log m = 2 atanh(s) = 2 (s + s^3/3 + s^5/5 + ...)
    s = pairs.exact(m - 1) / pairs.two_sum(m, const(1, x.dtype))
    square = s * s
    series = [Fraction(1, 2 * k + 1) for k in range(2, by_dtype(x, 7, 13))]
    tail = pairs.constant(Fraction(1, 3), x.dtype) + square.hi * horner(square.hi, series)
    return pairs.constant(LN2, x.dtype) * whole + (s + s * square * tail).scaled(2)


@composite(lambda library, x: library.xp.log(x), lambda y, x: [1 / x])
def log(x: Value) -> Value:
    """The natural logarithm, within 0.51 ulp."""
    special = where(x == 0, -INF, where(x > 0, x, NAN))
    return where((x > 0) & (x < INF), log_pair(x).hi, special)


def short_log(x: Value) -> tuple[Pair, Value]:
    """The logarithm of a positive finite number, as exact leading terms and a rounded rest."""
    first, *rest = _ln2_pieces(x.dtype)
    m, whole = _mantissa(x)
    f = m - 1
    s, half_square = at_least(f / (m + 1), -dtypes.FORMATS[x.dtype].fraction_bits - 3), f * f * 0.5
    series = s * s * horner(s * s, [Fraction(2, 2 * k + 1) for k in range(1, by_dtype(f, 5, 11))])
    tail = s * (half_square + series) - half_square + whole * sum(rest)
    return pairs.ordered_sum(whole * first, f), tail


@composite(lambda library, x: library.xp.log1p(x), lambda y, x: [1 / (1 + x)])
def log1p(x: Value) -> Value:
    """log(1 + x), within 1 ulp, for a finite x above -1 or NaN."""
    total = pairs.two_sum(const(1, x.dtype), x)
    head, tail = short_log(total.hi)
    return head.hi + (head.lo + (tail + total.lo / total.hi))
