"""Picks the target for a call, and remembers what it has prepared."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from samebits.arrays.caches import ByArrays
from samebits.arrays.finding import find_library, library_of
from samebits.arrays.library import Array, HostLibrary, Library, untraced, within_compile
from samebits.targets import gate
from samebits.targets.eager import Eager
from samebits.targets.target import Arguments, Executable, Target, Task, describe

Ready: TypeAlias = "functools.partial[Sequence[Array]]"
"""An executable with its arguments. It takes the numbers, and returns the new arrays."""


class _Prepared(NamedTuple):
    executable: Executable
    tags: list[Any]
    check: Callable[[Arguments], None] | None


class Logged(NamedTuple):
    """A call that has been run."""

    executable: Executable
    arguments: Arguments
    numbers: Sequence[Any]
    results: Sequence[Array]


_prepared: ByArrays[_Prepared] = ByArrays()
_diversion: contextvars.ContextVar[Target | None] = contextvars.ContextVar("target", default=None)
_log: contextvars.ContextVar[list[Logged] | None] = contextvars.ContextVar("log", default=None)
diversion = _diversion.get
"""Returns the target of `diverted`, or None."""


def run(
    task: Task,
    arrays: list[Array],
    numbers: Sequence[Any] = (),
    *,
    compiled: bool,
    in_place: bool = False,
) -> tuple[list[Any], Sequence[Array]]:
    """Run a task. Returns the tags of the new arrays among its results, and those arrays."""
    if within_compile():  # This call has no op of its own, so it breaks Dynamo's graph.
        return untraced(run)(task, arrays, numbers, compiled=compiled, in_place=in_place)  # type: ignore[no-any-return]
    tags, call = bind(task, arrays, compiled, in_place)
    results = call(numbers)
    if (log := _log.get()) is not None:
        log.append(Logged(call.func, call.args[0], numbers, results))
    return tags, results


def bind(
    task: Task, arrays: list[Array], compiled: bool, in_place: bool
) -> tuple[list[Any], Ready]:
    """Make all checks of `run`, and write nothing. Returns the tags, and the call that is left."""
    library = find_library(arrays[0]) or library_of(arrays[0], task.label(0))
    target = _target_for(library, arrays[0], compiled)
    arguments = gate.admit(target, arrays, task, in_place)
    key = task, target, in_place, arguments.layout
    entry = _prepared.get(key)
    if entry is None:
        program = task.build(describe(library, arguments.arrays, task))
        writes, check = in_place and library.mutable, None
        if writes and arguments.addresses:
            check = gate.write_check(library, arguments, program.written, task)
        executable = target.prepare(program, arguments, task, in_place=in_place)
        tags = [program.tags.get(register, register) for register in program.returned(writes)]
        entry = _prepared.keep(key, _Prepared(executable, tags, check), len(arrays))
    if entry.check:
        entry.check(arguments)
    return entry.tags, functools.partial(entry.executable, arguments)


def _target_for(library: Library, first: Array, compiled: bool) -> Target:
    if library.is_watched():
        from samebits.targets.watched import through_op

        return through_op(run, compiled)
    on_host = library.is_readable(first)
    if (other := _diversion.get()) and compiled and on_host and other.library is library:
        return other
    return _target(library, compiled, None if on_host else library.device(first))


@contextlib.contextmanager
def diverted(target: Target) -> Iterator[None]:
    """Within this context, `target` takes the compiled calls on its library's CPU arrays."""
    token = _diversion.set(target)
    try:
        yield
    finally:
        _diversion.reset(token)


@contextlib.contextmanager
def logged() -> Iterator[list[Logged]]:
    """Yields a list of the calls that `run` makes in this context, but in none within it."""
    log: list[Logged] = []
    token = _log.set(log)
    try:
        yield log
    finally:
        _log.reset(token)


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
