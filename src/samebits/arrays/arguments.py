"""Checks on plain arguments. Each error names the argument, its value and what is allowed."""

from __future__ import annotations

import dataclasses
import difflib
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from samebits.arrays import dtypes
from samebits.arrays.finding import find_library, library_of


@dataclasses.dataclass(frozen=True)
class Interval:
    """A range of numbers. `ends` is written as in mathematics: "[)" includes only `low`."""

    low: float
    high: float
    ends: str = "[)"

    def __contains__(self, x: float) -> bool:
        above = x >= self.low if self.ends[0] == "[" else x > self.low
        return above and (x <= self.high if self.ends[1] == "]" else x < self.high)

    def in_float32(self) -> Interval:
        """The range with both ends rounded to float32, as a value at an end would be."""
        low, high = (dtypes.rounded(x, "float32") for x in (self.low, self.high))
        return Interval(low, high, self.ends)

    def __str__(self) -> str:
        return f"{self.ends[0]}{self.low:g}, {self.high:g}{self.ends[1]}"


FINITE = Interval(-math.inf, math.inf, "()")
NOT_NEGATIVE = Interval(0, math.inf)
POSITIVE = Interval(0, math.inf, "()")
_FLOAT32_TINY = 2.0**-126


def number(name: str, value: Any, interval: Interval = FINITE) -> float:
    """`value` as a float, checked to lie in `interval` before and after rounding to float32."""
    result = scalar(name, value)
    if not isinstance(result, float):
        raise TypeError(f"{name} cannot be traced or on an accelerator. Pass a Python number.")
    if result not in interval:
        raise ValueError(f"{name} must be in {interval}, got {result!r}.")
    single = dtypes.rounded(result, "float32") if abs(result) >= _FLOAT32_TINY else 0.0
    if single not in interval and single not in interval.in_float32():
        raise ValueError(
            f"{name} must be in {interval} as a float32, but {result!r} rounds to {single!r}."
        )
    return result


def scalar(name: str, value: Any) -> Any:
    """One real number as a float, or as a 0-d array if it is traced or on an accelerator."""
    if type(value) is float or (isinstance(value, numbers.Real) and not isinstance(value, bool)):
        return float(value)
    _require_scalar_array(name, value)
    library = library_of(value, name)
    if not library.is_traced(value):
        library.require(value, name)
    if library.is_readable(value):
        return float(library.to_numpy(value).item())
    return value.reshape(())


def hyperparameter(name: str, value: Any, interval: Interval = FINITE) -> Any:
    """As `scalar`, and checked against `interval` if the value can be read."""
    value = scalar(name, value)
    return number(name, value, interval) if isinstance(value, float) else value


def _require_scalar_array(name: str, value: Any) -> None:
    if find_library(value) is None:
        remedy = " Convert it with float()." if isinstance(value, str) else ""
        if callable(value):
            remedy = " A schedule must come from samebits.schedules, and serves only as lr."
        raise TypeError(f"{name} must be a number, got {value!r}.{remedy}")
    dtype = dtypes.name_of(value.dtype)
    if math.prod(value.shape) != 1 or dtype not in dtypes.FLOATS + dtypes.INTEGERS:
        raise TypeError(f"{name} must be one real number, got {dtype}{list(value.shape)}.")
    if dtype in dtypes.HALVES:
        raise ValueError(
            f"{name} has already been rounded to {dtype}, in which 0.999 or 1e-8 do not survive. "
            "Pass a Python number or a float32 array; with optax.inject_hyperparams, pass "
            "hyperparam_dtype=jnp.float32."
        )


def integer(name: str, value: Any, low: int = 0, high: int = 2**31 - 1) -> int:
    """An integer from `low` to `high`, both included."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        remedy = " Convert it with int()." if isinstance(value, float | str) else ""
        raise TypeError(f"{name} must be an integer, got {value!r}.{remedy or _if_traced(value)}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}.")
    return int(value)


def flag(name: str, value: Any) -> bool:
    """True or False."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}.{_if_traced(value)}")
    return bool(value)


def _if_traced(value: Any) -> str:
    is_traced = type(value).__name__.endswith("Tracer")
    return " Under jax.jit, name it in static_argnames." if is_traced else ""


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    """`value`, checked to be one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return value


def suggestion(unknown: object, known: Iterable[str]) -> str:
    """A sentence that names the known word nearest to an unknown one, or else lists them all."""
    known = list(known)
    nearest = difflib.get_close_matches(str(unknown), known, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {', '.join(known)}."
