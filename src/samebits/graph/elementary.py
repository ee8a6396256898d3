"""exp, log, pow and cos, built from the basic operations so that they cannot differ by vendor."""

from __future__ import annotations

import math
from fractions import Fraction

from samebits.arrays import dtypes
from samebits.graph import pairs
from samebits.graph.pairs import Pair, horner
from samebits.graph.value import (
    Operand,
    Value,
    apply,
    at_least,
    bitcast,
    bits_of,
    clip,
    composite,
    const,
    convert,
    is_finite,
    is_nan,
    lift,
    maximum,
    sqrt,
    where,
)

INF, NAN = math.inf, math.nan
LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680009493393622")
PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459230781640629")
COS_LIMIT = 2.0**20

# (exp(r) - 1 - r) / r^2 on |r| <= ln(2) / 2: a Chebyshev fit for float32, Taylor's for float64.
_EXP_TAIL: dict[str, list[Fraction | float]] = {
    "float32": [0.5, 0.166665768946066, 0.0416665544984137, 0.00836319488241904, 0.00139262033616],
    "float64": [Fraction(1, math.factorial(n)) for n in range(2, 14)],
}


def _terms(x: Value, float32: int, float64: int) -> int:
    return float32 if x.dtype == "float32" else float64


def nearest_integer(x: Value) -> tuple[Value, Value]:
    """`x` rounded to a whole number, as a float and as an int32, for |x| < 2^22."""
    layout = dtypes.FORMATS[x.dtype]
    # The sum has no room for a fraction, and its low bits are the exponent field of 2^result.
    low = (1 << (layout.fraction_bits - 1)) + layout.bias
    magic = 2.0**layout.fraction_bits + low
    bits = ((layout.bias + layout.fraction_bits) << layout.fraction_bits) + low
    return (x + magic) - magic, convert(bits_of(x + magic) - bits, "int32")


def power_of_two(n: Value, dtype: str) -> Value:
    """2^n for an int32 in the range of normal exponents."""
    layout = dtypes.FORMATS[dtype]
    bits = convert(n + layout.bias, layout.integer) << layout.fraction_bits
    return at_least(bitcast(bits, dtype), layout.min_exponent)


def ldexp(x: Value, n: Value) -> Value:
    """x * 2^n. Beyond twice the range of exponents, `n` acts as the end of that range."""
    layout = dtypes.FORMATS[x.dtype]
    n = clip(n, 2 * layout.min_exponent, 2 * layout.bias)
    half = apply("sar", n, 1)
    return x * power_of_two(half, x.dtype) * power_of_two(n - half, x.dtype)


def exponent_of(x: Value) -> Value:
    """floor(log2 |x|) as an int32: one below the normal range for 0, one above for inf and NaN."""
    layout = dtypes.FORMATS[x.dtype]
    return convert(bits_of(abs(x)) >> layout.fraction_bits, "int32") - layout.bias


def _ln2_pieces(dtype: str) -> list[float]:
    """ln 2 in three floats, the first two so short that any exponent multiplies them exactly."""
    digits = dtypes.FORMATS[dtype].fraction_bits - (8 if dtype == "float32" else 11)
    first = Fraction(round(LN2 * 2**digits), 2**digits)
    second = Fraction(round((LN2 - first) * 4**digits), 4**digits)
    return [float(first), float(second), float(LN2 - first - second)]


def _exp_limit(dtype: str) -> float:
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
    e, n = _exp_parts(clip(x, -_exp_limit(x.dtype), _exp_limit(x.dtype)))
    return ldexp(1 + e, n)


def _decay_parts(x: Value) -> tuple[Value, Value]:
    """`e` and 2^n for x <= 0. The lowest `n` has an exponent field of 0, and so gives zero."""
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


def expm1_parts(x: Pair) -> tuple[Pair, Value]:
    """A small pair `e` and an int32 `n` with exp(x) = (1 + e) * 2^n, for |x| below 2^8 ln 2
    in float32 and 2^11 ln 2 in float64."""
    whole, n = nearest_integer(x.hi * float(1 / LN2))
    first, second, third = _ln2_pieces(x.hi.dtype)
    r = pairs.two_sum(x.hi - whole * first, whole * -second) + (x.lo - whole * third)
    square = r * r
    series = [Fraction(1, math.factorial(k)) for k in range(3, _terms(x.hi, 9, 16))]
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
    series = [Fraction(1, 2 * k + 1) for k in range(2, _terms(x, 7, 13))]
    tail = pairs.constant(Fraction(1, 3), x.dtype) + square.hi * horner(square.hi, series)
    return pairs.constant(LN2, x.dtype) * whole + (s + s * square * tail).scaled(2)


@composite(lambda library, x: library.xp.log(x), lambda y, x: [1 / x])
def log(x: Value) -> Value:
    """The natural logarithm, within 0.51 ulp."""
    special = where(x == 0, -INF, where(x > 0, x, NAN))
    return where((x > 0) & (x < INF), log_pair(x).hi, special)


