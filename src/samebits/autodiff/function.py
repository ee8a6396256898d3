"""What a differentiable task tells the code that runs it."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from samebits.arrays.library import Array, Library
from samebits.targets import dispatch
from samebits.targets.program import Spec
from samebits.targets.target import Task

INDICES = ("labels", "length", "mask")
"""The arrays that choose among the values of the others."""

CONSTANT_NUMBERS = (
    "temperature, label_smoothing, z_loss and denominator get no gradient. To learn a temperature, "
    "divide the logits by it yourself."
)


class Backward(NamedTuple):
    """A task that takes the first result's gradient and some saved arrays to the first array's."""

    task: Function
    saved: list[Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Function(Task):
    """A task with a gradient. Its fields are plain constants, which a compiled graph can hold."""

    compiled: bool

    kinds: ClassVar[dict[str, type[Function]]] = {}
    has_backward: ClassVar[bool] = True
    """Whether a task of ours gives the gradient. If not, autodiff follows the formula."""
    is_linear: ClassVar[bool] = False
    """Whether it maps one array element by element and linearly. It has a forward mode in JAX."""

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

    def without_hints(self, arrays: Sequence[Array]) -> tuple[Function, Sequence[Array]]:
        """The same function, without any array that only saves work and follows from the others."""
        return self, arrays

    def admitted(
        self, library: Library, arrays: list[Array], numbers: list[Any]
    ) -> tuple[list[Array], list[Any]]:
        """`checked`, once the arrays that it reads or broadcasts are known to have no flaw."""
        for i in range(1, len(arrays)):
            if self.slots[i] in INDICES:
                library.require(arrays[i], self.slots[i])
        return self.checked(library, arrays, numbers)

    def run(self, arrays: list[Array], numbers: list[Any]) -> Sequence[Array]:
        """The results for checked arguments."""
        return dispatch.run(self, arrays, numbers, compiled=self.compiled)[1]

    def plain(self) -> tuple[Any, ...]:
        """The arguments of `make` for this task."""
        return type(self).__name__, *dataclasses.astuple(self)


@functools.lru_cache(maxsize=1024, typed=True)
def make(kind: str, *fields: Any) -> Function:
    """The one task with these fields."""
    return Function.kinds[kind](*fields)
