"""The formula of each schedule.

They are computed in pairs of floats from exact integer steps, and as sums of terms that are not
negative, so that nothing cancels: even the tail of a cosine that ends at zero keeps every digit.
"""

from __future__ import annotations

import abc
import dataclasses
import decimal
import math
from fractions import Fraction
from typing import Any, NamedTuple

from samebits.graph import pairs
from samebits.graph.elementary import expm1_parts, ldexp
from samebits.graph.pairs import Pair
from samebits.graph.trigonometry import PI, sin_cos_pair
from samebits.graph.value import Value, apply, const, maximum, minimum, where
from samebits.schedules._schedule import Position, Schedule


class _Shares(NamedTuple):
    """How much of a phase lies behind and how much ahead. They sum to 1."""

    behind: Pair
    ahead: Pair


def _as_pair(whole: Value, fraction: Value) -> Pair:
    return pairs.from_integer(whole, fraction.dtype) + fraction


def _shares(position: Position, length: int) -> _Shares:
    whole, fraction = position
    unit = pairs.constant(Fraction(1, length), fraction.dtype)
    return _Shares(_as_pair(whole, fraction) * unit, _as_pair(length - whole, -fraction) * unit)


def _eased(shares: _Shares) -> _Shares:
    """The shares along half a wave of the cosine: sin^2 and cos^2 of a quarter turn."""
    early = shares.behind.hi <= 0.5
    quarter_turn = pairs.constant(PI / 2, shares.behind.hi.dtype)
    sine, cosine = sin_cos_pair(pairs.select(early, *shares) * quarter_turn)
    small, large = sine * sine, cosine * cosine
    return _Shares(pairs.select(early, small, large), pairs.select(early, large, small))


def _blend(start: Fraction, stop: Fraction, shares: _Shares) -> tuple[Pair, int]:
    """start * ahead + stop * behind, as `pair * 2**exponent`, the larger end scaled to near 1."""
    dtype, exponent = shares.ahead.hi.dtype, math.frexp(max(start, stop))[1]
    start_part, stop_part = (
        pairs.constant(x / Fraction(2) ** exponent, dtype) for x in (start, stop)
    )
    return shares.ahead * start_part + shares.behind * stop_part, exponent


def _between(start: Fraction, stop: Fraction, position: Position, length: int, curve: str) -> Value:
    """From `start` at position 0 to `stop` at `length`, and constant before and after."""
    dtype, shares = position.fraction.dtype, _shares(position, length)
    if curve == "inverse_linear":
        inverse, exponent = _blend(1 / start, 1 / stop, shares)
        rate, exponent = pairs.constant(Fraction(1), dtype) / inverse, -exponent
    else:
        rate, exponent = _blend(start, stop, _eased(shares) if curve == "cosine" else shares)
    before = (position.whole < 0) | ((position.whole == 0) & (position.fraction == 0))
    inside = where(before, float(start), ldexp(rate.hi, const(exponent, "int32")))
    return where(position.whole >= length, float(stop), inside)


def _warmed_up(position: Position, steps: int, factor: float, peak: float, after: Value) -> Value:
    if not steps:
        return after
    rising = _between(Fraction(factor) * Fraction(peak), Fraction(peak), position, steps, "linear")
    return where(position.whole < steps, rising, after)


@dataclasses.dataclass(frozen=True, repr=False)
class Decay(Schedule):
    """A linear warm-up to `start_lr`, then a decay that ends at `num_steps`."""

    start_lr: float
    num_steps: int
    stop_lr: float
    warmup_steps: int
    warmup_start_factor: float

    @property
    def peak(self) -> float:
        return max(self.start_lr, self.stop_lr)

    @property
    def length(self) -> int:
        """The steps after the warm-up."""
        return self.num_steps - self.warmup_steps

    @abc.abstractmethod
    def decay(self, position: Position) -> Value:
        """The rate at a position counted from the end of the warm-up."""

    def _trace(self, position: Position) -> Value:
        rate = const(self.start_lr, position.fraction.dtype)
        if self.length:
            rate = self.decay(position.since(self.warmup_steps))
        return _warmed_up(
            position, self.warmup_steps, self.warmup_start_factor, self.start_lr, rate
        )

    def _fall(self, position: Position, length: int, curve: str) -> Value:
        return _between(Fraction(self.start_lr), Fraction(self.stop_lr), position, length, curve)


