"""Loss scaling, which keeps small float16 gradients from vanishing."""

from __future__ import annotations

import dataclasses
import math

from samebits.arrays import arguments
from samebits.arrays.arguments import Interval
from samebits.graph.value import Value, const, maximum, minimum, where

SCALES = Interval(2.0**-64, 2.0**64, "[]")
"""The loss scales allowed: their reciprocals and multiples stay far from float32's limits."""


@dataclasses.dataclass(frozen=True)
class LossScale:
    """A loss scale that backs off when gradients overflow and grows while they do not.

    Multiply the loss by `state.loss_scale` before differentiating; the step divides it out.

    Attributes:
        initial: The first scale.
        growth_interval: How many finite steps in a row make the scale grow.
        growth_factor: What it then grows by.
        backoff_factor: What a step with an inf or NaN gradient multiplies it by.
        minimum: The floor. Gradients that are not finite even here are an error.
        maximum: The ceiling.
    """

    initial: float = 2.0**15
    growth_interval: int = 2000
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    minimum: float = 2.0**-14
    maximum: float = 2.0**24

    def __post_init__(self) -> None:
        def check(name: str, interval: Interval) -> None:
            object.__setattr__(self, name, arguments.number(name, getattr(self, name), interval))

        check("minimum", SCALES)
        check("maximum", Interval(self.minimum, SCALES.high, "[]"))
        check("initial", Interval(self.minimum, self.maximum, "[]"))
        check("growth_factor", Interval(1, math.inf))
        check("backoff_factor", Interval(0, 1, "()"))
        interval = arguments.integer("growth_interval", self.growth_interval, low=1)
        object.__setattr__(self, "growth_interval", interval)


def adjust(policy: LossScale, scale: Value, good: Value, finite: Value) -> tuple[Value, Value]:
    """The next scale and count of finite steps. The count is -1 after an overflow at the floor."""
    good = maximum(good, 0)
    grows = good + 1 >= policy.growth_interval
    grown = where(grows, minimum(scale * policy.growth_factor, policy.maximum), scale)
    shrunk = maximum(scale * policy.backoff_factor, policy.minimum)
    stuck = where(~finite & (scale <= policy.minimum), const(-1, "int32"), 0)
    return where(finite, grown, shrunk), where(finite & ~grows, good + 1, stuck)
