"""Reduce on plateau: one state machine for the functional, the torch and the optax form."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from samebits.arrays import arguments, dtypes
from samebits.arrays.arguments import NOT_NEGATIVE, Interval
from samebits.arrays.finding import find_library, library_of
from samebits.arrays.library import NUMPY, Array, under_dynamo
from samebits.graph.kernel import Kernel, Tracer
from samebits.graph.node import Level
from samebits.graph.rounding import cast
from samebits.graph.value import Value, const, convert, is_finite, maximum, where
from samebits.targets import dispatch
from samebits.targets.program import Program, Spec
from samebits.targets.target import Task

_NUMBERS = ("factor", "patience", "rtol", "atol", "cooldown", "accumulation_size", "min_scale")
_MAX_COUNT = 2**24  # Counts are compared as floats, since optax may hand them over traced.


class PlateauState(NamedTuple):
    """The fields of optax's state. Their dtypes never change.

    Attributes:
        scale: What to multiply the learning rate by.
        best_value: The best average so far.
        plateau_count: Averages since then that were no better.
        cooldown_count: Averages still to wait after a reduction before counting again.
        count: Values in the present average.
        avg_value: That average.
    """

    scale: Array
    best_value: Array
    plateau_count: Array
    cooldown_count: Array
    count: Array
    avg_value: Array


@dataclasses.dataclass(frozen=True)
class Plateau:
    """Lowers a scale when a metric stops improving. Make one with `samebits.plateau`."""

    factor: Any
    patience: Any
    rtol: Any
    atol: Any
    cooldown: Any
    accumulation_size: Any
    min_scale: Any
    mode: str
    scale_dtype: str
    compiled: bool = True

    def init(self, like: Array = None, *, value_dtype: Any = "float32") -> PlateauState:
        """A new state, in the library and on the device of the array `like`, or else in NumPy.

        `value_dtype` is the dtype in which metrics are averaged and the best one is kept.
        """
        wide = arguments.choice("value_dtype", dtypes.name_of(value_dtype), dtypes.FLOATS)
        largest, layout = math.inf, dtypes.FORMATS[wide]
        if like is not None and library_of(like, "like").traps(math.inf):
            largest = (2 - 2.0**-layout.fraction_bits) * 2.0**layout.bias
        worst = largest if self.mode == "min" else -largest
        fields = [(1, self.scale_dtype), (worst, wide), *[(0, "int32")] * 3, (0, wide)]
        state = PlateauState(*(np.array(x, dtypes.NUMPY[dtype]) for x, dtype in fields))
        return state if like is None else _beside(state, like)

    def update(self, state: PlateauState, value: Any) -> PlateauState:
        """The state after one more value of the metric.

        A state in NumPy moves to the library of `value`.
        """
        if under_dynamo():
            from samebits.targets import dynamo

            return dynamo.call(_update, state, (self, value), in_place=False)  # type: ignore[no-any-return]
        return _update(state, (self, value))


def plateau(
    factor: float = 0.1,
    patience: int = 10,
    rtol: float = 1e-4,
    atol: float = 0.0,
    cooldown: int = 0,
    accumulation_size: int = 1,
    min_scale: Any = 0.0,
    mode: str = "min",
    scale_dtype: Any = "float32",
    *,
    compiled: bool = True,
) -> Plateau:
    """A state machine that lowers a scale for the learning rate when a metric stops improving.

    Every `accumulation_size` values are averaged. An average improves if it is finite and better
    than the best by more than `rtol * abs(best) + atol`.

    Args:
        factor: What a reduction multiplies the scale by.
        patience: The number of averages in a row without improvement that causes a reduction.
            0 acts as 1.
        rtol: The relative part of the margin.
        atol: The absolute part.
        cooldown: Averages to wait after a reduction before `patience` counts again.
        accumulation_size: Values in an average.
        min_scale: The floor of the scale. It never falls to 0 in any case.
        mode: "min" or "max": which way is better.
        scale_dtype: The dtype of `state.scale`.
        compiled: False computes one operation at a time, to the same bits.

    Example:
        >>> import samebits as sb
        >>> plateau = sb.plateau(factor=0.5, patience=2)
        >>> state = plateau.init()
        >>> for loss in (3.0, 2.0, 2.0, 2.0):
        ...     state = plateau.update(state, loss)
        >>> float(state.scale)
        0.5
    """
    return Plateau(
        _setting("factor", factor, Interval(0, 1, "()")),
        _count("patience", patience, 0),
        _setting("rtol", rtol, Interval(0, 1, "[]")),
        _setting("atol", atol, NOT_NEGATIVE),
        _count("cooldown", cooldown, 0),
        _count("accumulation_size", accumulation_size, 1),
        _setting("min_scale", min_scale, Interval(0, 1, "[]")),
        arguments.choice("mode", mode, ("min", "max")),
        arguments.choice("scale_dtype", dtypes.name_of(scale_dtype), dtypes.FLOATS),
        arguments.flag("compiled", compiled),
    )


def _setting(name: str, value: Any, interval: Interval) -> Any:
    return arguments.hyperparameter(name, _widened(value), interval)


def _widened(value: Any) -> Any:
    """A half as a float32. Unlike for a beta, half precision is enough for these numbers."""
    library = find_library(value)
    if library is not None and dtypes.name_of(value.dtype) in dtypes.HALVES:
        if not library.is_traced(value):
            library.require(value, "A number")
        return library.convert(value, "float32")
    return value


def _count(name: str, value: Any, low: int) -> Any:
    if find_library(value) is None:
        return arguments.integer(name, value, low, _MAX_COUNT)
    return arguments.hyperparameter(name, value, Interval(low, _MAX_COUNT, "[]"))


def _beside(state: PlateauState, like: Array) -> PlateauState:
    library = library_of(like, "like")
    return type(state)(
        *(library.from_numpy(NUMPY.to_numpy(x), library.device(like)) for x in state)
    )


def _update(state: PlateauState, call: tuple[Plateau, Any]) -> PlateauState:
    machine, value = call
    if getattr(state, "_fields", None) != PlateauState._fields:
        raise TypeError(f"state must come from init or update, got a {type(state).__name__}.")
    if find_library(state.scale) is NUMPY and find_library(value) not in (None, NUMPY):
        state = _beside(state, value)
    numbers = [
        *(getattr(machine, name) for name in _NUMBERS),
        arguments.scalar("value", _widened(value)),
    ]
    _, fields = dispatch.run(
        _PlateauTask(machine.mode), list(state), numbers, compiled=machine.compiled
    )
    return type(state)(*fields)


@dataclasses.dataclass(frozen=True)
class _PlateauTask(Task):
    mode: str

    def label(self, argument: int) -> str:
        return f"The state's {PlateauState._fields[argument]}"

    def build(self, specs: Sequence[Spec]) -> Program:
        scale, best = specs[0].dtype, specs[1].dtype
        wanted = [Spec(dtype, ()) for dtype in (scale, best, "int32", "int32", "int32", best)]
        if list(specs) != wanted or not {scale, best} <= set(dtypes.FLOATS):
            raise ValueError(
                f"The state holds {', '.join(map(str, specs))}, which init does not make. Pass "
                "the state as init or update returned it."
            )
        program, kernel = Program(specs), _kernel(self.mode, scale, best)
        slots = {name: i for i, name in enumerate(PlateauState._fields)}
        for node in kernel.inputs:
            if node.attr not in slots:
                slots[node.attr] = program.number((*_NUMBERS, "value").index(node.attr), node.dtype)
        program.launch(kernel, slots)
        return program


@functools.cache
def _kernel(mode: str, scale_dtype: str, value_dtype: str) -> Kernel:
    t, wide = Tracer(), dtypes.compute_dtype(value_dtype)

    def read(slot: str, dtype: str = wide) -> Value:
        return t.read(slot, dtype, Level.SHARED)

    count, waited, cooling = (
        read(s, "int32") for s in ("count", "plateau_count", "cooldown_count")
    )
    total = convert(count, wide) * cast(read("avg_value", value_dtype), wide) + read("value")
    # Rounded as the best value will be, or a constant metric could beat its own rounding for ever.
    average = cast(cast(total / convert(count + 1, wide), value_dtype), wide)
    judges = convert(count + 1, wide) >= read("accumulation_size")

    best = cast(read("best_value", value_dtype), wide)
    new, old = (average, best) if mode == "min" else (-average, -best)
    bar = where(old < 0, 1 + read("rtol"), 1 - read("rtol")) * old - read("atol")
    improves = is_finite(new) & (~is_finite(old) | (new < bar))
    bad = where(improves, 0, waited + 1)
    reduces = (cooling <= 0) & ~improves & (convert(bad, wide) >= read("patience"))

    scale_wide, layout = dtypes.compute_dtype(scale_dtype), dtypes.FORMATS[scale_dtype]
    scale = cast(read("scale", scale_dtype), scale_wide)
    smallest = 2.0**-24 if scale_dtype == "float16" else 2.0**layout.min_exponent
    floor = maximum(smallest, read("min_scale", scale_wide))
    reduced = maximum(floor, scale * read("factor", scale_wide))
    rested = where(reduces, convert(read("cooldown"), "int32"), maximum(cooling - 1, 0))

    fields = (
        cast(where(judges & reduces, reduced, scale), scale_dtype),
        cast(where(judges & improves, average, best), value_dtype),
        where(judges, where((cooling > 0) | reduces, 0, bad), waited),
        where(judges, rested, cooling),
        where(judges, 0, count + 1),
        cast(where(judges, const(0, wide), average), value_dtype),
    )
    for slot, value in zip(PlateauState._fields, fields, strict=True):
        t.write(slot, value, Level.SHARED)
    return t.kernel()