class Linear(Decay):
    kind = "linear"

    def decay(self, position: Position) -> Value:
        return self._fall(position, self.length, "linear")


class Cosine(Decay):
    kind = "cosine"

    def decay(self, position: Position) -> Value:
        return self._fall(position, self.length, "cosine")


@dataclasses.dataclass(frozen=True, repr=False)
class WarmupStableDecay(Decay):
    kind = "wsd"

    decay_phase_ratio: float
    decay_type: str

    def decay(self, position: Position) -> Value:
        falling = max(1, min(int(self.decay_phase_ratio * self.num_steps), self.length))
        return self._fall(position.since(self.length - falling), falling, self.decay_type)


@dataclasses.dataclass(frozen=True, repr=False)
class Exponential(Decay):
    kind = "exponential"

    decay_steps: int
    decay_rate: float | None
    smooth: bool

    def decay(self, position: Position) -> Value:
        dtype, whole = position.fraction.dtype, minimum(position.whole, self.length)
        fraction = where(position.whole < self.length, position.fraction, 0)
        if not self.smooth:
            whole, fraction = (
                apply("floordiv", whole, self.decay_steps) * self.decay_steps,
                const(0, dtype),
            )
        x = _as_pair(whole, fraction) * pairs.constant(self._log_rate_a_step(), dtype)
        e, n = expm1_parts(x)
        mantissa, exponent = math.frexp(self.start_lr)
        scaled = (e + const(1, dtype)) * pairs.constant(Fraction(mantissa), dtype)
        vanished = x.hi < (-170 if dtype == "float32" else -1400)  # Past the range of expm1_parts.
        return maximum(self.stop_lr, where(vanished, 0, ldexp(scaled.hi, n + exponent)))

    def _log_rate_a_step(self) -> Fraction:
        context = decimal.Context(prec=50)  # Unlike math.log, it is the same on every system.

        def log(x: float) -> Fraction:
            return Fraction(context.ln(decimal.Decimal(x)))

        if self.decay_rate is not None:
            return log(self.decay_rate) / self.decay_steps
        goal = min(max(self.stop_lr, 1e-10), self.start_lr)
        return (log(goal) - log(self.start_lr)) / self.length


@dataclasses.dataclass(frozen=True, repr=False)
class Constant(Schedule):
    kind = "constant"

    lr: float
    warmup_steps: int
    warmup_start_factor: float

    @property
    def peak(self) -> float:
        return self.lr

    def _trace(self, position: Position) -> Value:
        rate = const(self.lr, position.fraction.dtype)
        return _warmed_up(position, self.warmup_steps, self.warmup_start_factor, self.lr, rate)


@dataclasses.dataclass(frozen=True, repr=False)
class Join(Schedule):
    kind = "join"

    schedules: tuple[Schedule, ...]
    boundaries: tuple[int, ...]

    @property
    def peak(self) -> float:
        return max(schedule.peak for schedule in self.schedules)

    def _trace(self, position: Position) -> Value:
        rate = self.schedules[0]._trace(position)
        for schedule, start in zip(self.schedules[1:], self.boundaries, strict=True):
            rate = where(position.whole >= start, schedule._trace(position.since(start)), rate)
        return rate

    def to_config(self) -> dict[str, Any]:
        schedules = [schedule.to_config() for schedule in self.schedules]
        return {"type": self.kind, "schedules": schedules, "boundaries": list(self.boundaries)}
