"""Activations of the form x F(x), where F is a distribution with F(x) = 1 - F(-x).

Each is computed from the tail F(u) at u = -|x|, and its slope from the slope at u, so both keep
their digits where they are tiny. Each is -0 at -inf and inf at inf, with the slopes 0 and 1.
A slope is within 7 ulp, except from -2 to 0, where it crosses zero: there its absolute error is
below 2 epsilons.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

from samebits.arrays import dtypes
from samebits.graph.elementary import by_dtype
from samebits.graph.pairs import on_grid
from samebits.graph.special import bounded, erf_model, sigmoid_model, sigmoid_slope, tanh
from samebits.graph.tails import (
    LIFT,
    LOGISTIC_LIMITS,
    ROOT_TWO_PI,
    Ratio,
    folded,
    leading_digits,
    lifted_exp,
    lifted_gaussian,
    logistic,
    mills,
)
from samebits.graph.value import Operand, Value, apply, composite, where

# `gelu_tanh` is x sigmoid(v), with v = _LINEAR x + _CUBIC x^3. _LINEAR is sqrt(8 / pi).
_LINEAR = Fraction("1.5957691216057307117597842397375274739034")
_CUBIC = _LINEAR * Fraction("0.044715")


def _gated(x: Value, u: Value, tail: Ratio) -> Value:
    """x F(x), from F(u). Where x / 2 underflows, so does the result."""
    low, smallest = tail.times(u), 2.0 ** (dtypes.FORMATS[x.dtype].min_exponent + 1)
    return apply("copysign", where(x >= smallest, x + low, low), x)


def _mirrored(x: Value, slope: Value) -> Value:
    """The slope at `x`, from the slope at -|x|."""
    return where(x < 0, slope, 1 - slope)


def _logistic_slope_model(library: Any, v: Any, pull: Any) -> Any:
    return sigmoid_model(library, v) * (1 + pull * sigmoid_model(library, -v))


def _logistic_bend(x: Value, v: Value, dv: Operand, ddv: Operand) -> Value:
    """The second derivative of x sigmoid(v(x)), from v and its first two derivatives."""
    return sigmoid_slope(v) * (2 * dv + x * (ddv - dv * dv * tanh(v * 0.5)))


@composite(lambda library, x: x * sigmoid_model(library, x), lambda y, x: [_silu_slope(x)])
def silu(x: Value) -> Value:
    """x sigmoid(x), within 4 ulp."""
    u = folded(x, *LOGISTIC_LIMITS)
    return _gated(x, u, logistic(lifted_exp(u)))


@composite(
    lambda library, x: _logistic_slope_model(library, x, x),
    lambda y, x: [_logistic_bend(bounded(x), x, 1, 0)],
)
def _silu_slope(x: Value) -> Value:
    u = folded(x, *LOGISTIC_LIMITS)
    t = lifted_exp(u)
    top, bottom = logistic(t)
    return _mirrored(x, top * (bottom + u * (t.bottom * LIFT)) / (bottom * bottom))


def _gaussian(x: Value) -> tuple[Value, Ratio]:
    u = folded(x, 14.25, 38)
    return u, lifted_gaussian(u, Fraction(1, 2))


def _normal_model(library: Any, x: Any) -> Any:
    return (1 + erf_model(library, x * math.sqrt(0.5))) / 2


def _density_model(library: Any, x: Any) -> Any:
    return library.xp.exp(-x * x / 2) / ROOT_TWO_PI


@composite(lambda library, x: x * _normal_model(library, x), lambda y, x: [_gelu_slope(x)])
def gelu(x: Value) -> Value:
    """x Phi(x) for the normal distribution Phi, within 7 ulp."""
    u, gaussian = _gaussian(x)
    return _gated(x, u, gaussian.compounded(mills(u)))


@composite(
    lambda library, x: _normal_model(library, x) + x * _density_model(library, x),
    lambda y, x: [_density(x) * (2 - bounded(x) * bounded(x))],
)
def _gelu_slope(x: Value) -> Value:
    u, gaussian = _gaussian(x)
    top, bottom = mills(u)
    factor = Ratio(top + u * (1 / ROOT_TWO_PI / LIFT) * bottom, bottom)
    return _mirrored(x, gaussian.compounded(factor).value)


@composite(_density_model, lambda y, x: [-bounded(x) * y])
def _density(x: Value) -> Value:
    _, gaussian = _gaussian(x)
    return gaussian.times(1 / ROOT_TWO_PI / LIFT)


def _cubic(x: Any) -> Any:
    return x * (float(_LINEAR) + float(_CUBIC) * (x * x))


def _cubic_slope(x: Any) -> Any:
    return float(_LINEAR) + float(3 * _CUBIC) * (x * x)


def _cubic_gate(x: Value) -> tuple[Value, Ratio]:
    """u = -|x| and sigmoid(v(u)). Its relative error is v's absolute one, so v has extra digits."""
    u = folded(x, 10.5, 21.3)
    head, grid = leading_digits(u), by_dtype(x, 2**16, 2**40)
    offset = Fraction(round(_LINEAR / _CUBIC * grid), grid)
    factor = head * head + float(offset)  # Exact, and cut so that a product with `head` is too.
    upper = on_grid(factor, by_dtype(x, -4, -16))
    lower = (factor - upper) + float(_LINEAR / _CUBIC - offset)
    rest = head * lower + (u - head) * (u * (u + head) + factor)
    return u, logistic(lifted_exp(head * upper, _CUBIC, rest))


def _gelu_tanh_bend(x: Value) -> Value:
    return _logistic_bend(x, _cubic(x), _cubic_slope(x), float(6 * _CUBIC) * x)


@composite(
    lambda library, x: x * sigmoid_model(library, _cubic(x)), lambda y, x: [_gelu_tanh_slope(x)]
)
def gelu_tanh(x: Value) -> Value:
    """x (1 + tanh(sqrt(2/pi) (x + 0.044715 x^3))) / 2, within 4 ulp. It approximates `gelu`."""
    return _gated(x, *_cubic_gate(x))


@composite(
    lambda library, x: _logistic_slope_model(library, _cubic(x), x * _cubic_slope(x)),
    lambda y, x: [_gelu_tanh_bend(bounded(x))],
)
def _gelu_tanh_slope(x: Value) -> Value:
    u, gate = _cubic_gate(x)
    pull = u * _cubic_slope(u)
    return _mirrored(x, gate.times((1 + pull) - pull * gate.value))
