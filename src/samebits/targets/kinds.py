"""The launches that run no formula: products, gathers and scatters."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from samebits.arrays.library import Shape
from samebits.targets.views import Name, View

_ENOUGH_COLUMNS = 256


@dataclasses.dataclass(frozen=True)
class Product:
    """At most one chain for each element of `out`, as `graph.chains` defines it."""

    out: View
    dtype: str
    """The compute dtype."""
    a: View | None = None
    b: View | None = None
    summed: Sequence[Name] = ()
    terms: range = range(0)
    """Which terms it takes, counted in row-major order along the `summed` axes."""
    start: View | None = None
    """The partial sums from which the chains go on. Without it they start at +0."""
    addend: View | None = None
    """What is added after the last term."""
    finishes: bool = True
    """Whether a sum that is zero or subnormal becomes +0. If not, `out` must hold it exactly."""
    skips: bool = False
    """Whether a term whose `a` is zero is left out, even if its `b` is infinite or NaN."""
    needed: int | None = None
    """As in `Launch`."""

    def registers(self, leaf: int) -> list[int]:
        """The registers that it reads or writes. A product has just one leaf."""
        return [view.register for view in self.views if view]

    def written(self, leaf: int) -> list[int]:
        """The register that it writes."""
        return [self.out.register]

    def renumbered(self, new: Mapping[int, int], leaves: Sequence[int]) -> Product:
        """A copy in which each register `r` has become `new[r]`."""
        views = {
            name: view._replace(register=new[view.register])
            for name, view in zip(("a", "b", "out", "start", "addend"), self.views, strict=True)
            if view
        }
        needed = None if self.needed is None else new[self.needed]
        return dataclasses.replace(self, needed=needed, **views)  # type: ignore[arg-type]

    @property
    def views(self) -> Sequence[View | None]:
        """The five views, at the positions `A`, `B`, `OUT`, `START` and `ADDEND`."""
        return self.a, self.b, self.out, self.start, self.addend

    @property
    def groups(self) -> tuple[list[Name], list[Name], list[Name]]:
        """The axes of `out` that count as the batch, as rows and as columns."""
        in_a, in_b = (() if x is None else x.axes for x in (self.a, self.b))
        batch: list[Name] = []
        rows: list[Name] = []
        columns: list[Name] = []
        for name in reversed(list(self.out.axes)):
            is_short = math.prod(map(self.out.length, columns)) < _ENOUGH_COLUMNS
            if name in in_a:
                (batch if name in in_b else rows).insert(0, name)
            else:
                (columns if name in in_b or is_short else rows).insert(0, name)
        return batch, rows, columns

    def layout(self, strides_of: Callable[[int], Shape]) -> Layout:
        """Where the elements lie, given the strides of each register, in elements."""
        views = [(x, strides_of(x.register)) if x else None for x in self.views]

        def merged(names: Sequence[Name]) -> Group:
            found: list[Run] = []
            for name in reversed(names):
                lengths = [x.length(name) for x in self.views if x and name in x.axes] or [1]
                strides = tuple(x[0].stride(name, x[1]) if x else 0 for x in views)
                if found and strides == tuple(found[-1].length * x for x in found[-1].strides):
                    found[-1] = Run(found[-1].length * lengths[0], found[-1].strides)
                elif lengths[0] != 1:
                    found.append(Run(lengths[0], strides))
            return tuple(found) or (Run(1, (0,) * len(views)),)

        offsets = tuple(x[0].offset(x[1]) if x else 0 for x in views)
        return Layout(offsets, *map(merged, (*self.groups, self.summed)))


A, B, OUT, START, ADDEND = VIEWS = range(5)


class Run(NamedTuple):
    """An axis, with its stride in each of a product's views."""

    length: int
    strides: Shape


Group = tuple[Run, ...]
"""Axes that are indexed as one flattened axis, the innermost first."""


class Layout(NamedTuple):
    """Each view's offset, and the product's axes with their strides in each view, in elements."""

    offsets: Shape
    batch: Group
    rows: Group
    columns: Group
    terms: Group


def size_of(group: Group) -> int:
    """The product of the lengths of a group's axes."""
    return math.prod(run.length for run in group)


@dataclasses.dataclass(frozen=True)
class Gather:
    """Copies a row of the table for each index. A negative index gives all bits set: NaN.

    The registers are contiguous, and a row is their last axis. The indices are int32.
    """

    table: int
    indices: int
    rows: int


@dataclasses.dataclass(frozen=True)
class Scatter:
    """The transpose of `Gather`: each row of the table becomes the sum of the rows that name it.

    Those are added in their order, in chains, and finished as in `Product`. A negative index names
    no row.
    """

    table: int
    indices: int
    rows: int
    dtype: str
    """The compute dtype."""
