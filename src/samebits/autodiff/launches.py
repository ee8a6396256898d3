"""The launches that run a trace: one for the formula, and more for results that are summed.

The gradient of an array that was broadcast is the sum of its terms, taken in the compute dtype and
rounded once. If the last axis was broadcast, it is summed first, as a row. The other axes are then
summed as `samebits.sum` would sum them. Each sum computes its own terms, unless they depend on
the position in the row, which only the formula's launch knows.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

from samebits.arrays import dtypes
from samebits.arrays.library import Shape
from samebits.autodiff.trace import Port
from samebits.graph.kernel import Kernel, Output
from samebits.graph.node import Level, Node, make, ordered, substitute
from samebits.graph.rounding import cast
from samebits.graph.rows import Rows, in_turn, row_sum
from samebits.graph.value import Value, convert, signed, where
from samebits.targets.program import Program, Spec


def program_for(
    specs: Sequence[Spec],
    arrays: Sequence[Port],
    numbers: Sequence[Port],
    results: Sequence[tuple[Port, Shape]],
    rows: Rows,
    overwrites: bool = False,
) -> Program:
    """The program that computes some results from arrays of these specs, and numbers."""
    builder = _Builder(Program(specs), rows)
    loaded = {port.node: builder.load(i, port).node for i, port in enumerate(arrays)}
    for i, port in enumerate(numbers):
        loaded[port.node] = builder.read(
            builder.program.number(i, port.node.dtype), Level.SHARED
        ).node
    values = map(Value, substitute([port.node for port, _ in results], loaded))
    for i, (value, (port, shape)) in enumerate(zip(values, results, strict=True)):
        like = next((k for k, spec in enumerate(specs) if spec.shape == shape), 0)
        register = 0 if overwrites else builder.program.result(Spec(port.dtype, shape), like, i)
        builder.store(value, port.level, register)
    return builder.finish()


def widened(x: Value, wide: str) -> Value:
    """A stored value as a formula gets it. A uint32 or uint64 saturates at the signed maximum."""
    if x.dtype in dtypes.FLOATS:
        return cast(x, wide)
    if x.dtype in ("uint32", "uint64"):
        x = where(signed(x) < 0, 2 ** (8 * dtypes.itemsize(x.dtype) - 1) - 1, signed(x))
    return x if x.dtype == "bool" else convert(signed(x), wide)


class _Builder:
    """Collects the outputs of each launch. A slot is named by the number of its register."""

    def __init__(self, program: Program, rows: Rows) -> None:
        self.program, self.rows = program, rows
        self._launches: dict[tuple[int, Rows], list[Output]] = collections.defaultdict(list)
        """The outputs by (turn, rows). Launches run by turn, and the formula's turn is 0."""
        self._kept: dict[Node, Node] = {}

    def read(self, register: int, level: Level) -> Value:
        return Value(make("input", self.program.specs[register].dtype, (), str(register), level))

    def _write(self, turn: int, rows: Rows, register: int, x: Value, level: Level) -> None:
        x = cast(x, self.program.specs[register].dtype)
        self._launches[turn, rows].append(Output(str(register), level, x.node))

    def load(self, register: int, port: Port) -> Value:
        spec, level = self.program.specs[register], port.level
        whole = self.rows.count * (self.rows.length if level is Level.ELEMENT else 1)
        if spec.shape == () or spec.size == 1 != whole:
            level = Level.SHARED
        elif level is Level.GROUP and spec.size != whole:  # The values of rows must be packed.
            shape, x = self.rows.without_axes, self.read(register, Level.ELEMENT)
            register = self.program.temporary(spec.dtype, shape)
            self._write(-1, Rows(shape, ()), register, x, Level.ELEMENT)
        return widened(self.read(register, level), port.node.dtype)

    def store(self, x: Value, level: Level, register: int) -> None:
        shape, axes = self.rows
        whole = shape if level is Level.ELEMENT else self.rows.without_axes
        own = self.program.specs[register].shape
        padded = (1,) * (len(whole) - len(own)) + own
        summed = tuple(i for i, n in enumerate(whole) if n != padded[i])
        if level is Level.ELEMENT and axes == summed[-1:] == (len(shape) - 1,):
            x, level, whole, summed = row_sum(x), Level.GROUP, shape[:-1], summed[:-1]
        if not summed:
            self._write(0, self.rows, register, x, level)
            return
        if level is Level.ELEMENT and all(node.op != "index" for node in ordered([x.node])):
            x = self._without_reductions(x)
        else:
            terms = self.program.temporary(x.dtype, whole)
            self._write(0, self.rows, terms, x, level)
            x = self.read(terms, Level.ELEMENT)
        *first, last = in_turn(Rows(whole, summed))
        for rows in first:
            partial = self.program.temporary(x.dtype, rows.without_axes)
            self._write(1, rows, partial, row_sum(x), Level.GROUP)
            x = self.read(partial, Level.ELEMENT)
        self._write(2, last, register, row_sum(x), Level.GROUP)

    def _without_reductions(self, x: Value) -> Value:
        """`x` for a launch along other axes: it reads per-row values that turn 0 has stored."""
        for node in ordered([x.node], stop=lambda node: node.level < Level.ELEMENT):
            if node.level is Level.GROUP and node not in self._kept:
                register = self.program.temporary(node.dtype, self.rows.with_ones)
                self._write(0, self.rows, register, Value(node), Level.GROUP)
                self._kept[node] = self.read(register, Level.ELEMENT).node
        return Value(*substitute([x.node], self._kept))

    def finish(self) -> Program:
        slots = {str(register): register for register in range(len(self.program.specs))}
        for (_, rows), outputs in sorted(self._launches.items()):
            kernel = Kernel(tuple(outputs))
            if self._has_no_use_for(rows, kernel):
                self.program.launch(kernel, slots)
            else:
                self.program.launch(Kernel(kernel.outputs, over_rows=True), slots, rows=rows)
        return self.program

    def _has_no_use_for(self, rows: Rows, kernel: Kernel) -> bool:
        """Whether a kernel works element by element on arrays of one shape, in any layout."""
        slots = [node.attr for node in kernel.streams] + [x.slot for x in kernel.outputs]
        return (
            not kernel.is_positional
            and all(output.level is Level.ELEMENT for output in kernel.outputs)
            and all(self.program.specs[int(slot)].shape == rows.shape for slot in slots)
        )
