"""While a tracer, a mode or a transform of torch is active, a call goes through a torch op."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch

from samebits.arrays import torch_modes
from samebits.arrays.library import Array
from samebits.arrays.torch import TORCH
from samebits.targets import dynamo
from samebits.targets.program import Program
from samebits.targets.target import Arguments, Executable, Target, Task, describe


class _ThroughOp(Target):
    """A target that only calls the op. If torch runs that, it makes the call again, unwatched."""

    def __init__(self, run: Callable[..., Any], compiled: bool) -> None:
        super().__init__(TORCH)
        self._run = functools.partial(run, compiled=compiled)

    def inspect(self, arrays: list[Array], task: Task) -> Arguments:
        if torch._C._is_tracing():
            raise RuntimeError(
                "torch.jit.trace cannot record optimizers, schedules or plateaus. Call them "
                "outside the trace, or use torch.compile."
            )
        specs = describe(TORCH, arrays, task)
        if not torch_modes.is_recorded():  # Its tensors may be fake.
            for i, array in enumerate(arrays):
                TORCH.require(array, task.label(i))
        return Arguments(arrays, tuple((x.dtype, tuple(map(int, x.shape))) for x in specs))

    def prepare(
        self, program: Program, arguments: Arguments, task: Task, *, in_place: bool
    ) -> Executable:
        written = program.written if in_place else []
        specs = [program.specs[register] for register in program.returned(in_place)]

        def unwatched(subjects: list[Array], rest: Any) -> Any:
            arrays, numbers = rest
            for i, array in zip(written, subjects, strict=False):
                arrays[i] = array
            return self._run(task, arrays, numbers, in_place=in_place)[1]

        unwatched.__qualname__ = uuid.uuid4().hex  # So no other process can resolve this name.

        def execute(arguments: Arguments, numbers: Sequence[Any]) -> Sequence[Array]:
            arrays = list(arguments.arrays)
            if not in_place:
                like = [arrays[0].new_empty(x.shape, dtype=TORCH.dtype(x.dtype)) for x in specs]
                return dynamo.call(unwatched, like, (arrays, numbers), in_place=False)  # type: ignore[no-any-return]
            if torch_modes.is_functionalized():
                raise RuntimeError(
                    "torch.func.functionalize cannot follow a step in place. Step outside it."
                )
            subjects = [arrays[i] for i in written]
            for i in written:
                arrays[i] = None
            dynamo.call(unwatched, subjects, (arrays, numbers), in_place=True)
            return []

        return execute


through_op = functools.cache(_ThroughOp)
