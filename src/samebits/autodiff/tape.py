"""The tape of `samebits.vjp`: wrappers that stand in for arrays and record each use."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from samebits.arrays.finding import library_of
from samebits.arrays.library import Array, Shape
from samebits.autodiff.call import Call
from samebits.autodiff.calling import runner

_COMPARISONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge
_clock = itertools.count()


@dataclasses.dataclass(eq=False)
class Use:
    """One use of tracked arrays."""

    sources: list[Tracked]
    results: Sequence[Array]
    pull_back: Callable[[list[Array | None]], Sequence[Array]]
    """Maps the results' gradients, with None for an unused result, to the sources' gradients."""
    time: int = dataclasses.field(default_factory=_clock.__next__)

    def __post_init__(self) -> None:
        self.start: Use = self.sources[0].use.start if self.sources else self
        """The first use on this tape, whose results are the arguments of its `vjp`."""
        if any(x.use.start is not self.start for x in self.sources):
            refuse_nesting()

    def tracked(self) -> list[Tracked]:
        """The results, for the formula to go on with."""
        return [Tracked(self, i) for i in range(len(self.results))]


def refuse_nesting() -> NoReturn:
    """An inner `vjp` would hide from the outer one how its result came about."""
    raise TypeError("samebits.vjp cannot nest. For higher derivatives, use torch or JAX.")


def _comparison(compare: Callable[[Any, Any], Array]) -> Callable[[Tracked, Any], Array]:
    return lambda x, other: compare(x.array, untracked(other))


class Tracked:
    """An array whose gradient is wanted. Our functions take it, as do comparisons and reshapes."""

    __array_ufunc__ = None

    def __init__(self, use: Use, position: int) -> None:
        self.use, self.position, self.array = use, position, use.results[position]
        self.shape, self.dtype = tuple(self.array.shape), self.array.dtype
        self.ndim = len(self.shape)

    def reshape(self, *shape: Any) -> Tracked:
        """The array's own `reshape`."""
        return _moved(self, lambda x: x.reshape(*shape), lambda grad: grad.reshape(self.shape))

    def swapaxes(self, first: int, second: int, /) -> Tracked:
        """The array's own `swapaxes`."""
        swap = operator.methodcaller("swapaxes", first, second)
        return _moved(self, swap, swap)

    @property
    def T(self) -> Tracked:
        """The axes in reverse."""
        return _moved(self, lambda x: x.T, lambda grad: grad.T)

    @property
    def mT(self) -> Tracked:
        """The last two axes swapped."""
        return self.swapaxes(-1, -2)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "samebits.vjp follows only the functions of samebits, reshape, swapaxes, T and mT. "
            "Write this operation with samebits.function, or use the autodiff of torch or JAX."
        )

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_comparison, _COMPARISONS)
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __pow__ = _refuse
    __truediv__ = __rtruediv__ = __matmul__ = __getitem__ = __array__ = __bool__ = _refuse


def untracked(x: Any) -> Any:
    """The array that something stands for."""
    return x.array if type(x) is Tracked else x


def reshape(x: Any, shape: Shape) -> Any:
    """An array, tracked or not, in another shape."""
    if type(x) is not Tracked:
        return (
            x.reshape(shape) if hasattr(x, "reshape") else library_of(x, "x").xp.reshape(x, shape)
        )
    return _moved(x, lambda array: reshape(array, shape), lambda grad: reshape(grad, x.shape))


def _moved(x: Tracked, move: Callable[[Array], Array], undo: Callable[[Array], Array]) -> Tracked:
    """Moving elements changes no bit, so the library may do it."""
    return Use([x], [move(x.array)], lambda grads: [undo(grads[0])]).tracked()[0]


def record(call: Call, given: Sequence[Any], operands: Sequence[Any]) -> list[Tracked]:
    """Run a call and put it on the tape. `given` are its arrays, and `operands` are untracked."""
    wanted = tuple(i for i, x in enumerate(given) if type(x) is Tracked)
    run = runner(library_of(operands[0], call.label(0)))
    results = run(call.with_hints, operands)
    pullback, known = call.with_hints.pullback(wanted), [*operands, *results]
    kept = [known[i] for i in pullback.trace.saved]

    pull_back = functools.partial(pullback.pull_back, run, saved=kept)
    return Use([given[i] for i in wanted], results[: len(call.results)], pull_back).tracked()
