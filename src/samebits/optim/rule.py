"""Rules: the maths of an optimizer for one leaf, as a plain Python function."""

from __future__ import annotations

import inspect
import math
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from samebits.arrays import arguments
from samebits.arrays.arguments import Interval
from samebits.arrays.library import Shape
from samebits.graph import tensors
from samebits.graph.value import Value, lift
from samebits.schedules._traced import TracedSchedule
from samebits.targets.program import broadcasts

Formula: TypeAlias = Callable[..., tuple[Value, Mapping[str, Value]]]
RuleForm: TypeAlias = tuple[tuple[str, str, Any], ...]
"""What tracing must know of the hyperparameters: (name, "fixed", value) for one that reaches the
function as it is, (name, "number", None), or (name, "tuple", length)."""

_ALLOWED = (
    " A rule may use + - * / ** @, comparisons, & | ~, abs, samebits.ops, and the methods sum, "
    "mean, norm, max, min, transpose and reshape."
)


class Rule:
    """A formula and the hyperparameters that its signature declares."""

    def __init__(
        self,
        formula: Formula,
        squares: Iterable[str],
        limits: Mapping[str, Sequence[Any]],
        static: Iterable[str] = (),
    ) -> None:
        self.formula, self.name = formula, formula.__name__.strip("_")
        self.squares, self.static = (
            frozenset([names] if isinstance(names, str) else names) for names in (squares, static)
        )
        parameters = list(inspect.signature(formula).parameters.values())[4:]
        self.defaults = {parameter.name: parameter.default for parameter in parameters}
        if "lr" not in self.defaults or any(p.kind > p.KEYWORD_ONLY for p in parameters):
            raise TypeError(
                f"{self.name} must take weight, grad, moments and step, and then its "
                "hyperparameters by name, lr among them."
            )
        for option, names in (("limits", limits), ("static", self.static)):
            for name in set(names) - self.defaults.keys():
                hint = arguments.suggestion(name, self.defaults)
                raise ValueError(
                    f"{option} names {name!r}, which {self.name} does not take. {hint}"
                )
        if "lr" in self.static:
            raise ValueError("static cannot name 'lr', which schedules change. Leave it out.")
        self.limits = {name: Interval(*x) for name, x in {"lr": (0, math.inf), **limits}.items()}

    def check(self, hyperparameters: Mapping[str, Any], moments: str) -> None:
        """Raise for bad hyperparameters that `limits` cannot catch, or an unfit moment storage."""

    def split(self, hyperparameters: Mapping[str, Any]) -> tuple[RuleForm, list[Any]]:
        """Check hyperparameters, and split them into a `RuleForm` and the run-time numbers."""
        form: list[tuple[str, str, Any]] = []
        numbers = []
        for name, default in self.defaults.items():
            value, interval = hyperparameters[name], self.limits.get(name, arguments.FINITE)
            if name in self.static:
                form.append((name, "fixed", _constant(name, value)))
            elif isinstance(default, bool):
                form.append((name, "fixed", arguments.flag(name, value)))
            elif isinstance(default, str) and not isinstance(value, str):
                raise TypeError(f"{name} must be a string, got {value!r}.")
            elif isinstance(default, str):
                form.append((name, "fixed", value))
            elif default is None and (value is None or is_zero(value)):
                form.append((name, "fixed", None))
            elif isinstance(default, tuple):
                if not is_sequence(value) or len(value) != len(default):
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
        self,
        leaf: tensors.Leaf,
        weight: Value,
        grad: Value,
        read: Callable[[str], Value],
        step: Value,
        hyper: Mapping[str, Any],
    ) -> tuple[Value, dict[str, Value]]:
        """The weight's change and the new moments. `read` gives a moment's old value."""
        moments = Moments(read)
        with tensors.tracing(leaf):
            returned = self._call(weight, grad, moments, step, hyper=hyper)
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
            if leaf.has_shape:
                wanted = leaf.slots.get(name or "", leaf.shape)
                self._check_shape(name, leaf.shape_of(value.node), wanted)
        for name in moments.keys() - new.keys():
            hint = arguments.suggestion(name, new) if new else "Return it."
            raise ValueError(f"{self.name} reads the moment {name!r} but never returns it. {hint}")
        return results[None], {name: results[name] for name in new}

    def _call(self, *values: Any, hyper: Mapping[str, Any]) -> Any:
        """Call the formula. An error other than its own ValueError is given the formula's line."""
        try:
            return self.formula(*values, **hyper)
        except (TypeError, AttributeError, ValueError) as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [f for f in frames[1:] if f.filename == frames[1].filename]
            is_value = isinstance(error, ValueError)
            if not own or (is_value and own[-1] is frames[-1]):
                raise
            place = f"{own[-1].filename}, line {own[-1].lineno}"
            raise (ValueError if is_value else TypeError)(
                f"The rule {self.name} cannot be traced at {place}:\n    {own[-1].line}\n"
                f"{str(error).rstrip('.')}.{'' if is_value else _ALLOWED}"
            ) from error

    def _check_shape(self, moment: str | None, shape: Shape, wanted: Shape) -> None:
        if not broadcasts(shape, wanted):
            remedy = f"Read it as moments.shaped({moment!r}, shape)." if moment else "Reshape it."
            raise ValueError(
                f"{self.name} returns {shape} as {moment or 'the change'}, which should be "
                f"{wanted}. {remedy}"
            )


def is_zero(value: Any) -> bool:
    """Whether `value` is Python's 0. An array never counts, since another call may trace it."""
    return isinstance(value, int | float) and not isinstance(value, bool) and value == 0


def is_sequence(value: Any) -> bool:
    """Whether `value` is a tuple, a list, a list of OmegaConf, or an array of one axis."""
    is_listed = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return is_listed or getattr(value, "ndim", None) == 1


def _constant(name: str, value: Any) -> Any:
    """A static hyperparameter as plain data that can be hashed."""
    if value is None or isinstance(value, str | int | float):
        return value
    if is_sequence(value) or getattr(value, "ndim", 0) > 1:
        return tuple(_constant(name, item) for item in value)
    if isinstance(arguments.scalar(name, value), float):
        return value.item()
    raise TypeError(
        f"{name} shapes the step, so it cannot be traced. Pass a Python number; with "
        f"optax.inject_hyperparams, name it in static_args."
    )


class Moments(dict[str, Value]):
    """A leaf's moments by name. Each one that a rule asks for exists."""

    def __init__(self, read: Callable[[str], Value]) -> None:
        self._read = read

    def __missing__(self, name: str) -> Value:
        return self.setdefault(name, self._read(name))

    def shaped(self, name: str, shape: int | Sequence[int]) -> Value:
        """A moment of any shape, such as one for each row. It is kept in the compute dtype."""
        leaf, shape = tensors.current(), np.broadcast_shapes(shape)
        if name in self and leaf.slots.get(name) != shape:
            raise ValueError(f"the moment {name!r} has already been read in another way")
        if not leaf.has_shape:
            raise tensors.NeedsShape
        leaf.slots[name] = shape
        return self[name]


def bind(form: RuleForm, number: Callable[[int], Value]) -> dict[str, Any]:
    """The arguments for tracing: the inverse of `Rule.split`, given the value of each number."""
    hyper, position = {}, 0
    for name, kind, detail in form:
        count = detail if kind == "tuple" else int(kind == "number")
        values = tuple(number(position + i) for i in range(count))
        hyper[name] = detail if kind == "fixed" else values if kind == "tuple" else values[0]
        position += count
    return hyper
