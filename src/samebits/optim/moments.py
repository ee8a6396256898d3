"""The ways to keep a moment. In each of them, buffers of zeros mean a moment of zero."""

from __future__ import annotations

from samebits.graph.kernel import Tracer
from samebits.graph.rounding import cast
from samebits.graph.value import Value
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
    """Always rounds stochastically: to nearest, an average with beta = 0.999 would stall."""

    suffix = "_bfloat16"

    def read(self, t: Tracer, name: str, dtype: str, is_square: bool) -> Value:
        return cast(t.read(name + self.suffix, "bfloat16"), dtype)

    def write(self, t: Tracer, name: str, value: Value, is_square: bool, noise: Noise) -> None:
        t.write(name + self.suffix, cast(value, "bfloat16", noise(name)))


MOMENT_STORAGES = {"float32": MomentStorage(), "bfloat16": BFloat16()}
