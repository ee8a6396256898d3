"""The logarithm of the gamma function and its first two derivatives, by Stirling's series.

Their errors are absolute, some tens of epsilons, so they lose digits near their zeros.
"""

from __future__ import annotations

import functools
import math
import operator
from fractions import Fraction

from samebits.arrays import dtypes
from samebits.graph.elementary import INF, NAN, log
from samebits.graph.pairs import horner
from samebits.graph.trigonometry import cos, sin
from samebits.graph.value import Value, where

_SHIFT = 10
"""The series is evaluated at x + _SHIFT. gamma(x + 1) = x gamma(x) then leads back to x."""
_RATIOS = (1, 6), (-1, 30), (1, 42), (-1, 30), (5, 66), (-691, 2730), (7, 6), (-3617, 510)
_BERNOULLI = {2 * k: Fraction(*ratio) for k, ratio in enumerate(_RATIOS, 1)}


def _reflected(x: Value) -> tuple[Value, Value]:
    """A positive argument, and the angle of the reflection formula, from -pi / 2 to pi / 2."""
    magic = 2.0 ** dtypes.FORMATS[x.dtype].fraction_bits
    whole = where(x > -magic, (x - magic) + magic, x)
    return where(x > 0, x, 1 - x), math.pi * (x - whole)


def lgamma(x: Value) -> Value:
    """log |gamma(x)|."""
    a, angle = _reflected(x)
    z = where(a < _SHIFT, a + _SHIFT, a)
    series = horner(1 / (z * z), [b / (n * (n - 1)) for n, b in _BERNOULLI.items()]) / z
    steps = where(a < _SHIFT, functools.reduce(operator.mul, (a + k for k in range(_SHIFT))), 1)
    y = (z - 0.5) * (log(z) - 1) + (0.4189385332046727 + series) - log(steps)  # log(2 pi) / 2 - 0.5
    y = where((a == 1) | (a == 2), 0, y)
    return where(abs(x) == INF, INF, where(x > 0, y, log(math.pi / abs(sin(angle))) - y))


def digamma(x: Value) -> Value:
    """The derivative of `lgamma`."""
    a, angle = _reflected(x)
    z = a + _SHIFT
    series = horner(1 / (z * z), [b / n for n, b in _BERNOULLI.items()]) / (z * z)
    y = log(z) - (0.5 / z + series) - sum(1 / (a + k) for k in reversed(range(_SHIFT)))
    mirrored = where(angle == 0, NAN, y - math.pi * cos(angle) / sin(angle))
    return where(x > 0, y, where(x == 0, -1 / x, mirrored))


def trigamma(x: Value) -> Value:
    """The derivative of `digamma`."""
    a, angle = _reflected(x)
    z = a + _SHIFT
    series = horner(1 / (z * z), list(_BERNOULLI.values())) / z
    y = (1 + (0.5 + series) / z) / z + sum(1 / (a + k) ** 2 for k in reversed(range(_SHIFT)))
    return where(x > 0, y, (math.pi / sin(angle)) ** 2 - y)
