"""`samebits.rule`, which turns a formula into an optimizer."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, overload

from samebits.optim import settings
from samebits.optim.optimizer import Optimizer
from samebits.optim.rule import Formula, Rule


class Factory(Rule):
    """A rule that, called with hyperparameters and options, makes an `Optimizer`."""

    def __init__(
        self,
        formula: Formula,
        squares: Iterable[str],
        limits: Mapping[str, Sequence[Any]],
        static: Iterable[str],
    ) -> None:
        super().__init__(formula, squares, limits, static)
        for name in self.defaults.keys() & {*settings.DEFAULTS, "options"}:
            raise TypeError(f"{self.name} takes {name!r}, an option of every optimizer. Rename it.")
        functools.update_wrapper(self, formula)
        self.__signature__ = inspect.Signature(
            [
                *list(inspect.signature(formula).parameters.values())[4:],
                inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD),
            ]
        )

    def bind(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The arguments of a call, by name."""
        given = self.__signature__.bind(*args, **kwargs).arguments
        return {**given.pop("options", {}), **given}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Optimizer:
        return Optimizer(self, self.bind(*args, **kwargs))

    def __reduce__(self) -> str:
        return self.formula.__qualname__  # Pickled by name, as the function would be.


@overload
def rule(formula: Formula, /) -> Factory: ...
@overload
def rule(
    *,
    squares: Iterable[str] = (),
    limits: Mapping[str, Sequence[Any]] | None = None,
    static: Iterable[str] = (),
) -> Callable[[Formula], Factory]: ...
def rule(
    formula: Formula | None = None,
    /,
    *,
    squares: Iterable[str] = (),
    limits: Mapping[str, Sequence[Any]] | None = None,
    static: Iterable[str] = (),
) -> Factory | Callable[[Formula], Factory]:
    """Make an optimizer from a function that gives the maths for one leaf.

    The function takes `weight, grad, moments, step`, then its hyperparameters, `lr` among them.
    It returns the weight's change, weight decay included, and a dict of the new moments. All
    values are in the compute dtype. `moments[name]` starts at zero, and `step` at 1.
    The methods of `samebits.ops.Value` see the whole tensor, and `moments.shaped(name, shape)` is a
    moment whose shape differs from the weight's.

    A hyperparameter whose default is a bool or a string reaches the function as it is, and Python
    may branch on it. One whose default is None is an optional term: None and Python's 0 both reach
    the function as None. All others are traced values, or tuples of them, which can change without
    a new compilation.

    Args:
        formula: The function.
        squares: The moments that are never negative.
        limits: For a hyperparameter, `(low, high)` such that `low <= value < high`. Without an
            entry any finite number is accepted, and for `lr` any that is not negative.
        static: More hyperparameters that reach the function as they are, such as a loop's length.

    Example:
        >>> import samebits as sb
        >>> @sb.rule(limits={"beta": (0, 1)})
        ... def signum(weight, grad, moments, step, lr=1e-3, beta=0.9):
        ...     average = beta * moments["average"] + (1 - beta) * grad
        ...     return -lr * sb.ops.sign(average), {"average": average}
        >>> signum(lr=0.5, weights="stochastic")
        signum(lr=0.5, beta=0.9, weights='stochastic')
    """
    decorate = functools.partial(Factory, squares=squares, limits=limits or {}, static=static)
    return decorate if formula is None else decorate(formula)
