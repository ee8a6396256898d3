"""Runs programs on torch's CUDA tensors, without ever waiting for the device."""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from samebits.arrays import interrupts
from samebits.arrays.library import Array
from samebits.arrays.torch import TORCH
from samebits.targets.binding import Binding
from samebits.targets.program import Program, Spec
from samebits.targets.survey import surveyor
from samebits.targets.target import Arguments, Executable, Target, Task
from samebits.targets.triton.driver import Driver
from samebits.targets.triton.plan import Plan, alignment_matters

_FORMATS = {"float32": "f4x", "float64": "d"}  # Each number takes a word.


class Triton(Target):
    """Generated kernels for the tensors on a driver's device."""

    def __init__(self, driver: Driver) -> None:
        super().__init__(TORCH)
        self.driver, self._survey = driver, surveyor(TORCH)

    def inspect(self, arrays: list[Array], task: Task) -> Arguments | None:
        return self._survey(arrays)

    def prepare(
        self, program: Program, arguments: Arguments, task: Task, *, in_place: bool
    ) -> Executable:
        return _Call(self.driver, program.with_all_items(), arguments.arrays, in_place)


class _Call(Binding):
    def __init__(
        self, driver: Driver, program: Program, arrays: list[Array], in_place: bool
    ) -> None:
        self._driver, self._program, self._in_place = driver, program, in_place
        super().__init__(TORCH, program, arrays, in_place)
        self._pack = struct.Struct("".join(_FORMATS[d] for _, d in program.numbers)).pack_into
        given = [*range(program.arity), *program.returned(in_place)]
        promised = alignment_matters(program)
        self._low_bytes = [(r, 8 * i) for i, r in enumerate(given) if r in promised]
        self._plans: dict[tuple[int, ...], tuple[Plan, list[Callable[..., None]]]] = {}

    def allocator(self, spec: Spec) -> Callable[[], Array]:
        dtype, device = TORCH.dtype(spec.dtype), self._driver.device
        return functools.partial(torch.empty, spec.shape, dtype=dtype, device=device)

    def run(
        self,
        arguments: bytes,
        results: bytes,
        numbers: Sequence[Any],
        writers: Sequence[Callable[[], object]] = (),
    ) -> None:
        driver, addresses = self._driver, arguments + results
        askew = tuple([register for register, i in self._low_bytes if addresses[i] & 15])
        with driver.current():
            plan, launchers = self._plans.get(askew) or self._compile(askew)
            room = driver.room(plan.table_size)
            memory, start = None, 0
            if size := room + plan.frame_size:
                memory = torch.empty(size, dtype=torch.int64, device=driver.device)
                start = memory.data_ptr()
            table, parameters = plan.words(start, start + 8 * room, addresses)
            if memory is not None and room:
                self._fill(memory, table, numbers)
            with interrupts.held() if self._in_place else contextlib.nullcontext():
                for job, launch in zip(plan.jobs, launchers, strict=True):
                    launch(*parameters[job.parameters])
                interrupts.together(writers)

    def _compile(self, askew: tuple[int, ...]) -> tuple[Plan, list[Callable[..., None]]]:
        """Every kernel is loaded before the first one writes."""
        plan = Plan(self._program, in_place=self._in_place, strides=self.strides, askew=askew)
        launchers = [self._driver.launcher(job.source, job.programs) for job in plan.jobs]
        return self._plans.setdefault(askew, (plan, launchers))

    def _fill(
        self, memory: torch.Tensor, table: np.ndarray[Any, Any], numbers: Sequence[Any]
    ) -> None:
        """Upload the table. A number that is on the device is copied into it there."""
        wanted = [(numbers[position], dtype) for position, dtype in self._program.numbers]
        self._pack(table.data, 0, *[0.0 if _is_on_device(x) else x for x, _ in wanted])
        self._driver.upload(table, memory)
        for i, (number, dtype) in enumerate(wanted):
            if _is_on_device(number):
                memory[i : i + 1].view(TORCH.dtype(dtype))[0].copy_(number.detach())


def _is_on_device(number: Any) -> bool:
    """Whether a number is a tensor on a GPU. One on the CPU is passed by value, to avoid a wait."""
    return isinstance(number, torch.Tensor) and not TORCH.is_readable(number)
