"""Powers, and Adam's bias correction. Their slopes follow torch's conventions at the base 0."""

from __future__ import annotations

from samebits.arrays import dtypes
from samebits.graph import pairs
from samebits.graph.elementary import (
    INF,
    NAN,
    exp_limit,
    exp_terms,
    expm1_parts,
    ldexp,
    log,
    log_pair,
    power_of_two,
    short_log,
)
from samebits.graph.pairs import Pair
from samebits.graph.value import (
    Operand,
    Value,
    apply,
    at_least,
    clip,
    composite,
    const,
    is_finite,
    is_nan,
    lift,
    power_operator,
    sqrt,
    where,
)


def _log_of_power(base: Value, exponent: Value) -> Pair:
    """exponent * log(base) for a base that is not negative, held within the range of exp."""
    rough = exponent * log(base)
    limit = exp_limit(base.dtype)
    beyond = pairs.exact(where((exponent == 0) | (base == 1), 0, clip(rough, -limit, limit)))
    ordinary = (abs(rough) < limit) & (base != 1)
    return pairs.select(ordinary, log_pair(base) * pairs.exact(exponent), beyond)


def _power_slopes(result: Value, base: Value, exponent: Value) -> list[Value]:
    flat = ((base == 0) & (exponent >= 0)) | ((base == INF) & (exponent < 0))
    return [_slope_by_base(base, exponent), result * log(where(flat, 1, base))]


@composite(lambda library, x, y: x**y, _power_slopes)
def _power(base: Value, exponent: Value) -> Value:
    e, n = expm1_parts(_log_of_power(abs(base), exponent))
    magnitude = ldexp((e + const(1, base.dtype)).hi, n)
    whole, odd = _is_whole(exponent), ~_is_whole(exponent * 0.5)
    signed = where(whole & odd, apply("copysign", magnitude, base), magnitude)
    return where((base < 0) & is_finite(base) & ~whole, NAN, signed)


def _second_slopes(slope: Value, base: Value, exponent: Value) -> list[Value]:
    lower = _power(base, exponent - 1)
    _, by_exponent = _power_slopes(lower, base, exponent - 1)
    by_base = _slope_by_base(where(exponent == 0, 1, base), exponent - 1)
    return [exponent * by_base, lower + exponent * by_exponent]


@composite(lambda library, x, y: y * x ** (y - 1), _second_slopes)
def _slope_by_base(base: Value, exponent: Value) -> Value:
    """exponent * base^(exponent - 1), and 0 for the exponent 0.

    The power would magnify the rounding of exponent - 1, so this divides base^exponent by the base
    wherever that is in range, in the order that cannot overflow too early.
    """
    result = _power(base, exponent)
    divided = where(abs(base) < 1, exponent * result / base, exponent * (result / base))
    direct = exponent * _power(base, exponent - 1)
    return where(exponent == 0, 0, where(is_finite(result) & (result != 0), divided, direct))


def _is_whole(x: Value) -> Value:
    magic = 2.0 ** dtypes.FORMATS[x.dtype].fraction_bits
    return (abs(x) >= magic) | ((abs(x) + magic) - magic == abs(x))


@power_operator
def power(base: Operand, exponent: Operand) -> Value:
    """base^exponent, within 1 ulp. The literal exponents 2 and 0.5 are a product and a root."""
    if isinstance(base, Value) and not isinstance(exponent, Value):
        if exponent == 2:
            return base * base
        if exponent == 0.5:
            return sqrt(base)
    return _power(*lift(base, exponent))


@composite(
    lambda library, beta, step: 1 - beta**step,
    lambda y, beta, step: [-slope for slope in _power_slopes(_power(beta, step), beta, step)],
)
def bias_correction(beta: Value, step: Value) -> Value:
    """1 - beta^step for 0 <= beta < 1, within 1.5 ulp at any step up to 2^31 - 1.

    A direct subtraction would cancel most digits, so this computes -expm1(step * log(beta)). That
    form does not amplify relative error, so only the leading terms need pairs of floats.
    """
    digits = dtypes.FORMATS[beta.dtype].fraction_bits + 1
    head, tail = short_log(beta)
    log_beta = pairs.ordered_sum(head.hi, head.lo + tail)
    x = Pair(at_least(log_beta.hi, -digits), log_beta.lo) * pairs.exact(step)

    r, small, n = exp_terms(x)
    scale = power_of_two(n, beta.dtype)
    head = pairs.ordered_sum(1 - scale, -(scale * r))
    result = head.hi + (head.lo - scale * small)
    return where((beta == 0) | (x.hi < -40), 1, where(is_nan(beta), beta, result))
