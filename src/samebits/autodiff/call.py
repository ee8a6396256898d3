"""Calls: traces with the shapes that they run on, and how derivatives and batches change those."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from samebits.arrays.caches import cached_property
from samebits.arrays.library import Array, Shape, surely
from samebits.autodiff.trace import Port, Trace
from samebits.graph.node import Level
from samebits.graph.rows import Rows
from samebits.targets import dispatch
from samebits.targets.program import Program, Spec
from samebits.targets.target import Task


@dataclasses.dataclass(frozen=True)
class Call(Task):
    """What the torch op and the JAX primitive compute. Lengths may be symbolic."""

    trace: Trace
    rows: Rows
    """The shape that all operands broadcast to, and the axes that the trace reduces."""
    operands: tuple[Shape | None, ...]
    """The shape of each operand, or None for a number."""
    results: tuple[Shape, ...]
    compiled: bool
    hinted: bool = False
    """Whether it returns the trace's hints after its results."""
    overwrites: bool = False
    """Whether its one result takes the place of its first operand."""

    @staticmethod
    def of(
        trace: Trace, axes: tuple[int, ...], operands: tuple[Shape | None, ...], compiled: bool
    ) -> Call:
        """The call whose results are not summed to a smaller shape. `axes` are negative."""
        shape: list[int] = []
        for port, own in zip(trace.operands, operands, strict=True):
            lengths = list(reversed(own or ()))[len(port.axes) :]
            for axis in sorted(axes, reverse=True) if port.level is Level.GROUP else ():
                lengths += [1] * (~axis - len(lengths))
                lengths.insert(~axis, 1)
            if any(
                surely(a != b) and surely(a != 1) and surely(b != 1)
                for a, b in zip(shape, lengths, strict=False)
            ):
                raise ValueError(
                    f"{port.name} has shape {own}, which does not broadcast with "
                    f"{tuple(reversed(shape))}, {'the batch axes' if port.axes else 'that'} of the "
                    "arrays before it."
                )
            both = [b if surely(a == 1) else a for a, b in zip(shape, lengths, strict=False)]
            shape = both + shape[len(both) :] + lengths[len(both) :]
        rows = Rows(tuple(reversed(shape)), tuple(sorted(axis + len(shape) for axis in axes)))
        last = trace.function.last_axes(trace, operands)
        results = tuple(_leading(rows, port) + last for port in trace.results)
        return Call(trace, rows, operands, results, compiled)

    @cached_property
    def with_hints(self) -> Call:
        """The same call, also returning the hints that a gradient will need."""
        return dataclasses.replace(self, hinted=True)

    @cached_property
    def in_place(self) -> Call:
        """The same call, writing its result into its first operand."""
        return dataclasses.replace(self, overwrites=True)

    @cached_property
    def returned(self) -> list[tuple[Port, Shape]]:
        """The results, and any hints."""
        found = list(zip(self.trace.results, self.results, strict=True))
        for port in self.trace.hints if self.hinted else ():
            leading = self.rows.without_axes
            found.append((port, leading + self.results[0][len(leading) :][: len(port.axes)]))
        return found

    def pullback(self, wanted: tuple[int, ...]) -> Call:
        """The call for the `wanted` operands' gradients. Its `trace.saved` lists what it reads."""
        if wanted not in self._pullbacks:
            trace = self.trace.following(("pullback", wanted, self.hinted))
            known = [*self.operands, *(shape for _, shape in self.returned)]
            operands = (*self.results, *(known[i] for i in trace.saved))
            results = tuple(self.operands[i] or () for i in wanted)
            self._pullbacks[wanted] = Call(trace, self.rows, operands, results, self.compiled)
        return self._pullbacks[wanted]

    @cached_property
    def _pullbacks(self) -> dict[tuple[int, ...], Call]:
        return {}

    @cached_property
    def transposed(self) -> Call:
        """The transpose: the forward-mode call of a pullback, or the pullback of such a call."""
        count = self.trace.linear
        operands = (*self.results, *self.operands[count:])
        results = tuple(shape or () for shape in self.operands[:count])
        return Call(
            self.trace.following(("transposed",)), self.rows, operands, results, self.compiled
        )

    def pull_back(
        self, run: Any, grads: Sequence[Array | None], saved: Sequence[Any]
    ) -> list[Array]:
        """The results of a pullback, by `run(call, operands)`. An unused result's grad is None."""
        call, present = self, tuple(i for i, grad in enumerate(grads) if grad is not None)
        if len(present) < len(grads):
            shapes = (*(self.operands[i] for i in present), *self.operands[len(grads) :])
            trace = self.trace.following(("only", present))
            call = dataclasses.replace(self, trace=trace, operands=shapes)
        return list(run(call, [*(grads[i] for i in present), *saved])[: len(self.results)])

    def over_batch(
        self, xp: Any, run: Any, operands: Sequence[Any], axes: Sequence[int | None]
    ) -> list[Array]:
        """The results for a batch, along their first axis, from one `run(call, operands)`.

        `axes` tells along which axis each operand holds the batch, if it does.
        """
        size = next(
            x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None
        )

        def batched(port: Port, shape: Shape | None) -> Shape:
            own = shape or ()
            return (size, *[1] * (len(_leading(self.rows, port)) + len(port.axes) - len(own)), *own)

        given, shapes = list(operands), list(self.operands)
        for i, axis in enumerate(axes):
            if axis is not None:
                shapes[i] = batched(self.trace.operands[i], shapes[i])
                order = axis, *(k for k in range(given[i].ndim) if k != axis)
                given[i] = xp.reshape(xp.permute_dims(given[i], order), shapes[i])
        rows = Rows((size, *self.rows.shape), tuple(axis + 1 for axis in self.rows.axes))
        results = tuple(map(batched, self.trace.results, self.results))
        call = dataclasses.replace(self, rows=rows, operands=tuple(shapes), results=results)
        pairs = zip(run(call, given), self.returned, strict=True)
        return [xp.reshape(x, (size, *shape)) for x, (_, shape) in pairs]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.trace, self.rows, self.operands, self.results, self.hinted))

    def run(self, operands: Sequence[Any]) -> Sequence[Array]:
        """The results, unseen by any autodiff."""
        arrays, numbers = self._positions
        given = [operands[i] for i in arrays], [operands[i] for i in numbers]
        return dispatch.run(self, *given, compiled=self.compiled, in_place=self.overwrites)[1]

    @cached_property
    def _positions(self) -> tuple[list[int], list[int]]:
        arrays = [i for i, shape in enumerate(self.operands) if shape is not None]
        return arrays, [i for i, shape in enumerate(self.operands) if shape is None]

    @property
    def ports(self) -> tuple[list[Port], list[Port]]:
        """The operands that are arrays, and those that are numbers."""
        arrays, numbers = ([self.trace.operands[i] for i in some] for some in self._positions)
        return arrays, numbers

    def label(self, argument: int) -> str:
        return self.ports[0][argument].name

    def build(self, specs: Sequence[Spec]) -> Program:
        self.trace.require_sound()
        return self.trace.function.program(self, specs)  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return self.trace.function.__name__ + "'" * len(self.trace.steps)  # type: ignore[no-any-return]


def _leading(rows: Rows, port: Port) -> Shape:
    """The axes that a port has, or broadcasts to, before any of its own."""
    return rows.shape if port.level is Level.ELEMENT else rows.without_axes
