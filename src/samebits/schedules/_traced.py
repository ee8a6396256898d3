"""Schedules with arguments that JAX traces, as in a `vmap` over rates.

A schedule works out its constants from its arguments in exact arithmetic, which no array can do.
So the graph calls back to the host, which makes the ordinary schedule once the values are known.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, ParamSpec

import numpy as np

from samebits.arrays import arguments, dtypes
from samebits.arrays.library import Array
from samebits.arrays.modules import imported
from samebits.schedules._formulas import Join
from samebits.schedules._schedule import Position, Schedule

_P = ParamSpec("_P")

_HAS_NO_VALUES = (
    "A schedule with traced arguments can only be called, joined or given as lr in JAX. Make it "
    "from Python numbers."
)
_STAND_INS = {
    "lr": 1.0,
    "start_lr": 2.0**127,
    "stop_lr": 2.0**-126,
    "stop_lr_ratio": 1.0,
    "warmup_ratio": 0.0,
    "warmup_start_factor": 0.0,
    "decay_rate": 1.0,
    "decay_phase_ratio": 1.0,
}
"""The arguments that may be traced, each with a stand-in value for checking the other arguments."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TracedSchedule(Schedule):
    """Stands for the schedule that `resolve` makes from the values of `tracers`."""

    resolve: Callable[[Iterator[float]], Schedule]
    tracers: tuple[Array, ...]

    def __call__(self, step: Any, *, dtype: Any = None, compiled: bool = True) -> Any:
        jax = imported("jax")
        name = "float32" if dtype is None else dtypes.name_of(dtype)
        steps = jax.numpy.asarray(list(step) if isinstance(step, range) else step)
        rates = jax.ShapeDtypeStruct(steps.shape, arguments.choice("dtype", name, dtypes.WIDE))
        resolve = self.resolve  # The callback outlives the tracers, and must not hold them.

        def on_host(steps: Array, *values: Array) -> Array:
            schedule = resolve(map(float, values))
            # Eager, since every new set of values would compile a kernel of its own.
            return schedule(np.asarray(steps), dtype=name, compiled=False)

        callback = functools.partial(jax.pure_callback, on_host, rates, vmap_method="sequential")
        call = jax.custom_jvp(lambda *operands: callback(*operands))
        call.defjvp(_refuse_derivative)
        return call(steps, *self.tracers)

    def _trace(self, position: Position) -> NoReturn:
        raise TypeError(_HAS_NO_VALUES)

    @property
    def peak(self) -> NoReturn:
        raise TypeError(_HAS_NO_VALUES)

    def to_config(self) -> NoReturn:
        raise TypeError(_HAS_NO_VALUES)

    def __repr__(self) -> str:
        return f"a schedule of {', '.join(map(repr, self.tracers))}"


def traceable(maker: Callable[_P, Schedule]) -> Callable[_P, Schedule]:
    """Lets a function that makes schedules take tracers for its real numbers."""

    @functools.wraps(maker)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> Schedule:
        if not any(map(_is_tracer, (*args, *kwargs.values()))):
            return maker(*args, **kwargs)
        given = inspect.signature(maker).bind(*args, **kwargs).arguments
        given = {**given.pop("phases", {}), **given}
        names = [name for name in _STAND_INS if _is_tracer(given.get(name))]
        tracers = tuple(arguments.scalar(name, given.pop(name)) for name in names)

        def resolve(values: Iterator[float]) -> Schedule:
            return maker(**given, **{name: next(values) for name in names})  # type: ignore[arg-type, call-arg]

        resolve(map(_STAND_INS.__getitem__, names))  # Checks the other arguments now.
        return TracedSchedule(resolve, tracers)

    return checked


def joined(schedules: Sequence[Schedule], boundaries: tuple[int, ...]) -> TracedSchedule:
    """A join of schedules, some of which are traced."""
    parts = [x.resolve if isinstance(x, TracedSchedule) else x for x in schedules]

    def resolve(values: Iterator[float]) -> Schedule:
        return Join(tuple(x if isinstance(x, Schedule) else x(values) for x in parts), boundaries)

    tracers = [t for x in schedules if isinstance(x, TracedSchedule) for t in x.tracers]
    return TracedSchedule(resolve, tuple(tracers))


def _is_tracer(value: object) -> bool:
    return (jax := imported("jax")) is not None and isinstance(value, jax.core.Tracer)


def _refuse_derivative(*_: object) -> NoReturn:
    raise TypeError(
        "A schedule with traced arguments has no derivative. Make it from Python numbers, and pass "
        "the factor to be learned as lr_scale."
    )
