"""The one order in which products are summed, and its arithmetic for targets that lack it.

A chain starts at +0, and takes each term with one fused multiply-add. It is plain IEEE arithmetic:
nothing is flushed until the sum is finished. A CPU or a GPU has an instruction for that step. An
array library has none, and may flush subnormals, so there a number is unpacked into a significand
(`digits`) and an exponent, and the step is emulated by rounding to odd (Boldo and Melquiond).
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from samebits.arrays import dtypes
from samebits.graph.elementary import exponent_of, power_of_two
from samebits.graph.kernel import Kernel, Output, Tracer
from samebits.graph.node import Level
from samebits.graph.pairs import Pair, ordered_sum, two_product, two_sum
from samebits.graph.rounding import cast
from samebits.graph.value import (
    Value,
    apply,
    bitcast,
    bits_of,
    clip,
    convert,
    is_finite,
    maximum,
    where,
)

CHAIN = 1 << 16
"""The most terms in a chain. The next one starts at +0, so that a long sum cannot stall."""
NO_EXPONENT = -(1 << 14)
"""The exponent given to zero. It is below the exponent of any nonzero product."""


@functools.cache
def widening(stored: str, wide: str) -> Kernel:
    """The kernel that converts "x", a stored factor, exactly to the compute dtype."""
    return _kernel(cast(Tracer.read("x", stored), wide))


@functools.cache
def narrowing(wide: str, stored: str, finishes: bool) -> Kernel:
    """The kernel that rounds the sum "x" to `stored`. `finishes` makes -0 and subnormals +0."""
    x, smallest = Tracer.read("x", wide), 2.0 ** dtypes.FORMATS[wide].min_exponent
    if finishes:
        x = where(abs(x) < smallest, 0, x)
    return _kernel(cast(x, stored), flushes=wide == "float64" != stored)


@functools.cache
def unpacking(stored: str, wide: str) -> Kernel:
    """The kernel that splits "x" into its significand and its exponent."""
    x = cast(Tracer.read("x", stored), dtypes.compute_dtype(stored))
    layout, bits = dtypes.FORMATS[x.dtype], bits_of(x)
    magnitude = bits & ~_sign_bit(x.dtype)
    is_small = magnitude < 1 << layout.fraction_bits
    as_integer = bits_of(convert(magnitude, x.dtype)) | (bits & _sign_bit(x.dtype))
    shift = convert(is_small, "int32") * (layout.min_exponent - layout.fraction_bits)
    digits, exponent = _apart(bitcast(where(is_small, as_integer, bits), x.dtype), shift)
    return _kernel(convert(digits, wide), exponent)


@functools.cache
def packing(wide: str) -> Kernel:
    """The inverse of `unpacking`, from "c" and "c.exponent"."""
    (digits, exponent), layout = _read_apart("c", wide), dtypes.FORMATS[wide]
    normal = bits_of(digits) + (convert(exponent, layout.integer) << layout.fraction_bits)
    places = clip(exponent - layout.min_exponent, -layout.fraction_bits, 0) + layout.fraction_bits
    units = convert(abs(digits) * power_of_two(places, wide), layout.integer)
    small = units | (bits_of(digits) & _sign_bit(wide))
    bits = where(exponent < layout.min_exponent, small, normal)
    return _kernel(bitcast(where(is_finite(digits), bits, bits_of(digits)), wide))


@functools.cache
def stepping(wide: str, skips: bool) -> Kernel:
    """The kernel for `a * b + c` on unpacked numbers. With `skips`, it gives `c` where `a` is 0."""
    a, b, c = (_read_apart(name, wide) for name in "abc")
    new = _multiply_add(a, b, c)
    return _kernel(*(where(skips and a.digits == 0, *both) for both in zip(c, new, strict=True)))


class _Apart(NamedTuple):
    """`digits * 2^exponent`. The digits are from 1 to 2 in magnitude, or 0, infinite or NaN."""

    digits: Value
    exponent: Value


def _multiply_add(a: _Apart, b: _Apart, c: _Apart) -> _Apart:
    dtype, layout = c.digits.dtype, dtypes.FORMATS[c.digits.dtype]
    top = maximum(a.exponent + b.exponent, c.exponent)
    # Once a term is this many binades below the other, only its sign affects the result.
    farthest = -2 * layout.fraction_bits - 8

    def scale(exponent: Value) -> Value:
        return power_of_two(maximum(exponent - top, farthest), dtype)

    product = two_product(a.digits, b.digits)
    scaled = product.scaled(scale(a.exponent + b.exponent))
    head = two_sum(c.digits * scale(c.exponent), scaled.hi)
    exact = ordered_sum(head.hi, _to_odd(two_sum(head.lo, scaled.lo)))
    smallest = clip(layout.min_exponent - top, farthest, layout.fraction_bits + 4)
    rounded = _with_underflow(exact, power_of_two(smallest, dtype))
    plain = product.hi + c.digits
    digits, exponent = _apart(where(is_finite(plain), rounded, plain), top)
    return _Apart(where(exponent > layout.bias, digits * math.inf, digits), exponent)


def _to_odd(x: Pair) -> Value:
    """`x` if it is a float, and else its odd neighbour, which no later rounding takes for a tie."""
    bits = bits_of(x.hi)
    toward_zero = bits + apply("sar", bits ^ bits_of(x.lo), 8 * dtypes.itemsize(x.hi.dtype) - 1)
    return bitcast(where(x.lo == 0, bits, toward_zero | 1), x.hi.dtype)


def _with_underflow(x: Pair, smallest: Value) -> Value:
    """`x` rounded once, as if `smallest` were the smallest normal number."""
    offset = apply("copysign", smallest, x.hi)
    nearest = (x.hi + offset) - offset
    half = smallest * 2.0 ** -(dtypes.FORMATS[x.hi.dtype].fraction_bits + 1)
    beyond = x.hi - nearest
    was_no_tie = (beyond == apply("copysign", half, x.lo)) & (x.lo != 0)
    return where(abs(x.hi) < smallest, where(was_no_tie, x.hi + beyond, nearest), x.hi)


def _apart(x: Value, shift: Value) -> _Apart:
    """`x * 2^shift`, for an `x` that is not subnormal."""
    layout = dtypes.FORMATS[x.dtype]
    kept = _sign_bit(x.dtype) | ((1 << layout.fraction_bits) - 1)
    digits = bitcast((bits_of(x) & kept) | (layout.bias << layout.fraction_bits), x.dtype)
    return _Apart(
        where(is_finite(x) & (x != 0), digits, x),
        where(x == 0, NO_EXPONENT, exponent_of(x) + shift),
    )


def _sign_bit(dtype: str) -> int:
    return -1 << (8 * dtypes.itemsize(dtype) - 1)


def _read_apart(slot: str, dtype: str) -> _Apart:
    return _Apart(Tracer.read(slot, dtype), Tracer.read(f"{slot}.exponent", "int32"))


def _kernel(*results: Value, flushes: bool = False) -> Kernel:
    outputs = (Output(str(i), Level.ELEMENT, x.node) for i, x in enumerate(results))
    return Kernel(tuple(outputs), flushes=flushes)
