"""Correctly rounded float32 quotients and roots, for platforms whose own are approximate.

On an NVIDIA GPU XLA divides with `div.full`, which may be 2 ulps off, and libdevice's root is
`sqrt.approx`. Each function here takes the platform's answer for the mantissas as a guess, and
corrects it by the exact remainder. That fits an int32, so the products that lead to it may wrap.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from samebits.arrays.jax import JAX
from samebits.arrays.library import Array

_FRACTION, _BIAS, _TOP = 23, 127, 255
_ONE = 1 << _FRACTION
_REACH = 4
"""How many units of the last place a guess may be off. Above a power of two, one ulp is two."""
_STEPS = range(-_REACH, _REACH)


def divide(a: Array, b: Array, guess: Callable[[Array, Array], Array] = jnp.divide) -> Array:
    """`a / b` for operands that are not subnormal. A subnormal quotient is flushed."""
    (top, high), (bottom, low) = _parts(a), _parts(b)
    ordinary = _is_ordinary(high) & _is_ordinary(low)
    less = (top < bottom).astype(jnp.int32)
    top, exponent = top << less, high - low - less + _BIAS
    rough = guess(jnp.where(ordinary, _float(top), a), jnp.where(ordinary, _float(bottom), b))
    digits = (rough * _ONE).astype(jnp.int32)
    twice = 2 * ((top << _FRACTION) - digits * bottom)
    digits = _corrected(digits, [twice > (2 * k + 1) * bottom for k in _STEPS])
    size = jnp.where(exponent >= _TOP, _TOP << _FRACTION, _pack(digits, exponent))
    sign = (JAX.bitcast(a, "int32") ^ JAX.bitcast(b, "int32")) & -(2**31)
    exact = JAX.bitcast(jnp.where(exponent > 0, size, 0) | sign, "float32")
    return jnp.where(ordinary, exact, rough)


def sqrt(x: Array, guess: Callable[[Array], Array] = jnp.sqrt) -> Array:
    """The root of an operand that is not subnormal."""
    mantissa, exponent = _parts(x)
    ordinary = _is_ordinary(exponent) & (x > 0)
    mantissa = mantissa << (~exponent & 1)  # Leaves an even power of two, as the bias is odd.
    rough = guess(jnp.where(ordinary, _float(mantissa) * (1 / _ONE), x))
    digits = (rough * _ONE).astype(jnp.int32)
    rest = (mantissa << _FRACTION) - digits * digits
    digits = _corrected(digits, [rest > (2 * k + 1) * digits + k * (k + 1) for k in _STEPS])
    exact = JAX.bitcast(_pack(digits, (exponent + _BIAS) >> 1), "float32")
    return jnp.where(ordinary, exact, rough)


@jax.jit
def portable_divide(a: Array, b: Array) -> Array:
    """`divide`, except on a CPU, which needs no help."""
    return jax.lax.platform_dependent(a, b, cpu=jnp.divide, default=divide)


@jax.jit
def portable_sqrt(x: Array) -> Array:
    """`sqrt`, except on a CPU, which needs no help."""
    return jax.lax.platform_dependent(x, cpu=jnp.sqrt, default=sqrt)


def _parts(x: Array) -> tuple[Array, Array]:
    """The 24 digits of a normal number, and its exponent field."""
    bits = JAX.bitcast(x, "int32")
    return (bits & (_ONE - 1)) | _ONE, (bits >> _FRACTION) & _TOP


def _pack(digits: Array, exponent: Array) -> Array:
    return digits + ((exponent - 1) << _FRACTION)


def _is_ordinary(exponent: Array) -> Array:
    return (exponent > 0) & (exponent < _TOP)


def _float(digits: Array) -> Array:
    return digits.astype(jnp.float32)


def _corrected(digits: Array, is_above: list[Array]) -> Array:
    """The rounded digits, from a guess and whether the true value is above each nearby midpoint.

    A quotient or a root never lies on a midpoint, so there are no ties.
    """
    return sum((above.astype(jnp.int32) for above in is_above), digits - _REACH)
