"""What a task tells a target, and what every target offers."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from samebits.arrays import dtypes
from samebits.arrays.finding import find_library, library_of
from samebits.arrays.library import Array, Library
from samebits.targets.program import Program, Spec


class Task(abc.ABC):
    """A computation, before the dtypes and shapes of its arrays are known. It is hashable."""

    @abc.abstractmethod
    def label(self, argument: int) -> str:
        """What an error calls this argument."""

    @abc.abstractmethod
    def build(self, specs: Sequence[Spec]) -> Program:
        """The program for such arguments. Raises if they do not fit the task."""


class Arguments(NamedTuple):
    """A call's arrays, as the gate has admitted them. They keep the addresses alive."""

    arrays: list[Array]
    layout: Hashable
    """Equal for two calls only if one executable is right for both."""
    addresses: bytes = b""
    originals: Mapping[int, Array] = {}
    """The caller's own arrays, where `arrays` has copies. A write must reach them too."""


Executable: TypeAlias = Callable[[Arguments, Sequence[Any]], Sequence[Array]]
"""Takes the arguments and the numbers, and returns the results that are new arrays."""


class Target(abc.ABC):
    """A way to run programs on the arrays of one library."""

    def __init__(self, library: Library) -> None:
        self.library = library

    def inspect(self, arrays: list[Array], task: Task) -> Arguments | None:
        """The gate's fast path: the arguments if all arrays are plain already, or else None."""
        return None

    @abc.abstractmethod
    def prepare(
        self, program: Program, arguments: Arguments, task: Task, *, in_place: bool
    ) -> Executable:
        """Make `program` ready to run on arrays that are laid out like these."""


def describe(library: Library, arrays: Sequence[Array], task: Task) -> tuple[Spec, ...]:
    """The specs of arrays, which must be of one library and on one device."""
    device = library.device(arrays[0])
    for i, array in enumerate(arrays):
        require_library(library, array, task, i)
        if library.device(array) != device:
            raise ValueError(
                f"{task.label(i)} is on {library.device(array)}, but {task.label(0)} is on "
                f"{device}. Move them to one device."
            )
    return tuple(Spec(dtypes.name_of(x.dtype), tuple(x.shape)) for x in arrays)


def require_library(library: Library, array: Array, task: Task, argument: int) -> None:
    """Raise TypeError unless an argument is an array of `library`, which is the first one's."""
    if find_library(array) is not library:
        other = library_of(array, task.label(argument))
        raise TypeError(
            f"{task.label(argument)} is an array of {other.name}, but {task.label(0)} is one of "
            f"{library.name}. Convert them to one library."
        )
