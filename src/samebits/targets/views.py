"""Views: a register's elements along named axes, which may cut, split or overlap its own."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from samebits.arrays.library import Shape

Name: TypeAlias = Any
"""The name of an axis: a letter, or a number for an axis that broadcasts."""
Lengths: TypeAlias = Mapping[Name, int]


class Axis(NamedTuple):
    """An axis of a view. One step along it is `step` steps along the array's axis `source`."""

    length: int
    source: int
    step: int


class View(NamedTuple):
    """A register's elements along named axes.

    `axes` has none of length 1, and the view broadcasts along any axis that is not in it. A view
    that is written must be a slice of the array, although its axes may be split.
    """

    register: int
    starts: Shape
    """Where its first element lies along each axis of the array."""
    axes: Mapping[Name, Axis]

    @staticmethod
    def of(register: int, shape: Shape, names: Iterable[Name]) -> View:
        """A whole array."""
        pairs = enumerate(zip(names, shape, strict=True))
        axes = {name: Axis(n, i, 1) for i, (name, n) in pairs if n != 1}
        return View(register, (0,) * len(shape), axes)

    def length(self, name: Name) -> int:
        """The length of an axis, or 1 if the view broadcasts along it."""
        return self.axes[name].length if name in self.axes else 1

    def split(self, name: Name, parts: Mapping[Name, tuple[int, int]], start: int = 0) -> View:
        """The view with `parts`, each a length and a step, in place of one axis from `start` on."""
        if name not in self.axes:
            return self
        _, source, step = self.axes[name]
        starts = tuple(x + start * step * (i == source) for i, x in enumerate(self.starts))
        new = {k: Axis(n, source, step * each) for k, (n, each) in parts.items() if n != 1}
        pieces = (new if k == name else {k: axis} for k, axis in self.axes.items())
        return View(self.register, starts, {k: x for piece in pieces for k, x in piece.items()})

    def part(self, **spans: range) -> View:
        """The view, sliced to a range along each of some axes."""
        view = self
        for name, span in spans.items():
            view = view.split(name, {name: (len(span), span.step)}, span.start)
        return view

    def without(self, names: Collection[Name]) -> View:
        """The view at index 0 of some axes, which it then lacks."""
        return self._replace(axes={k: x for k, x in self.axes.items() if k not in names})

    def is_within(self, shape: Shape) -> bool:
        """Whether an array of this shape has all the elements."""
        if any(axis.length == 0 for axis in self.axes.values()):
            return True
        low, high = list(self.starts), list(self.starts)
        for length, source, step in self.axes.values():
            (high if step > 0 else low)[source] += (length - 1) * step
        return all(0 <= a <= b < n for a, b, n in zip(low, high, shape, strict=True))

    def offset(self, strides: Shape) -> int:
        """Where its first element lies in an array with these strides."""
        return sum(start * stride for start, stride in zip(self.starts, strides, strict=True))

    def stride(self, name: Name, strides: Shape) -> int:
        """Its stride along an axis, in an array with these strides."""
        return self.axes[name].step * strides[self.axes[name].source] if name in self.axes else 0


class Alias(NamedTuple):
    """The view behind a register that has no memory of its own."""

    view: View
    names: Sequence[Name]
    """The view's axis for each of the register's."""


def row_major(shape: Shape) -> Shape:
    """The strides of a contiguous array, in elements."""
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
