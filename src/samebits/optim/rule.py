"""Rules: the maths of an optimizer for one element, as a plain Python function."""

from __future__ import annotations

import inspect
import math
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from samebits.arrays import arguments
from samebits.arrays.arguments import Interval
from samebits.graph.value import Value, lift
from samebits.schedules._traced import TracedSchedule

Formula: TypeAlias = Callable[..., tuple[Value, Mapping[str, Value]]]
RuleForm: TypeAlias = tuple[tuple[str, str, Any], ...]
"""What tracing must know of the hyperparameters: (name, "fixed", value) for one that reaches the
function as it is, (name, "number", None), or (name, "tuple", length)."""


class Rule:
    """A formula and the hyperparameters that its signature declares."""

    def __init__(
        self,
        formula: Formula,
        squares: Iterable[str],
        limits: Mapping[str, tuple[float, float]],
    ) -> None:
        self.formula, self.name = formula, formula.__name__.strip("_")
        self.squares = frozenset([squares] if isinstance(squares, str) else squares)
        parameters = list(inspect.signature(formula).parameters.values())[4:]
        self.defaults = {parameter.name: parameter.default for parameter in parameters}
        if "lr" not in self.defaults or any(p.kind > p.KEYWORD_ONLY for p in parameters):
            raise TypeError(
                f"{self.name} must take weight, grad, moments and step, and then its "
                "hyperparameters by name, lr among them."
            )
        for name in limits.keys() - self.defaults.keys():
            hint = arguments.suggestion(name, self.defaults)
            raise ValueError(f"limits names {name!r}, which {self.name} does not take. {hint}")
        self.limits = {name: Interval(*x) for name, x in {"lr": (0, math.inf), **limits}.items()}

    def check_storage(self, hyperparameters: Mapping[str, Any], moments: str) -> None:
        """Raise if the rule cannot work with moments kept so."""

    def split(self, hyperparameters: Mapping[str, Any]) -> tuple[RuleForm, list[Any]]:
        """Check hyperparameters, and part what shapes the graph from the numbers that feed it."""
        form: list[tuple[str, str, Any]] = []
        numbers = []
        for name, default in self.defaults.items():
            value, interval = hyperparameters[name], self.limits.get(name, arguments.FINITE)
            if isinstance(default, bool):
                form.append((name, "fixed", arguments.flag(name, value)))
            elif isinstance(default, str) and not isinstance(value, str):
                raise TypeError(f"{name} must be a string, got {value!r}.")
            elif isinstance(default, str):
                form.append((name, "fixed", value))
            elif default is None and (value is None or is_zero(value)):
                form.append((name, "fixed", None))
            elif isinstance(default, tuple):
                if not _is_sequence(value) or len(value) != len(default):
                    raise TypeError(f"{name} must be {len(default)} numbers, got {value!r}.")
                form.append((name, "tuple", len(value)))
                for i, item in enumerate(value):
                    numbers.append(arguments.hyperparameter(f"{name}[{i}]", item, interval))
            else:
                form.append((name, "number", None))
                is_rate = name == "lr" and isinstance(value, TracedSchedule)
                numbers.append(
                    value if is_rate else arguments.hyperparameter(name, value, interval)
                )
        return tuple(form), numbers

    def trace(
        self, weight: Value, grad: Value, read: Callable[[str], Value], step: Value, **hyper: Any
    ) -> tuple[Value, dict[str, Value]]:
        """The weight's change and the new moments. `read` gives a moment's old value."""
        moments = _Moments(read)
        try:
            returned = self.formula(weight, grad, moments, step, **hyper)
        except (TypeError, AttributeError) as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [f for f in frames[1:] if f.filename == frames[1].filename]
            if not own:
                raise
            place = f"{own[-1].filename}, line {own[-1].lineno}"
            raise TypeError(
                f"The rule {self.name} cannot be traced at {place}:\n    {own[-1].line}\n"
                f"{error}. A rule may use + - * / **, comparisons, & | ~, abs and samebits.ops."
            ) from error
        match returned:
            case (change, Mapping() as new):
                results = dict(
                    zip([None, *new], lift(weight, change, *new.values())[1:], strict=True)
                )
            case _:
                raise TypeError(f"{self.name} must return the change and a dict of new moments.")
        for name, value in results.items():
            if value.dtype != weight.dtype:
                raise TypeError(f"{self.name} returns a {value.dtype} as {name or 'the change'}.")
        for name in moments.keys() - new.keys():
            hint = arguments.suggestion(name, new) if new else "Return it."
            raise ValueError(f"{self.name} reads the moment {name!r} but never returns it. {hint}")
        return results[None], {name: results[name] for name in new}


def is_zero(value: Any) -> bool:
    """Whether `value` is Python's 0. An array never counts, since another call may trace it."""
    return isinstance(value, int | float) and not isinstance(value, bool) and value == 0


def _is_sequence(value: Any) -> bool:
    """Whether it is a tuple, a list, a configuration's list, or an array of one axis."""
    is_listed = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return is_listed or getattr(value, "ndim", None) == 1


class _Moments(dict[str, Value]):
    """A leaf's moments by name. Each one that a rule asks for exists."""

    def __init__(self, read: Callable[[str], Value]) -> None:
        self._read = read

    def __missing__(self, name: str) -> Value:
        return self.setdefault(name, self._read(name))


def bind(form: RuleForm, number: Callable[[int], Value]) -> dict[str, Any]:
    """The arguments for tracing: the inverse of `Rule.split`, given the value of each number."""
    hyper, position = {}, 0
    for name, kind, detail in form:
        count = detail if kind == "tuple" else int(kind == "number")
        values = tuple(number(position + i) for i in range(count))
        hyper[name] = detail if kind == "fixed" else values if kind == "tuple" else values[0]
        position += count
    return hyper
