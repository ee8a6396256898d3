"""Lets one plan serve every pattern of missing gradients, such as experts and LayerDrop bring.

The first few patterns get plans of their own, which never look at a frozen leaf. After those, one
plan covers the leaves that have had a gradient. A leaf that has none gets a blank in its place, and
a number of the call tells the kernels to pass it by.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import TypeAlias

from samebits.arrays.library import Array, Library, Shape

Pattern: TypeAlias = tuple[bool, ...]
"""For each leaf, whether it has a gradient."""

_OWN_PLANS = 4
_RECENT = 32


class Attendance:
    """What is known of the gradients of some leaves. It decides the cost of a step, and no bit."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start again."""
        self._first: set[Pattern] = set()
        self._recent: collections.deque[Pattern] = collections.deque(maxlen=_RECENT)
        self._layouts: dict[int, tuple[Shape, Hashable]] = {}
        self._covered: Sequence[bool] = ()
        self._spent = 0
        """How many leaves have been planned for one pattern alone since the cover last grew."""

    def blanks(
        self,
        library: Library,
        pattern: Pattern,
        weights: Sequence[Array],
        states: Sequence[object],
        in_place: bool,
    ) -> dict[int, Array] | None:
        """The blanks by leaf, or None if this pattern is to have a plan of its own."""
        if pattern in self._first or len(self._first) < _OWN_PLANS:
            return None
        if not in_place and pattern in self._recent:  # Passing a leaf by would mean copying it.
            return None
        if not self._covers(pattern):
            return None
        made: dict[Hashable, Array] = {}
        blanks = {}
        for i in itertools.compress(itertools.count(), map(operator.gt, self._covered, pattern)):
            known = self._layouts[i]
            if states[i] and known[0] == weights[i].shape:
                if known not in made:
                    made[known] = library.blank(known[1], weights[i])
                blanks[i] = made[known]
        return blanks

    def _covers(self, pattern: Pattern) -> bool:
        """The cover takes in newcomers only once small plans have cost as much as a large one."""
        if self._covered and not any(map(operator.gt, pattern, self._covered)):
            return True
        self._spent += sum(pattern)
        if self._spent >= len(self._layouts):
            self._covered, self._spent = [i in self._layouts for i in range(len(pattern))], 0
            return not any(map(operator.gt, pattern, self._covered))
        return False

    def note(self, library: Library, pattern: Pattern, grads: Sequence[Array | None]) -> None:
        """Learn from gradients that have been checked."""
        last = self._recent[-1] if self._recent else None
        if pattern == last:
            return
        arrives = map(operator.gt, pattern, last) if last else pattern
        for i, grad in itertools.compress(enumerate(grads), arrives):
            self._layouts[i] = grad.shape, library.layout(grad)  # type: ignore[union-attr]
        self._recent.append(pattern)
        if len(self._first) < _OWN_PLANS:
            self._first.add(pattern)


@functools.lru_cache(maxsize=256)
def attendance(*key: Hashable) -> Attendance:
    """The record for the steps that share a key. Optimizers are values, and so cannot keep it."""
    return Attendance()
