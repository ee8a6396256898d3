"""Conversions between storage dtypes and compute dtypes, written with integer operations.

Libraries agree on these conversions, but their compilers may drop a round trip through a narrower
dtype. No compiler drops integer operations that change the bits.
"""

from __future__ import annotations

from collections.abc import Callable

from samebits.arrays import dtypes
from samebits.graph.value import (
    Value,
    apply,
    bitcast,
    bits_of,
    composite,
    convert,
    is_nan,
    minimum,
    where,
)

QUIET_NAN = 0x7FC00000
_MAGNITUDE = 0x7FFFFFFF
FLOAT16_INF = 0x7C00
_FLOAT16_REBIAS = (127 - 15) << 23
_FLOAT16_TINY = 2.0**-14


def _conversion(dtype: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    return composite(lambda library, x, *noise: library.convert(x, dtype))


def upper_bits(half: Value) -> Value:
    """The bits of a half float as the upper half of an int32."""
    return convert(bits_of(half), "int32") << 16


def from_upper_bits(bits: Value) -> Value:
    """The bfloat16 whose bits are the upper half of an int32."""
    return bitcast(convert(bits >> 16, "int16"), "bfloat16")


@composite(lambda library, x: library.bitcast(x, "int32"))
def canonical_bits(x: Value) -> Value:
    """The bits of a float32. Every NaN becomes `QUIET_NAN`, which stays a NaN when rounded."""
    return where(is_nan(x), QUIET_NAN, bits_of(x))


@_conversion("float32")
def from_bfloat16(x: Value) -> Value:
    """Exact, except that subnormals read as zero."""
    return bitcast(upper_bits(x), "float32")


@_conversion("bfloat16")
def to_bfloat16(x: Value) -> Value:
    """To nearest, ties to even."""
    bits = canonical_bits(x)
    return from_upper_bits(bits + 0x7FFF + ((bits >> 16) & 1))


@_conversion("bfloat16")
def to_bfloat16_stochastic(x: Value, noise: Value) -> Value:
    """Away from zero with the probability that makes the mean exact."""
    return from_upper_bits(canonical_bits(x) + noise)


@_conversion("float32")
def from_float16(x: Value) -> Value:
    """Exact: a subnormal float16 is a normal float32."""
    bits = convert(bits_of(x), "int32")
    return bitcast(widen_float16(bits & 0x7FFF) | (bits & ~_MAGNITUDE), "float32")


def widen_float16(magnitude: Value, extra: int = 0) -> Value:
    """The float32 bits of an unsigned float16 that has `extra` more fraction bits."""
    rebias = where(magnitude >= FLOAT16_INF << extra, 2 * _FLOAT16_REBIAS, _FLOAT16_REBIAS)
    subnormal = bits_of(convert(magnitude, "float32") * 2.0 ** (-24 - extra))
    return where(magnitude < 0x400 << extra, subnormal, (magnitude << (13 - extra)) + rebias)


@_conversion("float16")
def to_float16(x: Value) -> Value:
    """To nearest, ties to even."""
    magnitude = bits_of(x) & _MAGNITUDE
    # The last place of 0.5 is worth 2^-24, as that of a subnormal float16 is.
    subnormal = bits_of(abs(x) + 0.5) & 0xFFFF
    return sign_float16(x, _narrow(x, 0xFFF + ((magnitude >> 13) & 1), subnormal, 0))


@_conversion("float16")
def to_float16_stochastic(x: Value, noise: Value) -> Value:
    """Away from zero with the probability that makes the mean exact."""
    return sign_float16(x, narrow_float16(x, noise))


def narrow_float16(x: Value, noise: Value, extra: int = 0) -> Value:
    """Round stochastically to the bits that `widen_float16` takes."""
    noise = noise >> extra if extra else noise
    subnormal = (convert(abs(x) * 2.0**40, "int32") + noise) >> (16 - extra)
    return _narrow(x, noise >> 3, subnormal, extra)


def _narrow(x: Value, increment: Value, subnormal: Value, extra: int) -> Value:
    normal = ((bits_of(x) & _MAGNITUDE) - _FLOAT16_REBIAS + increment) >> (13 - extra)
    return where(abs(x) < _FLOAT16_TINY, subnormal, minimum(normal, FLOAT16_INF << extra))


def sign_float16(x: Value, magnitude: Value) -> Value:
    """The float16 with the bits `magnitude` and the sign of the float32 `x`. NaN if `x` is NaN."""
    bits = where(is_nan(x), 0x7E00, magnitude | (apply("sar", bits_of(x), 16) & 0x8000))
    return bitcast(convert(bits, "int16"), "float16")


def cast(x: Value, dtype: str, noise: Value | None = None) -> Value:
    """`x` as another floating dtype. A float64 becomes a half by way of float32.

    `noise`, 16 random bits, makes the rounding to a half stochastic.
    """
    if x.dtype == dtype:
        return x
    if x.dtype in dtypes.HALVES:
        x = from_bfloat16(x) if x.dtype == "bfloat16" else from_float16(x)
    if dtype in dtypes.WIDE:
        return convert(x, dtype)
    x = convert(x, "float32")
    if noise is None:
        return to_bfloat16(x) if dtype == "bfloat16" else to_float16(x)
    return (to_bfloat16_stochastic if dtype == "bfloat16" else to_float16_stochastic)(x, noise)


@composite(lambda library, x, rounded: rounded, lambda y, x, rounded: [1, None])
def precision_cast(x: Value, rounded: Value) -> Value:
    """`rounded`, which a compiled target may replace by `x` if `Numerics` lets it."""
    return rounded


def round_to(x: Value, dtype: object) -> Value:
    """`x` rounded to the precision of a narrower dtype, as if it had been stored in it."""
    name = dtypes.name_of(dtype)
    if name not in dtypes.FLOATS:
        raise TypeError(f"round_to takes one of {', '.join(dtypes.FLOATS)}, not {dtype!r}")
    return precision_cast(x, cast(cast(x, name), x.dtype))
