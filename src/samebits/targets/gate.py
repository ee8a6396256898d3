"""The gate: no target touches an array that has not come through here.

An array is plain if it has its library's own type, has all its memory, and has nothing attached
that changes the meaning of that memory. The gate admits an array that it can show to be plain. Of
any other it makes a plain view or copy, or refuses it. The `Arguments` keep what it admits alive
until the call is over.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from samebits.arrays.library import Array, HostLibrary, Library
from samebits.arrays.memory import WriteGuard, pack_addresses
from samebits.targets.target import Arguments, Target, Task, describe, require_library


def admit(target: Target, arrays: list[Array], task: Task, in_place: bool) -> Arguments:
    """The arguments of a call. Raises TypeError for an array that cannot be made plain."""
    if quickly := target.inspect(arrays, task):
        return quickly
    library = target.library
    for i, array in enumerate(arrays):
        require_library(library, array, task, i)
        if flaw := library.flaw(array):
            raise TypeError(f"{task.label(i)} {flaw}.")
    originals = {i: array for i, array in enumerate(arrays) if library.is_lazy(array)}
    plain = list(map(library.plain, arrays))
    arguments = target.inspect(plain, task) or _inspect(library, plain, task, in_place)
    return arguments._replace(originals=originals)


def _inspect(library: Library, arrays: list[Array], task: Task, in_place: bool) -> Arguments:
    specs = describe(library, arrays, task), library.device(arrays[0])
    if not (isinstance(library, HostLibrary) or (in_place and library.mutable)):
        return Arguments(arrays, specs)
    regions = [library.region(array) for array in arrays]
    layout = specs, tuple((region.strides, region.writable) for region in regions)
    return Arguments(arrays, layout, pack_addresses([region.address for region in regions]))


def write_check(
    library: Library, model: Arguments, written: Sequence[int], task: Task
) -> Callable[[Arguments], None]:
    """A function that raises ValueError unless arguments in this layout can be written in place."""
    guard = WriteGuard([library.region(array) for array in model.arrays], written, task.label)

    def check(arguments: Arguments) -> None:
        guard.check(arguments.addresses)
        if arguments.originals and not arguments.originals.keys().isdisjoint(written):
            given = dict(enumerate(arguments.arrays)) | dict(arguments.originals)
            regions = [library.region(array) for array in given.values()]
            addresses = pack_addresses([region.address for region in regions])
            WriteGuard(regions, written, task.label).check(addresses)

    return check
