"""Random numbers as a function of a key and a position, so that no order of work can matter."""

from __future__ import annotations

import math
from typing import NamedTuple

from samebits.graph.elementary import log
from samebits.graph.trigonometry import cos
from samebits.graph.value import Value, const, convert, sqrt

_TURNS = (13, 15, 26, 6), (17, 29, 16, 24)


def threefry(key: tuple[Value, Value], a: Value, b: Value) -> tuple[Value, Value]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), of a counter's two words."""
    keys = *key, key[0] ^ key[1] ^ 0x1BD11BDA
    a, b = a + keys[0], b + keys[1]
    for i in range(1, 6):
        for turn in _TURNS[(i - 1) % 2]:
            a = a + b
            b = ((b << turn) | (b >> (32 - turn))) ^ a
        a, b = a + keys[i % 3], b + (keys[(i + 1) % 3] + i)
    return a, b


class Source(NamedTuple):
    """The draws of one element. Each `stream` is independent of the others."""

    key: tuple[Value, Value]
    position: Value
    dtype: str

    def uniform(self, stream: int = 0) -> Value:
        """From 0 to just below 1, on a grid of 2^-24, or of 2^-53 in float64."""
        a, b = threefry(self.key, self.position, const(stream, "int32"))
        head = convert(a >> 8, self.dtype) * 2.0**-24
        return head if self.dtype == "float32" else head + convert(b >> 3, self.dtype) * 2.0**-53

    def exponential(self, stream: int = 0) -> Value:
        """An exponential draw with a mean of 1. It is never 0, so it is safe as a divisor."""
        u = self.uniform(stream)
        return 2.0**-60 - log(1 - u)

    def normal(self) -> Value:
        """A standard normal draw, by Box-Muller. It uses the streams 0 and 1."""
        return sqrt(2 * self.exponential(0)) * cos(2 * math.pi * self.uniform(1))
