"""The ways to keep a half-precision weight: the half that the model sees, and a remainder.

The visible weight is the truth. A remainder counts only while the sum still rounds to it, so one
left over from another weight moves a newly loaded weight by less than its rounding, or not at all.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from samebits.arrays import dtypes
from samebits.graph import rounding
from samebits.graph.kernel import Tracer
from samebits.graph.rounding import cast
from samebits.graph.value import Value, bitcast, composite, convert, is_finite, where

Noise: TypeAlias = Callable[[str], Value]
"""Gives the rounding noise for a buffer's name."""


class WeightStorage:
    """Rounds to nearest and keeps nothing else, as stock optimizers do."""

    slot: str | None = None
    """The name of the remainder in the state."""

    def read(self, t: Tracer, dtype: str) -> Value:
        """The weight at full precision."""
        return cast(t.read("weight", dtype), dtypes.compute_dtype(dtype))

    def split(self, weight: Value, dtype: str, noise: Noise) -> tuple[Value, Value | None]:
        """The visible weight and the remainder."""
        return cast(weight, dtype), None


class Stochastic(WeightStorage):
    """Rounds up or down at random, so that small updates are right on average."""

    def split(self, weight: Value, dtype: str, noise: Noise) -> tuple[Value, Value | None]:
        return cast(weight, dtype, noise("weight")), None


class Master(WeightStorage):
    """Exactly a float32: bfloat16 and its 16 missing bits, or float16 and a float32 difference."""

    slot = "remainder"

    def read(self, t: Tracer, dtype: str) -> Value:
        visible = t.read("weight", dtype)
        if dtype == "bfloat16":
            return _join_bits(visible, convert(t.read(self.slot, "int16"), "int32"))
        return _add_remainder(visible, t.read(self.slot, "float32"))

    def split(self, weight: Value, dtype: str, noise: Noise) -> tuple[Value, Value | None]:
        if dtype == "bfloat16":
            return _round_ties_away(weight), convert(rounding.canonical_bits(weight), "int16")
        visible = cast(weight, dtype)
        return visible, _difference(weight, visible)


@composite(lambda library, x: library.convert(x, "bfloat16"))
def _round_ties_away(x: Value) -> Value:
    """With ties to even the distance to the float32 would take 65,537 values, one too many."""
    return rounding.from_upper_bits(rounding.canonical_bits(x) + 0x8000)


@composite(lambda library, visible, low: library.convert(visible, "float32"))
def _join_bits(visible: Value, low: Value) -> Value:
    """Add a signed number of float32 ulps. Beside zero, inf or NaN there are none to add."""
    upper = rounding.upper_bits(visible)
    is_normal = ((upper + 0x00800000) & 0x7F000000) != 0
    return bitcast(where(is_normal, upper + low, upper), "float32")


def _difference(weight: Value, visible: Value) -> Value:
    wide = cast(visible, weight.dtype)
    return where(is_finite(wide), weight - wide, 0)


def _add_remainder(visible: Value, remainder: Value) -> Value:
    wide = cast(visible, remainder.dtype)
    total = wide + remainder
    belongs = cast(cast(total, visible.dtype), remainder.dtype) == wide
    return where(belongs & (remainder != 0), total, wide)


WEIGHT_STORAGES = {"master": Master(), "stochastic": Stochastic(), "nearest": WeightStorage()}


def weight_storage(name: str, dtype: str) -> WeightStorage:
    """The storage for a weight of this dtype. A wide weight needs none."""
    return WEIGHT_STORAGES[name if dtype in dtypes.HALVES else "nearest"]
