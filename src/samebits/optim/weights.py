"""The ways to keep a half-precision weight: the half that the model sees, and a remainder.

The visible weight wins over the remainder: a remainder is added only if the sum still rounds to the
visible weight. So after new weights are loaded, a stale remainder is ignored or is below rounding.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TypeAlias

from samebits.arrays import dtypes
from samebits.graph import rounding
from samebits.graph.kernel import Tracer
from samebits.graph.rounding import cast
from samebits.graph.value import (
    Value,
    apply,
    bitcast,
    bits_of,
    composite,
    convert,
    is_finite,
    maximum,
    where,
)

Noise: TypeAlias = Callable[[str], Value]
"""Gives the rounding noise for a buffer's name."""
Remainder: TypeAlias = Callable[[str], Value]
"""Reads the remainder, given its dtype."""


class WeightStorage:
    """Rounds to nearest and keeps nothing else, as stock optimizers do."""

    slot: str | None = None
    """The name of the remainder in the state."""

    def read(self, t: Tracer, dtype: str, prefix: str = "") -> Value:
        """The weight at full precision, from the slots whose names start with `prefix`."""
        visible = t.read(f"{prefix}weight", dtype)
        return self.join(visible, lambda dtype: t.read(f"{prefix}{self.slot}", dtype))

    def join(self, visible: Value, remainder: Remainder) -> Value:
        """The inverse of `split`."""
        return cast(visible, dtypes.compute_dtype(visible.dtype))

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

    def join(self, visible: Value, remainder: Remainder) -> Value:
        if visible.dtype == "bfloat16":
            return _join_bits(visible, convert(remainder("int16"), "int32"))
        return _add_remainder(visible, remainder("float32"))

    def split(self, weight: Value, dtype: str, noise: Noise) -> tuple[Value, Value | None]:
        if dtype == "bfloat16":
            bits = rounding.canonical_bits(weight)
            return _bfloat16_above(weight, bits), convert(bits, "int16")
        visible = cast(weight, dtype)
        return visible, _difference(weight, visible)


class Kahan(WeightStorage):
    """The nearest half, and its rounding error as a bfloat16, since a float16 would underflow."""

    slot = "compensation"

    def join(self, visible: Value, remainder: Remainder) -> Value:
        return _add_remainder(visible, cast(remainder("bfloat16"), "float32"))

    def split(self, weight: Value, dtype: str, noise: Noise) -> tuple[Value, Value | None]:
        visible = cast(weight, dtype)
        rest = cast(_difference(weight, visible), "bfloat16")
        # If `rest` was rounded up to a tie, the sum may round to the next half. Take one ulp off.
        strays = _strays(visible, cast(rest, "float32")) & is_finite(cast(visible, "float32"))
        bits = convert(bits_of(rest), "int32")
        return visible, bitcast(convert(where(strays, bits - 1, bits), "int16"), "bfloat16")


class Master24(WeightStorage):
    """The half's own format with 8 more digits, the last of them rounded stochastically."""

    slot = "remainder8"

    def join(self, visible: Value, remainder: Remainder) -> Value:
        low, dtype = convert(remainder("int8"), "int32"), visible.dtype
        return _join_bits(visible, low << 8) if dtype == "bfloat16" else _join_float16(visible, low)

    def split(self, weight: Value, dtype: str, noise: Noise) -> tuple[Value, Value | None]:
        if dtype == "bfloat16":
            bits = rounding.canonical_bits(weight) + (noise("weight") >> 8)
            return _bfloat16_above(weight, bits), convert(bits >> 8, "int8")
        magnitude = rounding.narrow_float16(weight, noise("weight"), extra=8)
        return _float16_above(weight, magnitude), convert(magnitude, "int8")


# An integer remainder is the signed distance from the half to the master weight. With ties to even
# it would need one value more than its bits hold, so these halves round ties away from zero.


@composite(lambda library, x, bits: library.convert(x, "bfloat16"))
def _bfloat16_above(x: Value, bits: Value) -> Value:
    return rounding.from_upper_bits(bits + 0x8000)


@composite(lambda library, x, magnitude: library.convert(x, "float16"))
def _float16_above(x: Value, magnitude: Value) -> Value:
    return rounding.sign_float16(x, (magnitude + 0x80) >> 8)


@composite(lambda library, visible, low: library.convert(visible, "float32"))
def _join_float16(visible: Value, low: Value) -> Value:
    """Add a signed number of 256ths of a float16 ulp. Beside inf or NaN there are none to add."""
    upper, wide = (convert(bits_of(visible), "int32") & 0x7FFF) << 8, cast(visible, "float32")
    magnitude = bitcast(rounding.widen_float16(maximum(upper + low, 0), extra=8), "float32")
    return where(is_finite(wide), apply("copysign", magnitude, wide), wide)


@composite(lambda library, visible, low: library.convert(visible, "float32"))
def _join_bits(visible: Value, low: Value) -> Value:
    """Add a signed number of float32 ulps. Beside zero, inf or NaN there are none to add."""
    upper = rounding.upper_bits(visible)
    is_normal = ((upper + 0x00800000) & 0x7F000000) != 0
    return bitcast(where(is_normal, upper + low, upper), "float32")


def _difference(weight: Value, visible: Value) -> Value:
    wide = cast(visible, weight.dtype)
    return where(is_finite(wide), weight - wide, 0)


def _strays(visible: Value, remainder: Value) -> Value:
    """Whether `visible + remainder` rounds to a half other than `visible`."""
    wide = cast(visible, remainder.dtype)
    return cast(cast(wide + remainder, visible.dtype), remainder.dtype) != wide


def _add_remainder(visible: Value, remainder: Value) -> Value:
    wide = cast(visible, remainder.dtype)
    return where(_strays(visible, remainder) | (remainder == 0), wide, wide + remainder)


WEIGHT_STORAGES = {
    "master": Master(),
    "kahan": Kahan(),
    "stochastic": Stochastic(),
    "master24": Master24(),
    "nearest": WeightStorage(),
}


REMAINDERS = {storage.slot: name for name, storage in WEIGHT_STORAGES.items() if storage.slot}
"""The slot of each kind of remainder, and the name of its storage."""


def weight_storage(name: str, dtype: str) -> WeightStorage:
    """The storage for a weight of this dtype. A wide weight needs none."""
    return WEIGHT_STORAGES[name if dtype in dtypes.HALVES else "nearest"]


def storage_among(slots: Collection[str], dtype: str) -> str:
    """The name of the storage that can read a weight, told by the slots in its state."""
    found = (name for slot, name in REMAINDERS.items() if slot in slots)
    return next(found, "nearest") if dtype in dtypes.HALVES else "nearest"
