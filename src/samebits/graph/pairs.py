"""Numbers held as the unevaluated sum of two floats, for about twice the precision.

The algorithms are Knuth's, Dekker's and Veltkamp's. They need no fused multiply-add, only that
each operation rounds once, and they expect operands well below overflow.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from fractions import Fraction

from samebits.arrays import dtypes
from samebits.graph.value import Value, const, convert, where


@dataclasses.dataclass(frozen=True)
class Pair:
    """`hi + lo`, where `hi` is that sum rounded."""

    hi: Value
    lo: Value

    def __neg__(self) -> Pair:
        return Pair(-self.hi, -self.lo)

    def __add__(self, other: Pair | Value) -> Pair:
        if isinstance(other, Value):
            head = two_sum(self.hi, other)
            return ordered_sum(head.hi, head.lo + self.lo)
        head = two_sum(self.hi, other.hi)
        return ordered_sum(head.hi, head.lo + (self.lo + other.lo))

    def __sub__(self, other: Pair | Value) -> Pair:
        return self + -other

    def __mul__(self, other: Pair | Value) -> Pair:
        if isinstance(other, Value):
            head = two_product(self.hi, other)
            return ordered_sum(head.hi, head.lo + self.lo * other)
        head = two_product(self.hi, other.hi)
        return ordered_sum(head.hi, head.lo + (self.hi * other.lo + self.lo * other.hi))

    def __truediv__(self, other: Pair) -> Pair:
        quotient = self.hi / other.hi
        product = two_product(quotient, other.hi)
        rest = ((self.hi - product.hi) - product.lo) + (self.lo - quotient * other.lo)
        return ordered_sum(quotient, rest / other.hi)

    def scaled(self, power_of_two: Value | float) -> Pair:
        """The exact product with a power of two."""
        return Pair(self.hi * power_of_two, self.lo * power_of_two)


def exact(x: Value) -> Pair:
    """A float as a pair. One that was converted from an int32 gets its lost digits back."""
    if x.node.op == "convert" and x.node.args[0].dtype == "int32":
        return from_integer(Value(x.node.args[0]), x.dtype)
    return Pair(x, const(0, x.dtype))


def from_integer(n: Value, dtype: str) -> Pair:
    """An int32, exactly."""
    return ordered_sum(convert(n & ~0xFF, dtype), convert(n & 0xFF, dtype))


def constant(number: Fraction, dtype: str) -> Pair:
    """The pair nearest to a rational number."""
    hi, lo = pieces(number, dtype, 2)
    return Pair(const(hi, dtype), const(lo, dtype))


def pieces(number: Fraction, dtype: str, count: int) -> list[float]:
    """Floats of falling size whose sum approaches `number`."""
    found = []
    for _ in range(count):
        found.append(dtypes.rounded(float(number), dtype))
        number -= Fraction(found[-1])
    return found


def select(condition: Value, a: Pair, b: Pair) -> Pair:
    """`where` for pairs."""
    return Pair(where(condition, a.hi, b.hi), where(condition, a.lo, b.lo))


def two_sum(a: Value, b: Value) -> Pair:
    """The exact sum."""
    total = a + b
    b_part = total - a
    return Pair(total, (a - (total - b_part)) + (b - b_part))


def ordered_sum(large: Value, small: Value) -> Pair:
    """The exact sum, if `large` is zero or its exponent is not below that of `small`."""
    total = large + small
    return Pair(total, small - (total - large))


def two_product(a: Value, b: Value) -> Pair:
    """The exact product, unless its low half underflows."""
    (a_hi, a_lo), (b_hi, b_lo) = _halves(a), _halves(b)
    product = a * b
    return Pair(product, (((a_hi * b_hi - product) + a_hi * b_lo) + a_lo * b_hi) + a_lo * b_lo)


def _halves(x: Value) -> tuple[Value, Value]:
    """Two floats of half the digits each that sum to `x`, so that their products are exact."""
    spread = x * (2.0 ** ((dtypes.FORMATS[x.dtype].fraction_bits + 2) // 2) + 1)
    hi = spread - (spread - x)
    return hi, x - hi


def horner(x: Value, coefficients: Sequence[Fraction | float]) -> Value:
    """A polynomial in plain floats, the constant term first."""
    result = const(float(coefficients[-1]), x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + float(coefficient)
    return result


def monic(x: Value, coefficients: Sequence[float]) -> Value:
    """`horner` with an implied leading coefficient of 1, which saves a multiplication."""
    result = x + coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def on_grid(x: Value, exponent: int) -> Value:
    """The nearest multiple of 2^exponent, for |x| < 2^(exponent + fraction bits - 1)."""
    magic = 1.5 * 2.0 ** (dtypes.FORMATS[x.dtype].fraction_bits + exponent)
    return (x + magic) - magic
