"""Running sums, products and the like."""

from __future__ import annotations

from collections.abc import Callable

from samebits.arrays.finding import library_of
from samebits.arrays.library import Array


def scan(combine: Callable[[Array, Array], Array], x: Array, axis: int) -> Array:
    """The inclusive scan of `combine` along an axis, in the order of Hillis and Steele.

    Each round joins an element with the one that lies 1, 2, 4 ... places before it. So a running
    sum depends neither on what follows it nor on zeros that pad the front.
    """
    xp, before = library_of(x, "x").xp, (slice(None),) * (axis % x.ndim)
    for step in (1 << k for k in range(max(0, x.shape[axis] - 1).bit_length())):
        joined = combine(x[*before, :-step, ...], x[*before, step:, ...])
        x = xp.concat([x[*before, :step, ...], joined], axis=axis)
    return x
