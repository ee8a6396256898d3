"""expm1, log1p, the logistic function, tanh and erf, over the whole range of floats."""

from __future__ import annotations

import importlib
import math
from fractions import Fraction
from typing import Any

from samebits.graph import elementary, pairs
from samebits.graph.elementary import (
    INF,
    LN2,
    NAN,
    exp,
    exp_limit,
    exp_nonpositive,
    exp_terms,
    ldexp,
    power_of_two,
)
from samebits.graph.pairs import horner
from samebits.graph.tails import (
    LIFT,
    LOGISTIC_LIMITS,
    Ratio,
    folded,
    lifted_exp,
    lifted_exp2,
    lifted_gaussian,
    logistic,
    mills,
)
from samebits.graph.value import Value, apply, clip, composite, minimum, where

_TWO_OVER_ROOT_PI = 1.1283791670955126

# a^3 / (a - tanh a) in powers of a^2, up to a = 0.7: minimax fits for the relative error of tanh,
# which is 1.3e-8 and 8.5e-20.
_TANH = {
    "float32": [3.0000049211488196, 1.1999369567915377, -0.005485723840003149],
    "float64": [
        3.0,
        1.1999999999999889,
        -0.005714285714028195,
        0.0002539682511079946,
        -1.2203651784861882e-05,
        5.987034458628539e-07,
        -2.94341960383709e-08,
        1.3148068250379067e-09,
    ],
}
# erf(a) / a - 1 in powers of a^2, up to a = 1: minimax fits for the relative error of erf, which is
# 1.3e-9 and 7.2e-18.
_ERF = {
    "float32": [
        0.1283791657249793,
        -0.3761262581219354,
        0.1128358501180971,
        -0.026853806213390032,
        0.005188316819243423,
        -0.0008010098209175939,
        7.853546451493622e-05,
    ],
    "float64": [
        0.12837916709551256,
        -0.3761263890318352,
        0.11283791670944225,
        -0.026866170643118047,
        0.005223977606173215,
        -0.0008548325931952063,
        0.0001205529365570266,
        -1.492471380779363e-05,
        1.6447149995349487e-06,
        -1.6206453376531062e-07,
        1.3711577058239808e-08,
        -7.78056768917617e-10,
    ],
}


def bounded(x: Value) -> Value:
    """`x` clipped to where every tail is already 0, so that `x` times a tail is never inf * 0."""
    return clip(x, -1000, 1000)


@composite(lambda library, x: library.xp.expm1(x), lambda y, x: [exp(x)])
def expm1(x: Value) -> Value:
    """e^x - 1, within 1.5 ulp."""
    r, small, n = exp_terms(pairs.exact(clip(x, -40, exp_limit(x.dtype))))
    head = pairs.ordered_sum(1 - power_of_two(-minimum(n, 100), x.dtype), r)
    return apply("copysign", ldexp(head.hi + (head.lo + small), n), x)


@composite(lambda library, x: library.xp.log1p(x), lambda y, x: [1 / (1 + x)])
def log1p(x: Value) -> Value:
    """log(1 + x), within 1 ulp. It is -inf at -1, and NaN below."""
    special = where(x == -1, -INF, where(x >= 0, x, NAN))
    return where((x > -1) & (x < INF) & (x != 0), elementary.log1p(x), special)


def sigmoid_model(library: Any, x: Any) -> Any:
    """`sigmoid` in a library's own operations."""
    return library.xp.exp(-library.xp.logaddexp(library.xp.zeros_like(x), -x))


@composite(sigmoid_model, lambda y, x: [sigmoid_slope(x)])
def sigmoid(x: Value) -> Value:
    """1 / (1 + e^-x), within 2 ulp."""
    t = exp_nonpositive(-abs(x))
    top = where(x < 0, t, 1)
    return top - top * (t / (1 + t))  # Unlike top / (1 + t), this damps the rounding of the sum.


@composite(
    lambda library, x: sigmoid_model(library, x) * sigmoid_model(library, -x),
    lambda y, x: [-y * tanh(x * 0.5)],
)
def sigmoid_slope(x: Value) -> Value:
    """The derivative of `sigmoid`."""
    low = logistic(lifted_exp(folded(x, *LOGISTIC_LIMITS))).value
    return low - low * low


@composite(lambda library, x: library.xp.tanh(x), lambda y, x: [_tanh_slope(x)])
def tanh(x: Value) -> Value:
    """The hyperbolic tangent, within 1.6 ulp."""
    u = folded(x, 50, 362)
    # The product's rounding error grows with |x|, but the gap to 1 shrinks much faster.
    gap = logistic(lifted_exp2(u * float(2 / LN2)))
    near = u - u * (u * u) / horner(u * u, _TANH[x.dtype])
    return apply("copysign", where(u > -0.7, near, 1 - gap.times(2)), x)


@composite(
    lambda library, x: 4 * sigmoid_model(library, 2 * x) * sigmoid_model(library, -2 * x),
    lambda y, x: [-2 * y * tanh(x)],
)
def _tanh_slope(x: Value) -> Value:
    high = logistic(lifted_exp(folded(x, 50, 362), Fraction(2))).times(4)
    return high - high * (high * 0.25)


def erf_model(library: Any, x: Any) -> Any:
    """`erf` in torch's or JAX's own operations. The array API has none."""
    return x.erf() if hasattr(x, "erf") else importlib.import_module("jax.lax").erf(x)


def _bell(x: Value) -> tuple[Value, Ratio]:
    """-|x|, and LIFT * exp(-x^2)."""
    u = folded(x, 10, 26.9)
    return u, lifted_gaussian(u, Fraction(1))


def erf_tail(x: Value) -> Value:
    """1 - erf(|x|)."""
    u, bell = _bell(x)
    return bell.compounded(mills(u * math.sqrt(2))).times(2)


@composite(erf_model, lambda y, x: [erf_slope(x)])
def erf(x: Value) -> Value:
    """The error function, within 1.4 ulp."""
    u, _ = _bell(x)
    large = u * 256  # The smaller term must not underflow before the sum does.
    near = (large + large * horner(u * u, _ERF[x.dtype])) * (1 / 256)
    return apply("copysign", where(u > -1, near, 1 - erf_tail(x)), x)


@composite(
    lambda library, x: _TWO_OVER_ROOT_PI * library.xp.exp(-x * x),
    lambda y, x: [-2 * bounded(x) * y],
)
def erf_slope(x: Value) -> Value:
    """The derivative of `erf`."""
    return _bell(x)[1].times(_TWO_OVER_ROOT_PI / LIFT)
