"""Runs programs on NumPy arrays and on torch's CPU tensors, in one native call."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

from samebits.arrays import interrupts
from samebits.arrays.library import Array, HostLibrary
from samebits.targets.binding import Binding
from samebits.targets.llvm.plan import Plan
from samebits.targets.llvm.runtime import runtime_for, team_pool
from samebits.targets.machine import Machine, host
from samebits.targets.program import Program, Spec
from samebits.targets.survey import surveyor
from samebits.targets.target import Arguments, Executable, Target, Task


class Llvm(Target):
    """Compiled kernels for the host CPU, or for another `machine` that the host can run."""

    library: HostLibrary

    def __init__(self, library: HostLibrary, machine: Machine | None = None) -> None:
        super().__init__(library)
        self.machine = machine or host()
        self._survey = surveyor(library)

    def inspect(self, arrays: list[Array], task: Task) -> Arguments | None:
        return self._survey(arrays)

    def prepare(
        self, program: Program, arguments: Arguments, task: Task, *, in_place: bool
    ) -> Executable:
        return NativeCall(self, program, arguments.arrays, in_place)


class NativeCall(Binding):
    """A program that is ready to run on the CPU."""

    def __init__(self, target: Llvm, program: Program, arrays: list[Array], in_place: bool) -> None:
        super().__init__(target.library, program, arrays, in_place)
        self._runtime = runtime_for(target.machine)
        plan = functools.partial(
            Plan, program, target.machine, in_place=in_place, strides=self.strides
        )
        self._plan_for = functools.cache(lambda threads: plan(threads=threads))
        self._plan = plan() if program.kernels == program.launches else None
        """A program of only kernels has one plan for any number of threads."""

    @property
    def needs_only_addresses(self) -> bool:
        """Whether `run` does all that a call does, once the results are allocated."""
        return not (self._strided or self._written)

    def allocator(self, spec: Spec) -> Callable[[], Array]:
        return self._library.allocator(spec.shape, spec.dtype)

    def run(
        self,
        arguments: bytes,
        results: bytes,
        numbers: Sequence[Any],
        writers: Sequence[Callable[[], object]] = (),
    ) -> None:
        library, runtime = self._library, self._runtime
        plan = self._plan or self._plan_for(library.threads())
        threads, pool = 1, runtime.pool
        if plan.chunks > 1:
            threads = min(plan.chunks, library.threads())
            if parallel := library.openmp():
                pool = ctypes.addressof(team_pool(parallel))
            else:
                threads = runtime.reserve(threads)
        words = plan.address, plan.functions, arguments, results, *plan.pack(numbers), threads, pool
        if not interrupts.together([functools.partial(runtime.run, *words), *writers])[0]:
            raise MemoryError("There is no memory left for the kernels' working space.")
