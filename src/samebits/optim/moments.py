"""The ways to keep a moment. In each of them, buffers of zeros mean a moment of zero."""

from __future__ import annotations

from samebits.graph.kernel import Tracer
from samebits.graph.node import Level
from samebits.graph.rounding import QUIET_NAN, cast
from samebits.graph.value import (
    Value,
    apply,
    bitcast,
    bits_of,
    convert,
    maximum,
    minimum,
    where,
)
from samebits.optim.weights import Noise


class MomentStorage:
    """Keeps a moment in the compute dtype.

    Each storage has its own names in the state, so that no loader can take one for another.
    """

    suffix = ""

    def read(self, t: Tracer, name: str, dtype: str, is_square: bool) -> Value:
        """The moment in the compute dtype. A square is a moment that is never negative."""
        return t.read(name, dtype)

    def write(self, t: Tracer, name: str, value: Value, is_square: bool, noise: Noise) -> None:
        """Store the moment."""
        t.write(name, value)


class BFloat16(MomentStorage):
    """Rounds stochastically, since rounding to nearest would stall an average with beta = 0.999."""

    suffix = "_bfloat16"

    def read(self, t: Tracer, name: str, dtype: str, is_square: bool) -> Value:
        return cast(t.read(name + self.suffix, "bfloat16"), dtype)

    def write(self, t: Tracer, name: str, value: Value, is_square: bool, noise: Noise) -> None:
        t.write(name + self.suffix, cast(value, "bfloat16", noise(name)))


class Int8(MomentStorage):
    """A byte for each element, and for each block of 32 the exponent of its largest element.

    The byte is a code on a logarithmic scale, made of equal steps in a float32's bit pattern. From
    the block's top down to a point called the knee, each power of two has 16 codes, and below the
    knee 4. A square has 255 codes, which span a factor of 2^40, and is never rounded to zero. Any
    other moment has a sign and 127 codes, which span 2^20.
    Rounding is stochastic. A block with an inf, a NaN or a negative square reads as all NaN.
    """

    suffix = "_int8"

    def read(self, t: Tracer, name: str, dtype: str, is_square: bool) -> Value:
        byte = convert(t.read(name + self.suffix, "int8"), "int32")
        exponent = convert(t.read(f"{name}{self.suffix}_scale", "int8", Level.GROUP), "int32") & 255
        code = byte & (255 if is_square else 127)
        origin, gap = _ladder(exponent, is_square)
        above = minimum(code << _STEP, (code << (_STEP + _TAPER)) - gap)
        bits = where(code == 0, 0, origin + above)
        return convert(bitcast(bits if is_square else bits | (byte & -(2**31)), "float32"), dtype)

    def write(self, t: Tracer, name: str, value: Value, is_square: bool, noise: Noise) -> None:
        value = convert(value, "float32")
        if is_square:  # A negative square's sign bit reads as a huge exponent, and so gives NaN.
            bits = bits_of(value + 0.0)
            exponent = minimum(apply("block_max", bits >> 23), 255)
        else:
            bits = bits_of(abs(value))
            exponent = apply("block_max", bits) >> 23
        exponent = maximum(exponent, _LOWEST)
        origin, gap = _ladder(exponent, is_square)
        steps = maximum(bits - origin, apply("sar", bits - (origin - gap), _TAPER))
        code = apply("sar", steps + (noise(name) << (_STEP - 16)), _STEP)
        code = maximum(code, minimum(bits, 1) if is_square else 0)
        if not is_square:
            code = code | ((bits_of(value) >> 24) & 0x80)
        # A NaN's sign and payload may differ between targets, so they must not show in the codes.
        t.write(name + self.suffix, convert(code | where(exponent == 255, 255, 0), "int8"))
        t.write(f"{name}{self.suffix}_scale", convert(exponent, "int8"), Level.GROUP)


_STEP, _TAPER = 19, 2  # A step is 2^19 float32 ulps above the knee, and 2^2 times that below.
_LOWEST = 41  # From this exponent up, every code is a normal number.


def _ladder(exponent: Value, is_square: bool) -> tuple[Value, int]:
    """The float32 bits that code 0 would have without the knee, and how much lower it lies."""
    codes, fine = (255, 124) if is_square else (127, 60)
    top = where(exponent == 255, QUIET_NAN, (exponent + 1) << 23)
    return top - (codes << _STEP), (codes - fine) * ((1 << _TAPER) - 1) << _STEP


MOMENT_STORAGES = {"float32": MomentStorage(), "bfloat16": BFloat16(), "int8": Int8()}
