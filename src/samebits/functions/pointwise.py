"""The elementwise operations that `reproducible` puts in place of torch's or JAX's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from samebits import ops
from samebits.autodiff.function import Function, function
from samebits.graph import derived, gamma
from samebits.graph.elementary import LN2
from samebits.graph.value import Value, apply


def _unary(name: str, maths: Callable[[Value], Value]) -> Function:
    def formula(x: Value) -> Value:
        return maths(x)

    formula.__name__ = formula.__qualname__ = name
    return Function(formula)


_MATHS: dict[str, Callable[[Value], Value]] = {
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "exp2": lambda x: ops.power(2.0, x),
    "log2": lambda x: derived.log_over(x, LN2),
    "log10": lambda x: derived.log_over(x, derived.LN10),
    "tan": lambda x: ops.sin(x) / ops.cos(x),
    **{k: getattr(ops, k) for k in ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "erf")},
    **{k: getattr(derived, k) for k in ("asin", "acos", "atan", "sinh", "cosh", "erfc", "erfinv")},
    **{k: getattr(derived, k) for k in ("asinh", "acosh", "atanh")},
}
ELEMENTARY = {name: _unary(name, maths) for name, maths in _MATHS.items()}
"""The functions of one real number, by their usual names."""

GAMMAS = {name: _unary(name, getattr(gamma, name)) for name in ("lgamma", "digamma", "trigamma")}

SMALL_POWERS: dict[float, Callable[[Value], Value]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    1: lambda x: x,
    0.5: ops.sqrt,
    -0.5: _MATHS["rsqrt"],
    -1: _MATHS["reciprocal"],
    -2: lambda x: 1 / (x * x),
}


@function(static=["exponent"])
def small_power(x: Value, *, exponent: float) -> Value:
    """A power that takes only products and roots."""
    return SMALL_POWERS[exponent](x)


@function
def power(base: Value, exponent: Value) -> Value:
    """Any power. For a finite base other than zero, it has the bits of `small_power`."""
    result, is_plain = ops.power(base, exponent), ops.is_finite(base) & (base != 0)
    for small, formula in SMALL_POWERS.items():
        result = ops.where(is_plain & (exponent == small), formula(base), result)
    return result


@function
def add(a: Value, b: Value, scale: Value | None = None) -> Value:
    """a + scale * b."""
    return a + (b if scale is None else scale * b)


@function
def subtract(a: Value, b: Value, scale: Value | None = None) -> Value:
    """a - scale * b."""
    return a - (b if scale is None else scale * b)


@function
def multiply(a: Value, b: Value) -> Value:
    """a * b."""
    return a * b


@function
def divide(a: Value, b: Value) -> Value:
    """a / b."""
    return a / b


def _is_floored(b: Value, rest: Value) -> Value:
    """Whether the floor of a quotient lies below its truncation."""
    return ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))


@function
def remainder(a: Value, b: Value, rest: Value) -> Value:
    """Python's a % b, from `rest`, which is C's fmod(a, b)."""
    return ops.where(_is_floored(b, rest), rest + b, rest)


@function
def floor_quotient(a: Value, b: Value, rest: Value) -> Value:
    """A value that rounds to Python's a // b, from `rest`, which is C's fmod(a, b)."""
    near = (a - rest) / b - ops.where(_is_floored(b, rest), 1, 0)
    return ops.where(b == 0, a / b, apply("copysign", near, a / b))


@function
def combine(a: Value, b: Value, of_a: Value, of_b: Value) -> Value:
    """A weighted sum of two arrays."""
    return of_a * a + of_b * b


@function
def add_product(x: Value, a: Value, b: Value, scale: Value) -> Value:
    """x + scale * a * b."""
    return x + scale * a * b


@function
def add_quotient(x: Value, a: Value, b: Value, scale: Value) -> Value:
    """x + scale * a / b."""
    return x + scale * a / b


@function
def lerp(start: Value, end: Value, weight: Value) -> Value:
    """Linear interpolation, from the nearer end, so that the weights 0 and 1 are exact."""
    gap = end - start
    return ops.where(abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


@function
def clamp(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    """`x` held between bounds. It is NaN if `x` or a bound is."""
    x = x if low is None else ops.maximum(x, low)
    return x if high is None else ops.minimum(x, high)


@function
def atan2(y: Value, x: Value) -> Value:
    """The angle of the point (x, y)."""
    return derived.atan2(y, x)


@function
def hypot(a: Value, b: Value) -> Value:
    """The length of the vector (a, b)."""
    return derived.hypot(a, b)


@function
def complex_product(a: Value, b: Value, c: Value, d: Value) -> Any:
    """The parts of (a + bi)(c + di)."""
    return a * c - b * d, a * d + b * c


@function
def complex_quotient(a: Value, b: Value, c: Value, d: Value) -> Any:
    """The parts of (a + bi) / (c + di), by Smith's method, which squares nothing."""
    is_flat = abs(c) >= abs(d)
    a, b = ops.where(is_flat, a, b), ops.where(is_flat, b, -a)
    c, d = ops.where(is_flat, c, d), ops.where(is_flat, d, -c)
    ratio = ops.where(d == 0, 0, d / c)
    return (a + b * ratio) / (c + d * ratio), (b - a * ratio) / (c + d * ratio)


@function
def polar(radius: Value, angle: Value) -> Any:
    """The parts of a complex number."""
    return radius * ops.cos(angle), radius * ops.sin(angle)


@function
def log_add_exp(a: Value, b: Value) -> Value:
    """log(e^a + e^b)."""
    gap = ops.where(a == b, 0, -abs(a - b))  # Two equal infinities have no difference.
    return ops.maximum(a, b) + ops.log1p(ops.exp(gap))
