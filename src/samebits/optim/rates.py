"""Scales one learning rate in proportion to another, to the same bits in every form."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from samebits.arrays import dtypes
from samebits.graph.kernel import Kernel, Tracer
from samebits.graph.node import Level
from samebits.graph.rounding import cast
from samebits.graph.value import signed, where
from samebits.targets import dispatch
from samebits.targets.program import Program, Spec
from samebits.targets.target import Task

_NUMBERS = ("rate", "base", "peak")


def in_proportion(
    rate: Any,
    now: Any,
    base: float = 1.0,
    *,
    peak: float = math.nan,
    dtype: str = "float64",
    compiled: bool = True,
) -> Any:
    """`rate * (now / base)`, where 0 / 0 is 1. If `now <= peak`, `peak` replaces `base`.

    The result is a float if `now` is. Otherwise it is an array on the device of `now`, which is
    never copied to the host.
    """
    if isinstance(now, float):
        return _on_host(rate, now, base, peak=peak, dtype=dtype, compiled=compiled)
    return dispatch.run(_Proportion(dtype), [now], [rate, base, peak], compiled=compiled)[1][0]


@functools.lru_cache(maxsize=256)
def _on_host(rate: float, now: float, base: float, **options: Any) -> float:
    return float(in_proportion(rate, np.array(now), base, **options))


@dataclasses.dataclass(frozen=True)
class _Proportion(Task):
    dtype: str

    def label(self, argument: int) -> str:
        return "lr"

    def build(self, specs: Sequence[Spec]) -> Program:
        program = Program(specs)
        slots = {name: program.number(i, self.dtype) for i, name in enumerate(_NUMBERS)}
        slots |= {"now": 0, "result": program.result(Spec(self.dtype, ()), like=0, tag="rate")}
        program.launch(_kernel(specs[0].dtype, self.dtype), slots)
        return program


@functools.lru_cache(maxsize=32)
def _kernel(given: str, dtype: str) -> Kernel:
    t = Tracer()
    now = t.read("now", given, Level.SHARED)
    now = cast(now if given in dtypes.FLOATS else signed(now), dtype)
    rate, base, peak = (t.read(name, dtype, Level.SHARED) for name in _NUMBERS)
    base = where(now <= peak, peak, base)
    stays = (now == 0) & (base == 0)
    t.write("result", where(stays, rate, rate * (now / base)), Level.SHARED)
    return t.kernel()
