"""What a function of rows tells the code that runs and differentiates it, and shared checks."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from samebits.arrays import dtypes
from samebits.arrays.library import Array, Library, Shape
from samebits.graph.value import Value, bitcast, convert
from samebits.targets import dispatch
from samebits.targets.program import Spec
from samebits.targets.target import Task

CONSTANT_NUMBERS = (
    "temperature, label_smoothing, z_loss and denominator get no gradient. To learn a temperature, "
    "divide the logits by it yourself."
)


class Backward(NamedTuple):
    """A task that takes the first result's gradient and some saved arrays to the first array's."""

    task: RowTask
    saved: list[Array]


@dataclasses.dataclass(frozen=True, eq=False)
class RowTask(Task):
    """A function of rows. Its fields are plain constants, so that a compiled graph can hold them."""

    compiled: bool

    kinds: ClassVar[dict[str, type[RowTask]]] = {}
    has_backward: ClassVar[bool] = True
    """Whether a task of ours gives the gradient. If not, autodiff follows the formula."""

    def __init_subclass__(cls) -> None:
        cls.kinds[cls.__name__] = cls

    @property
    @abc.abstractmethod
    def slots(self) -> list[str]:
        """The names of the arrays, as the public function calls them."""

    def label(self, argument: int) -> str:
        return self.slots[argument]

    def checked(
        self, library: Library, arrays: list[Array], numbers: list[Any]
    ) -> tuple[list[Array], list[Any]]:
        """The arguments as `build` takes them. Raises for any bad value that can be read."""
        return arrays, numbers

    @abc.abstractmethod
    def results(self, specs: Sequence[Spec]) -> list[Spec]:
        """What the task returns. The lengths in `specs` may be symbolic."""

    @abc.abstractmethod
    def backward(self, arrays: Sequence[Array], results: Sequence[Array]) -> Backward:
        """The task for the gradient, if it `has_backward`."""

    def without_hints(self, arrays: Sequence[Array]) -> tuple[RowTask, Sequence[Array]]:
        """The same function, without any array that only saves work and follows from the others."""
        return self, arrays

    def run(self, arrays: list[Array], numbers: list[Any]) -> Sequence[Array]:
        """The results for checked arguments."""
        return dispatch.run(self, arrays, numbers, compiled=self.compiled)[1]

    def plain(self) -> tuple[Any, ...]:
        """The arguments of `make` for this task."""
        return type(self).__name__, *dataclasses.astuple(self)


@functools.lru_cache(maxsize=1024, typed=True)
def make(kind: str, *fields: Any) -> RowTask:
    """The one task with these fields."""
    return RowTask.kinds[kind](*fields)


def require_float(name: str, spec: Spec) -> None:
    """Raise TypeError unless an array holds real floating-point numbers."""
    if spec.dtype not in dtypes.FLOATS:
        raise TypeError(f"{name} has dtype {spec.dtype}. Convert it to {', '.join(dtypes.FLOATS)}.")


def require_integer(name: str, array: Array, remedy: str = "Pass integers.") -> None:
    """Raise TypeError unless an array holds integers."""
    if (dtype := dtypes.name_of(array.dtype)) not in dtypes.INTEGERS:
        raise TypeError(f"{name} has dtype {dtype}. {remedy}")


def axis_of(name: str, shape: Shape, axis: int) -> int:
    """An axis counted from the front."""
    if not -len(shape) <= axis < len(shape):
        remedy = f"from {-len(shape)} to {len(shape) - 1}" if shape else "after giving it an axis"
        raise ValueError(f"{name} has shape {shape}, and so no axis {axis}. Choose one {remedy}.")
    return axis % len(shape)


def require_countable(name: str, length: int) -> None:
    """Raise ValueError for a row whose positions an int32 cannot hold."""
    if length > 2**31 - 64:
        raise ValueError(f"{name} has rows of {length} elements. Split them to stay below 2^31.")


def widest(*names: str) -> str:
    """The compute dtype for values of these dtypes."""
    return "float64" if "float64" in names else "float32"


def signed(x: Value) -> Value:
    """Any integer as an int32 or int64. An unsigned one that is too large becomes negative."""
    if dtypes.itemsize(x.dtype) < 4:
        return convert(x, "int32")
    return bitcast(x, x.dtype[1:]) if x.dtype.startswith("u") else x
