"""Lets one plan serve every pattern of missing gradients, as under LayerDrop or with experts.

A pattern says which leaves have a gradient. The first few patterns get plans of their own, which
never look at a frozen leaf. Later ones share one plan, the cover, for all leaves that have ever had
a gradient. Where such a leaf has none in a call, a blank (a dummy array) takes the gradient's
place, and one of the call's numbers tells the kernels to skip the leaf.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import TypeAlias

from samebits.arrays.library import Array, Library, Shape

Presence: TypeAlias = tuple[bool, ...]
"""For each leaf, whether it has a gradient."""

_OWN_PLANS = 4
_RECENT = 32


@dataclasses.dataclass(frozen=True, eq=False)
class _GradLayout:
    """A gradient's shape, dtype and strides. Leaves with the same layout share one blank."""

    shape: Shape
    rest: Hashable


_layout = functools.lru_cache(maxsize=1024)(_GradLayout)


class Attendance:
    """The patterns and gradient layouts seen so far. They affect a step's speed, never its bits."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start again."""
        self._first: set[Presence] = set()
        self._recent: collections.deque[Presence] = collections.deque(maxlen=_RECENT)
        self._layouts: dict[int, _GradLayout] = {}
        self._plan: object = None
        self._covered: Sequence[bool] = ()
        self._spent = 0
        """The leaves in all single-pattern plans that were needed since the cover last grew."""

    def blanks(
        self,
        library: Library,
        pattern: Presence,
        weights: Sequence[Array],
        states: Sequence[object],
        in_place: bool,
    ) -> dict[int, Array] | None:
        """The blanks by leaf, or None if this pattern is to have a plan of its own."""
        if pattern in self._first or len(self._first) < _OWN_PLANS:
            return None
        if not in_place and pattern in self._recent:  # Skipping a leaf would mean copying it.
            return None
        if not self._covers(pattern):
            return None
        absent = itertools.compress(itertools.count(), map(operator.gt, self._covered, pattern))
        known = self._layouts  # Another thread may forget them at any time.
        layouts = {i: known[i] for i in absent if states[i] and i in known}
        made = {
            layout: library.blank(layout.rest, weights[i])
            for layout, i in dict(zip(layouts.values(), layouts, strict=True)).items()
            if layout.shape == weights[i].shape
        }
        return {i: made[layout] for i, layout in layouts.items() if layout in made}

    def _covers(self, pattern: Presence) -> bool:
        """Whether the cover has every leaf with a gradient in `pattern`.

        The cover grows only once single-pattern plans have cost as much as planning it again.
        """
        if self._covered and not any(map(operator.gt, pattern, self._covered)):
            return True
        self._spent += sum(pattern)
        if self._spent >= len(self._layouts):
            self._covered, self._spent = [i in self._layouts for i in range(len(pattern))], 0
            return not any(map(operator.gt, pattern, self._covered))
        return False

    def note(
        self, library: Library, pattern: Presence, grads: Sequence[Array], plan: object
    ) -> None:
        """Record the pattern of checked gradients, and their layouts if `plan` has changed."""
        if plan is not self._plan:
            for i, grad in itertools.compress(enumerate(grads), pattern):
                self._layouts[i] = _layout(grad.shape, library.layout(grad))
            self._plan = plan
        self._recent.append(pattern)
        if len(self._first) < _OWN_PLANS:
            self._first.add(pattern)


@functools.lru_cache(maxsize=256)
def attendance(*key: Hashable) -> Attendance:
    """The `Attendance` of all steps with this key. An optimizer is immutable and cannot hold it."""
    return Attendance()
