"""`samebits.vjp`: gradients on any array library, even one that has no autodiff."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from samebits.arrays import dtypes
from samebits.arrays.finding import find_library, library_of
from samebits.arrays.library import Array
from samebits.autodiff.function import function
from samebits.autodiff.tape import Tracked, Use, refuse_nesting
from samebits.graph.value import Value


@function
def add(a: Value, b: Value) -> Value:
    """The sum of two arrays, rounded once."""
    return a + b


def vjp(
    f: Callable[..., Any], /, *arrays: Array, **options: Any
) -> tuple[Any, Callable[[Any], tuple[Array | None, ...]]]:
    """`f(*arrays, **options)`, and a function from its gradient to those of the arrays.

    The gradients have the bits that `torch.autograd` and `jax.grad` give, on NumPy too. An array
    that is not floating-point gets None. `f` is a function of samebits, or calls nothing but those
    and the arrays' `reshape`, `swapaxes`, `T` and `mT`. The gradients of an array that is used
    several times are added from the last use to the first.
    Do not change the arrays or the result before you call the pullback, which may hold them.

    Example:
        >>> import numpy as np, samebits as sb
        >>> y, pullback = sb.vjp(sb.sigmoid, np.zeros(2, np.float32))
        >>> pullback(np.ones_like(y))
        (array([0.25, 0.25], dtype=float32),)
    """
    if Tracked in map(type, arrays):
        refuse_nesting()
    floats = [i for i, x in enumerate(arrays) if _is_float(x)]
    start = Use([], [arrays[i] for i in floats], lambda grads: [])
    given = dict(enumerate(arrays)) | dict(zip(floats, start.tracked(), strict=True))
    returned = f(*given.values(), **options)
    is_tuple = isinstance(returned, tuple)
    ends = list(returned) if is_tuple else [returned]
    if not all(type(x) is Tracked for x in ends):
        raise TypeError(
            f"{getattr(f, '__name__', 'f')} must return what functions of samebits compute from "
            "its floating-point arrays. Pass those to vjp by position."
        )

    if any(x.use.start is not start for x in ends):
        refuse_nesting()

    def pullback(grad: Any) -> tuple[Array | None, ...]:
        if is_tuple and not (isinstance(grad, tuple | list) and len(grad) == len(ends)):
            raise TypeError(f"grad must be a tuple with one array for each of {len(ends)} results.")
        seeds = map(_checked, grad if is_tuple else [grad], (x.array for x in ends))
        found = dict(zip(floats, _pull_back(start, ends, list(seeds)), strict=True))
        return tuple(map(found.get, range(len(arrays))))

    return tuple(x.array for x in ends) if is_tuple else returned.array, pullback


def _is_float(x: Any) -> bool:
    return find_library(x) is not None and dtypes.name_of(x.dtype) in dtypes.FLOATS


def _checked(grad: Any, result: Array) -> Array:
    library, dtype = library_of(result, "The result"), dtypes.name_of(result.dtype)
    if find_library(grad) is None and isinstance(grad, numbers.Real):
        grad = library.from_numpy(np.asarray(grad, dtypes.NUMPY[dtype]), library.device(result))
    if library_of(grad, "grad") is not library or dtypes.name_of(grad.dtype) != dtype:
        raise TypeError(f"grad must be a {dtype} array of {library.name}, as the result is.")
    if tuple(grad.shape) != (shape := tuple(result.shape)):
        raise ValueError(f"grad has shape {tuple(grad.shape)}. Give it the result's, {shape}.")
    return grad


def _pull_back(start: Use, ends: list[Tracked], grads: list[Array]) -> list[Array]:
    waiting: dict[Use, dict[int, Array]] = {start: {}}
    while True:
        for x, grad in zip(ends, grads, strict=True):
            known = waiting.setdefault(x.use, {})
            known[x.position] = add(known[x.position], grad) if x.position in known else grad
        use = max(waiting, key=lambda use: use.time)
        known = waiting.pop(use)
        if use is start:
            zeros = (library_of(x, "").xp.zeros_like for x in start.results)
            return [
                known[i] if i in known else zero(start.results[i]) for i, zero in enumerate(zeros)
            ]
        ends, grads = (
            use.sources,
            list(use.pull_back(list(map(known.get, range(len(use.results)))))),
        )
