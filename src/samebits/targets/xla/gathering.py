"""Runs, on a mesh of CPU devices, a step whose rule sees whole tensors.

As JAX operations, its products would take far too long to run, and its sums to compile.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax

from samebits.arrays.jax import JAX
from samebits.targets.kinds import Product
from samebits.targets.program import Launch, Program
from samebits.targets.sections import apart
from samebits.targets.xla import ffi, partitioning
from samebits.targets.xla.guards import Guarded


class Gathering(Guarded):
    """Each device gathers what a leaf's scratches depend on, and fills them by a native call."""

    def __init__(self) -> None:
        super().__init__(compiled=True)

    def launches(
        self, launches: Sequence[Any], program: Program, registers: Any, shared: Any
    ) -> None:
        def is_early(launch: Launch | Product) -> bool:
            return program.scratches.issuperset(launch.written(0))

        for are_early, run in itertools.groupby(launches, is_early):
            if are_early:
                _call(*apart(program, list(run)), registers)
            else:
                super().launches(list(run), program, registers, shared)


def _call(part: Program, places: list[int], registers: Any) -> None:
    call = jax.jit(functools.partial(ffi.call, program=part))
    types = [jax.ShapeDtypeStruct(shape, JAX.dtype(dtype)) for dtype, shape in part.specs]
    with partitioning.without_mesh():
        label = call.lower(*types).as_text()
    results = partitioning.partitioned(
        lambda _, arrays: call(*arrays),
        [partitioning.pack(registers[place]) for place in places],
        [[None] * len(part.specs[i].shape) for i in (*range(part.arity), *part.results)],
        label,
    )
    registers.update(zip([places[i] for i in part.results], results, strict=True))
