"""The functions that make schedules, and check their arguments."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence
from typing import TypedDict, Unpack

from samebits.arrays import arguments
from samebits.arrays.arguments import NOT_NEGATIVE, POSITIVE, Interval
from samebits.schedules import _formulas
from samebits.schedules._schedule import Schedule
from samebits.schedules._traced import TracedSchedule, joined, traceable

_UP_TO_ONE = Interval(0, 1, "(]")
_FACTORS = Interval(0, 1, "[]")


class Phases(TypedDict, total=False):
    """The keyword arguments of every decaying schedule. `cosine` describes them."""

    stop_lr_ratio: float | None
    warmup_steps: int
    warmup_ratio: float | None
    warmup_start_factor: float


def _decay(
    start_lr: float, num_steps: int, stop_lr: float | None, phases: Phases
) -> tuple[float, int, float, int, float]:
    """The fields of a `Decay`."""
    for name in phases.keys() - Phases.__annotations__.keys():
        hint = arguments.suggestion(name, Phases.__annotations__)
        raise TypeError(f"The schedule takes no argument {name!r}. {hint}")
    start_lr = arguments.number("start_lr", start_lr, POSITIVE)
    num_steps = arguments.integer("num_steps", num_steps)

    stop_ratio, warmup_ratio = phases.get("stop_lr_ratio"), phases.get("warmup_ratio")
    if (stop_lr is None) == (stop_ratio is None):
        raise ValueError("Pass exactly one of stop_lr and stop_lr_ratio.")
    if stop_ratio is not None:
        stop_lr = start_lr * arguments.number("stop_lr_ratio", stop_ratio, NOT_NEGATIVE)
    stop_lr = arguments.number("stop_lr", stop_lr, NOT_NEGATIVE)

    warmup = arguments.integer("warmup_steps", phases.get("warmup_steps", 0))
    if warmup_ratio is not None:
        if warmup:
            raise ValueError("Pass only one of warmup_steps and warmup_ratio.")
        warmup = int(arguments.number("warmup_ratio", warmup_ratio, Interval(0, 1)) * num_steps)
    if warmup and warmup >= num_steps:
        raise ValueError(
            f"warmup_steps is {warmup}, but must be below num_steps, {num_steps}, which counts "
            "the warm-up too."
        )
    factor = arguments.number("warmup_start_factor", phases.get("warmup_start_factor", 0), _FACTORS)
    return start_lr, num_steps, stop_lr, warmup, factor


@traceable
def cosine(
    start_lr: float, num_steps: int, stop_lr: float | None = None, **phases: Unpack[Phases]
) -> Schedule:
    """A linear warm-up, then half a wave of the cosine from `start_lr` to `stop_lr`.

    With u going from 0 at the end of the warm-up to 1 at `num_steps`, the rate is
    `stop_lr + (start_lr - stop_lr) * (1 + cos(pi * u)) / 2`. After that it stays at `stop_lr`.

    Args:
        start_lr: The rate at the end of the warm-up.
        num_steps: The length of the schedule, warm-up included.
        stop_lr: The rate at the end.
        **phases: `stop_lr_ratio` gives `stop_lr` as a share of `start_lr`. `warmup_steps` (0), or
            `warmup_ratio` as a share of `num_steps`, is the length of the warm-up, which begins
            at `warmup_start_factor` (0) times `start_lr`.
    """
    return _formulas.Cosine(*_decay(start_lr, num_steps, stop_lr, phases))


@traceable
def linear(
    start_lr: float, num_steps: int, stop_lr: float | None = None, **phases: Unpack[Phases]
) -> Schedule:
    """As `cosine`, but along a straight line."""
    return _formulas.Linear(*_decay(start_lr, num_steps, stop_lr, phases))


@traceable
def exponential(
    start_lr: float,
    num_steps: int,
    stop_lr: float | None = None,
    *,
    decay_steps: int = 5000,
    decay_rate: float | None = None,
    smooth: bool = False,
    **phases: Unpack[Phases],
) -> Schedule:
    """A linear warm-up, then `max(start_lr * decay_rate^k, stop_lr)`, held from `num_steps` on.

    Args:
        start_lr: As in `cosine`.
        num_steps: As in `cosine`.
        stop_lr: The floor.
        decay_steps: k grows by 1 in this many steps. Without a `decay_rate`, a value that is not
            below the steps after the warm-up is replaced as in DeePMD-kit, with a warning.
        decay_rate: By default, chosen so that the smooth curve ends at `max(stop_lr, 1e-10)`. A
            staircase ends there only if `decay_steps` divides the steps after the warm-up.
        smooth: Let k grow with every step, rather than as a staircase.
        **phases: As in `cosine`.
    """
    common = start_lr, num_steps, stop_lr, warmup, _ = _decay(start_lr, num_steps, stop_lr, phases)
    if stop_lr > start_lr:
        raise ValueError(f"stop_lr is {stop_lr}, but a decay needs at most start_lr, {start_lr}.")
    decay_steps, length = arguments.integer("decay_steps", decay_steps, low=1), num_steps - warmup
    fitting = 100 if length >= 1010 else length // 100 + 1
    if decay_rate is not None:
        decay_rate = arguments.number("decay_rate", decay_rate, _UP_TO_ONE)
    elif decay_steps >= length and decay_steps != fitting:
        warnings.warn(
            f"decay_steps={decay_steps} is not below the {length} steps of the decay, so "
            f"decay_steps={fitting} is used, as in DeePMD-kit. Pass a smaller one to choose.",
            stacklevel=3,
        )
        decay_steps = fitting
    return _formulas.Exponential(*common, decay_steps, decay_rate, arguments.flag("smooth", smooth))


@traceable
def wsd(
    start_lr: float,
    num_steps: int,
    stop_lr: float | None = None,
    *,
    decay_phase_ratio: float = 0.1,
    decay_type: str = "inverse_linear",
    **phases: Unpack[Phases],
) -> Schedule:
    """Warm-up, stable, decay: the rate stays at `start_lr` until a last phase takes it down.

    Args:
        start_lr: As in `cosine`.
        num_steps: As in `cosine`.
        stop_lr: As in `cosine`. It must be above 0 for "inverse_linear".
        decay_phase_ratio: The last phase's share of `num_steps`.
        decay_type: "inverse_linear", where 1 / rate follows a line, or "cosine" or "linear".
        **phases: As in `cosine`.
    """
    common = _decay(start_lr, num_steps, stop_lr, phases)
    ratio = arguments.number("decay_phase_ratio", decay_phase_ratio, _UP_TO_ONE)
    curve = arguments.choice("decay_type", decay_type, ("inverse_linear", "cosine", "linear"))
    if curve == "inverse_linear" and common[2] not in Interval(2.0**-126, float("inf")):
        raise ValueError(
            f"An inverse_linear decay cannot reach stop_lr={common[2]}. Pass a larger stop_lr, or "
            "decay_type='linear' or 'cosine'."
        )
    return _formulas.WarmupStableDecay(*common, ratio, curve)


@traceable
def constant(lr: float, warmup_steps: int = 0, *, warmup_start_factor: float = 0.0) -> Schedule:
    """One rate, after a linear warm-up from `warmup_start_factor` times it."""
    return _formulas.Constant(
        arguments.number("lr", lr, NOT_NEGATIVE),
        arguments.integer("warmup_steps", warmup_steps),
        arguments.number("warmup_start_factor", warmup_start_factor, _FACTORS),
    )


def join(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Schedules one after another. At each boundary the next one starts, at its own step 0."""
    if not isinstance(schedules, Sequence) or not all(isinstance(s, Schedule) for s in schedules):
        raise TypeError(f"schedules must be a list of samebits schedules, got {schedules!r}.")
    if not isinstance(boundaries, Sequence) or len(boundaries) != len(schedules) - 1:
        raise ValueError(
            f"boundaries must be a list of one step between each two of the {len(schedules)} "
            f"schedules, got {boundaries!r}."
        )
    starts = tuple(arguments.integer(f"boundaries[{i}]", b) for i, b in enumerate(boundaries))
    if any(a >= b for a, b in itertools.pairwise(starts)):
        raise ValueError(f"boundaries must increase, got {list(starts)}.")
    if any(isinstance(schedule, TracedSchedule) for schedule in schedules):
        return joined(schedules, starts)
    return _formulas.Join(tuple(schedules), starts)
