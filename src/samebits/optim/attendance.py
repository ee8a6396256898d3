"""Lets one plan serve every pattern of missing gradients, such as experts and LayerDrop bring.

The first few patterns get plans of their own, which never look at a frozen leaf. After those, one
plan covers all leaves that have had a gradient. A leaf that has none gets a blank in its place, and
a number of the call tells the kernels to pass it by.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import TypeAlias

from samebits.arrays.library import Array, Library, Shape

Pattern: TypeAlias = tuple[bool, ...]
"""For each leaf, whether it has a gradient."""

_OWN_PLANS = 4


class Attendance:
    """What is known of the gradients of some leaves. It decides the cost of a step, and no bit."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start again."""
        self._patterns: set[Pattern] = set()
        self._last: Sequence[bool] = ()
        self._layouts: dict[int, tuple[Shape, Hashable]] = {}

    def note(self, library: Library, pattern: Pattern, grads: Sequence[Array | None]) -> None:
        """Learn from gradients that have been checked."""
        if pattern == self._last:
            return
        arrives = map(operator.gt, pattern, self._last) if self._last else pattern
        for i, grad in itertools.compress(enumerate(grads), arrives):
            self._layouts[i] = grad.shape, library.layout(grad)  # type: ignore[union-attr]
        self._last = pattern
        if len(self._patterns) < _OWN_PLANS:
            self._patterns.add(pattern)

    def blanks(
        self, library: Library, pattern: Pattern, weights: Sequence[Array], states: Sequence[object]
    ) -> dict[int, Array] | None:
        """The blanks by leaf, or None if this pattern has a plan of its own."""
        if pattern in self._patterns or len(self._patterns) < _OWN_PLANS:
            return None
        made: dict[Hashable, Array] = {}
        blanks = {}
        for i in itertools.compress(range(len(pattern)), map(operator.not_, pattern)):
            known = self._layouts.get(i)
            if known and states[i] and known[0] == weights[i].shape:
                if known not in made:
                    made[known] = library.blank(known[1], weights[i])
                blanks[i] = made[known]
        return blanks


@functools.lru_cache(maxsize=256)
def attendance(*key: Hashable) -> Attendance:
    """The record for the steps that share a key. Optimizers are values, and so cannot keep it."""
    return Attendance()