def _short_log(x: Value) -> tuple[Pair, Value]:
    """The logarithm of a positive finite number, as exact leading terms and a rounded rest."""
    first, *rest = _ln2_pieces(x.dtype)
    m, whole = _mantissa(x)
    f = m - 1
    s, half_square = at_least(f / (m + 1), -dtypes.FORMATS[x.dtype].fraction_bits - 3), f * f * 0.5
    series = s * s * horner(s * s, [Fraction(2, 2 * k + 1) for k in range(1, _terms(f, 5, 11))])
    tail = s * (half_square + series) - half_square + whole * sum(rest)
    return pairs.ordered_sum(whole * first, f), tail


@composite(lambda library, x: library.xp.log1p(x), lambda y, x: [1 / (1 + x)])
def log1p(x: Value) -> Value:
    """log(1 + x), within 1 ulp, for a finite x above -1 or NaN."""
    total = pairs.two_sum(const(1, x.dtype), x)
    head, tail = _short_log(total.hi)
    return head.hi + (head.lo + (tail + total.lo / total.hi))


def _log_of_power(base: Value, exponent: Value) -> Pair:
    """exponent * log(base) for a base that is not negative, held within the range of exp."""
    rough = exponent * log(base)
    limit = _exp_limit(base.dtype)
    beyond = pairs.exact(where((exponent == 0) | (base == 1), 0, clip(rough, -limit, limit)))
    ordinary = (abs(rough) < limit) & (base != 1)
    return pairs.select(ordinary, log_pair(base) * pairs.exact(exponent), beyond)


@composite(lambda library, x, y: x**y)
def _power(base: Value, exponent: Value) -> Value:
    e, n = expm1_parts(_log_of_power(abs(base), exponent))
    magnitude = ldexp((e + const(1, base.dtype)).hi, n)
    whole, odd = _is_whole(exponent), ~_is_whole(exponent * 0.5)
    signed = where(whole & odd, apply("copysign", magnitude, base), magnitude)
    return where((base < 0) & is_finite(base) & ~whole, NAN, signed)


def _is_whole(x: Value) -> Value:
    magic = 2.0 ** dtypes.FORMATS[x.dtype].fraction_bits
    return (abs(x) >= magic) | ((abs(x) + magic) - magic == abs(x))


def power(base: Operand, exponent: Operand) -> Value:
    """base^exponent, within 1 ulp. The literal exponents 2 and 0.5 are a product and a root."""
    if isinstance(base, Value) and not isinstance(exponent, Value):
        if exponent == 2:
            return base * base
        if exponent == 0.5:
            return sqrt(base)
    return _power(*lift(base, exponent))


@composite(lambda library, beta, step: 1 - beta**step)
def bias_correction(beta: Value, step: Value) -> Value:
    """1 - beta^step for 0 <= beta < 1, within 1.5 ulp at any step up to 2^31 - 1.

    Written as it reads, the subtraction would cancel most digits, so this is -expm1(step log beta).
    That passes on no more error than it is given, and so only the leading terms need pairs.
    """
    digits = dtypes.FORMATS[beta.dtype].fraction_bits + 1
    first, *rest = _ln2_pieces(beta.dtype)
    head, tail = _short_log(beta)
    log_beta = pairs.ordered_sum(head.hi, head.lo + tail)
    x = Pair(at_least(log_beta.hi, -digits), log_beta.lo) * pairs.exact(step)

    whole, n = nearest_integer(x.hi * float(1 / LN2))
    r, small = x.hi - whole * first, x.lo - whole * sum(rest)
    small = small + (r + small) * (r + small) * horner(r + small, _EXP_TAIL[beta.dtype])
    scale = power_of_two(n, beta.dtype)
    head = pairs.ordered_sum(1 - scale, -(scale * r))
    result = head.hi + (head.lo - scale * small)
    return where((beta == 0) | (x.hi < -40), 1, where(is_nan(beta), beta, result))


def sin_cos_pair(r: Pair) -> tuple[Pair, Pair]:
    """The sine and cosine of an angle of at most pi/4."""
    dtype, square = r.hi.dtype, r * r

    def series(first: int) -> Pair:
        """1 - r^2/first! + r^4/(first + 2)! - ..., with the first two terms in pairs."""
        orders = range(first + 2, _terms(r.hi, 13, 21), 2)
        rest = [Fraction((-1) ** i, math.factorial(k)) for i, k in enumerate(orders)]
        inner = pairs.constant(Fraction(-1, math.factorial(first)), dtype)
        return square * (inner + square.hi * horner(square.hi, rest)) + const(1, dtype)

    return r * series(3), series(2)


@composite(lambda library, x: library.xp.cos(x))
def cos(x: Value) -> Value:
    """The cosine, within 0.6 ulp for |x| <= 2^20. Beyond that it is NaN."""
    whole, quadrant = nearest_integer(x * float(2 / PI))
    r = pairs.exact(x)
    for piece in pairs.pieces(PI / 2, x.dtype, 4):
        product = pairs.two_product(whole, const(piece, x.dtype))
        r = r - product.hi - product.lo
    sine, cosine = sin_cos_pair(r)
    value = where((quadrant & 1) == 0, cosine.hi, sine.hi)
    return where(abs(x) <= COS_LIMIT, where(((quadrant + 1) & 2) == 0, value, -value), NAN)
