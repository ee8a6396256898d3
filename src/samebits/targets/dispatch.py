"""Picks the target for a call, and remembers what it has prepared."""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable, Sequence
from typing import Any

from samebits.arrays.library import (
    Array,
    HostLibrary,
    Library,
    find_library,
    library_of,
    under_dynamo,
)
from samebits.targets.eager import Eager
from samebits.targets.target import Executable, Target, Task, describe

_CAPACITY = 4096
_prepared: dict[Hashable, tuple[Executable, list[Any]]] = {}


def run(
    task: Task,
    arrays: list[Array],
    numbers: Sequence[Any] = (),
    *,
    compiled: bool,
    in_place: bool = False,
) -> tuple[list[Any], Sequence[Array]]:
    """Run a task. Returns the tags of the results that are new arrays, and those."""
    if under_dynamo():  # Not a call that has an op of its own, so it breaks the graph.
        untraced = sys.modules["torch"].compiler.disable(run)
        return untraced(task, arrays, numbers, compiled=compiled, in_place=in_place)  # type: ignore[no-any-return]
    library = find_library(arrays[0]) or library_of(arrays[0], task.label(0))
    target = _target(library, compiled, library.is_readable(arrays[0]))
    arguments = target.inspect(arrays, task)
    key = (task, target, in_place, arguments.layout)
    entry = _prepared.get(key)
    if entry is None:
        program = task.build(describe(library, arrays, task))
        tags = [
            program.tags.get(register, register)
            for register in program.returned(in_place and library.mutable)
        ]
        entry = target.prepare(program, arguments, task, in_place=in_place), tags
        if len(_prepared) >= _CAPACITY:
            _prepared.clear()
        _prepared[key] = entry
    executable, tags = entry
    return tags, executable(arguments, numbers)


@functools.cache
def _target(library: Library, compiled: bool, on_host: bool) -> Target:
    if library.name == "JAX":
        from samebits.targets.xla.target import Xla

        return Xla(compiled)
    if compiled and on_host and isinstance(library, HostLibrary):
        from samebits.targets.llvm.target import Llvm

        return Llvm(library)
    return Eager(library)
