"""What every target offers, and the checks that all of them make on a call's arrays."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from samebits.arrays import dtypes
from samebits.arrays.library import Array, Library, library_of
from samebits.targets.program import Program, Spec


class Task(abc.ABC):
    """A computation, before the dtypes and shapes of its arrays are known. It is hashable."""

    @abc.abstractmethod
    def label(self, argument: int) -> str:
        """What an error calls this argument."""

    @abc.abstractmethod
    def build(self, specs: Sequence[Spec]) -> Program:
        """The program for such arguments. Raises if they do not fit the task."""

    def is_watched(self, argument: int) -> bool:
        """Whether the library's autodiff may hold this argument, and so must hear of a write."""
        return True


class Arguments(NamedTuple):
    """A call's arrays, as a target has inspected them."""

    arrays: list[Array]
    layout: Hashable
    """Equal for two calls only if one executable is right for both."""
    addresses: bytes = b""


Executable: TypeAlias = Callable[[Arguments, Sequence[Any]], Sequence[Array]]
"""Takes the arguments and the numbers, and returns the results that are new arrays."""


class Target(abc.ABC):
    """A way to run programs on the arrays of one library."""

    def __init__(self, library: Library) -> None:
        self.library = library

    def inspect(self, arrays: list[Array], task: Task) -> Arguments:
        """Look at the arrays of a call. This runs on every call, unlike `prepare`."""
        specs = describe(self.library, arrays, task)
        return Arguments(arrays, (specs, self.library.device(arrays[0])))

    @abc.abstractmethod
    def prepare(
        self, program: Program, arguments: Arguments, task: Task, *, in_place: bool
    ) -> Executable:
        """Make `program` ready to run on arrays that are laid out like these."""


def describe(library: Library, arrays: Sequence[Array], task: Task) -> tuple[Spec, ...]:
    """The specs of arrays, which must be usable, of one library and on one device."""
    specs = []
    device = library.device(arrays[0])
    for i, array in enumerate(arrays):
        if type(array) is not type(arrays[0]):
            other = library_of(array, task.label(i))
            if other is not library:
                raise TypeError(
                    f"{task.label(i)} is an array of {other.name}, but {task.label(0)} is one of "
                    f"{library.name}. Convert them to one library."
                )
        if flaw := library.flaw(array):
            raise TypeError(f"{task.label(i)} {flaw}.")
        if library.device(array) != device:
            raise ValueError(
                f"{task.label(i)} is on {library.device(array)}, but {task.label(0)} is on "
                f"{device}. Move them to one device."
            )
        specs.append(Spec(dtypes.name_of(array.dtype), tuple(array.shape)))
    return tuple(specs)


def assign_all(library: Library, pairs: Iterable[tuple[Array, Array]]) -> None:
    """Copy each source into its target. Ctrl-C takes effect only once all are copied."""
    pairs = list(pairs)
    try:
        for target, source in pairs:
            library.assign(target, source)
    except KeyboardInterrupt:
        assign_all(library, pairs)
        raise
