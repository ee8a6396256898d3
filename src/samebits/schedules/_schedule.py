"""What all schedules share: how they are called, compared and printed."""

from __future__ import annotations

import abc
import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, overload

import numpy as np

from samebits.arrays import arguments, dtypes
from samebits.arrays.finding import find_library
from samebits.arrays.library import Array, under_dynamo
from samebits.graph.kernel import Kernel, Tracer
from samebits.graph.node import Level
from samebits.graph.rounding import cast
from samebits.graph.value import Value, const, convert, signed, where
from samebits.targets import dispatch
from samebits.targets.program import Program, Spec
from samebits.targets.target import Task

LAST_STEP = 2**31 - 1


class Position(NamedTuple):
    """A step as an int32 and a fraction below 1, since a float32 cannot hold every step."""

    whole: Value
    fraction: Value
    """It has the dtype in which the rate is computed."""

    def since(self, start: int) -> Position:
        """This position counted from `start`."""
        return Position(self.whole - start, self.fraction)


@dataclasses.dataclass(frozen=True, repr=False)
class Schedule(abc.ABC):
    """A learning rate as a function of the step. It is a frozen value."""

    kind: ClassVar[str]

    @abc.abstractmethod
    def _trace(self, position: Position) -> Value:
        """The formula."""

    @property
    @abc.abstractmethod
    def peak(self) -> float:
        """The largest of the rates that define the schedule."""

    @overload
    def __call__(self, step: float, *, compiled: bool = True) -> float: ...
    @overload
    def __call__(self, step: Array, *, dtype: Any = None, compiled: bool = True) -> Array: ...
    def __call__(self, step: Any, *, dtype: Any = None, compiled: bool = True) -> Any:
        """The rate at a step, within 1 ulp of the exact value.

        Args:
            step: A Python number, for a Python float in double precision. Or a list or an array
                of any shape, for an array in its library and on its device. A negative step is
                an error, or gives NaN where it is traced or on an accelerator.
            dtype: "float32", the default for arrays, or "float64".
            compiled: False computes one operation at a time, to the same bits.
        """
        is_number = isinstance(step, numbers.Real) and not isinstance(step, bool | np.generic)
        name = ("float64" if is_number else "float32") if dtype is None else dtypes.name_of(dtype)
        if under_dynamo() and not is_number:
            from samebits.targets import dynamo

            return dynamo.call_for(_evaluate, step, name, (self, step, name, compiled))
        if is_number:
            steps = np.array(min(step, LAST_STEP), np.float64)
            return float(_evaluate(None, (self, steps, name, compiled)))
        steps = np.asarray(step) if isinstance(step, list | tuple | range) else step
        return _evaluate(None, (self, steps, name, compiled))

    def to_config(self) -> dict[str, Any]:
        """Plain data, ready for JSON or YAML, from which `from_config` remakes this schedule."""
        return {"type": self.kind, **self._arguments()}

    def _arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in self._arguments().items())
        return f"{self.kind}({shown})"


def _evaluate(_: None, call: tuple[Schedule, Array, str, bool]) -> Array:
    schedule, steps, dtype, compiled = call
    library = find_library(steps)
    if library is None:
        raise TypeError(f"step must be a number, a list or an array, got {steps!r}.")
    task = _evaluation(schedule, dtype)
    (rates,) = dispatch.run(task, [steps], compiled=compiled)[1]
    if library.is_readable(steps):
        host = library.to_numpy(steps)
        if host.size and not (lowest := host.min() if host.ndim else host.item()) >= 0:
            raise ValueError(f"step must be 0 or more, got {lowest}.")
    return rates


@dataclasses.dataclass(frozen=True, eq=False)
class _Evaluation(Task):
    schedule: Schedule
    dtype: str

    def label(self, argument: int) -> str:
        return "step"

    def build(self, specs: Sequence[Spec]) -> Program:
        arguments.choice("dtype", self.dtype, dtypes.WIDE)
        if specs[0].dtype not in dtypes.INTEGERS + dtypes.FLOATS:
            raise TypeError(f"step must hold integers or floats, got {specs[0].dtype}.")
        program = Program(specs)
        rates = program.result(Spec(self.dtype, specs[0].shape), like=0, tag="rate")
        kernel = rate_kernel(self.schedule, specs[0].dtype, self.dtype, Level.ELEMENT)
        program.launch(kernel, {"step": 0, "rate": rates})
        return program


_evaluation = functools.lru_cache(maxsize=256)(_Evaluation)


@functools.lru_cache(maxsize=256)
def rate_kernel(schedule: Schedule, step_dtype: str, dtype: str, level: Level) -> Kernel:
    """Writes the "rate" at each "step"."""
    t = Tracer()
    position, valid = _position(t.read("step", step_dtype, level), dtype)
    t.write("rate", where(valid, schedule._trace(position), float("nan")), level)
    return t.kernel()


def _position(step: Value, dtype: str) -> tuple[Position, Value]:
    """The position of a step of any dtype, clamped to `LAST_STEP`, and whether it is 0 or more."""
    if step.dtype in dtypes.FLOATS:
        step = cast(step, dtypes.compute_dtype(step.dtype))
        counted = (step >= 0) & (step < 2.0**31)
        whole = where(counted, convert(step, "int32"), LAST_STEP)
        fraction = where(counted, step - convert(whole, step.dtype), 0)
        return Position(whole, convert(fraction, dtype)), step >= 0
    step, is_unsigned = signed(step), step.dtype.startswith("u")
    whole = convert(where((step < 0) | (step > LAST_STEP), LAST_STEP, step), "int32")
    return Position(whole, const(0, dtype)), (step >= 0) | is_unsigned
