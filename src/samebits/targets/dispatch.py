"""Picks the target for a call, and remembers what it has prepared."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
from collections.abc import Hashable, Iterator, Sequence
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
_diversion: contextvars.ContextVar[Target | None] = contextvars.ContextVar("target", default=None)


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
    on_host = library.is_readable(arrays[0])
    target = _target(library, compiled, None if on_host else library.device(arrays[0]))
    if (other := _diversion.get()) and compiled and on_host and other.library is library:
        target = other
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


@contextlib.contextmanager
def diverted(target: Target) -> Iterator[None]:
    """Within this context, `target` takes the compiled calls on its library's CPU arrays."""
    token = _diversion.set(target)
    try:
        yield
    finally:
        _diversion.reset(token)


@functools.cache
def _target(library: Library, compiled: bool, accelerator: Any) -> Target:
    if library.name == "JAX":
        from samebits.targets.xla.target import Xla

        return Xla(compiled)
    if compiled and library.name == "torch" and accelerator is not None:
        from samebits.targets.triton.devices import target_for

        return target_for(accelerator)
    if compiled and isinstance(library, HostLibrary):
        from samebits.targets.llvm.target import Llvm

        return Llvm(library)
    return Eager(library)
