"""The launches of a rule that sees a whole tensor.

Sums and products come first, and write only scratch arrays. Then one kernel updates the weight, as
for any other rule, and last the moments of `moments.shaped` are stored. Each launch recomputes the
elementwise values that it needs, unless a product or a sum has to read them from memory.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from samebits.arrays import dtypes
from samebits.arrays.library import Shape
from samebits.graph import rows
from samebits.graph.kernel import Kernel, Output, Tracer
from samebits.graph.node import Level, Node, make, ordered, substitute
from samebits.graph.rounding import cast
from samebits.graph.rows import Rows
from samebits.graph.value import Value
from samebits.optim.update import Update
from samebits.targets.building import Sum, copy
from samebits.targets.program import Program, Spec
from samebits.targets.views import Name, View

_REDUCTIONS = {"sum": rows.row_sum, "max": rows.largest, "min": rows.smallest}
_INDEX = Tracer.index().node


@functools.lru_cache(maxsize=256)
def program_for(update: Update, slots: tuple[tuple[str, Spec], ...]) -> Program:
    """The step of one leaf, on an argument for each of these slots."""
    return _Planner(update, dict(slots)).finish()


class _Planner:
    """Builds the program. Until `_launch`, a scratch's or constant's slot is `str(register)`."""

    def __init__(self, update: Update, slots: dict[str, Spec]) -> None:
        self._kernel, self._leaf = update.kernel, update.leaf
        self._program = Program(list(slots.values()))
        self._registers = {slot: i for i, slot in enumerate(slots)}
        self._stored: dict[Node, int] = {}
        """The values that are in memory, with their registers."""

    def finish(self) -> Program:
        kernel, launches, small = self._kernel, self._program.launches, self._leaf.slots
        needed = None
        if kernel.guard:
            needed = self._scratch("bool", ())
            self._launch([Output(str(needed), Level.LEAF, kernel.guard)])
        first = len(launches)
        self._store_wholes()
        moments = {x.slot: x.node for x in kernel.outputs if x.slot in small}
        new = {slot: self._compute(node, small[slot]) for slot, node in moments.items()}
        outputs, shape = [x for x in kernel.outputs if x.slot not in small], self._leaf.shape
        outputs, walk = self._prepared(outputs, shape, has_guard=bool(kernel.guard))
        early: list[Any] = launches[first:]
        launches[first:] = [dataclasses.replace(x, needed=needed) for x in early]
        self._launch(outputs, walk, kernel.guard)
        for slot, register in new.items():
            self._launch([Output(slot, Level.ELEMENT, self._read(register))], None, kernel.guard)
        return self._program

    def _store_wholes(self) -> None:
        """Launch sums, products and reshapes. Independent reductions of a layout share one."""
        waves: dict[Node, int] = {}
        groups: dict[object, list[Node]] = {}
        for node in self._kernel.nodes:
            waves[node] = max(map(waves.__getitem__, node.args), default=0) + (node.op == "whole")
            if node.op == "whole" and node.attr.kind != "transpose":
                alike = node.attr.kind in _REDUCTIONS and (
                    self._shape(node.args[0]),
                    node.attr.axes,
                )
                groups.setdefault((waves[node], alike or node), []).append(node)
        for nodes in sorted(groups.values(), key=lambda nodes: waves[nodes[0]]):
            if nodes[0].attr.kind in _REDUCTIONS:
                self._reduce(nodes)
            elif nodes[0].attr.kind == "matmul":
                self._multiply(*nodes)
            else:
                self._reshape(*nodes)

    def _reduce(self, nodes: Sequence[Node]) -> None:
        shape, axes = self._shape(nodes[0].args[0]), nodes[0].attr.axes
        is_long = len(shape) - 1 in axes and sum(shape[i] != 1 for i in axes) > 1
        for (x,) in (node.args for node in nodes):
            (term,) = self._fused([x], shape)
            # A kernel over rows reads no int8 blocks, and a row of several axes wants dense terms.
            if _has_blocks([term]) or (is_long and self._repeated([term], shape)):
                self._store(x)
        terms = self._fused([node.args[0] for node in nodes], shape)
        first, *later = rows.in_turn(Rows(shape, axes))
        for step in (steps := [first, *(x for x in later if x.length != 1)]):
            left = nodes[0].attr.shape if step is steps[-1] else step.without_axes
            registers = [self._scratch(node.dtype, left) for node in nodes]
            sums = [_REDUCTIONS[n.attr.kind](Value(x)) for n, x in zip(nodes, terms, strict=True)]
            pairs = zip(registers, sums, strict=True)
            self._launch([Output(str(r), Level.GROUP, x.node) for r, x in pairs], step)
            terms = list(map(self._read, registers))
        self._stored.update(zip(nodes, registers, strict=True))

    def _multiply(self, node: Node) -> None:
        def names(x: Node, last: str) -> list[Name]:
            return [*range(2 - len(self._shape(x)), 0), *last]

        a, b = (
            self._view(x, names(x, own)) for x, own in zip(node.args, ("mk", "kn"), strict=True)
        )
        out = self._stored[node] = self._scratch(node.dtype, node.attr.shape)
        view = View.of(out, node.attr.shape, names(node, "mn"))
        Sum(self._program, view, node.dtype).add(a, b, ["k"]).finish()

    def _reshape(self, node: Node) -> None:
        source = self._store(node.args[0])
        out = self._stored[node] = self._scratch(self._program.specs[source].dtype, node.attr.shape)
        self._launch([Output(str(out), Level.ELEMENT, self._read(source))])

    def _view(self, node: Node, names: Sequence[Name]) -> View:
        """A value in memory. A transposition costs no copy."""
        if node.op == "whole" and node.attr.kind == "transpose":
            order = node.attr.axes
            return self._view(node.args[0], [names[order.index(i)] for i in range(len(order))])
        return View.of(self._store(node), self._shape(node), names)

    def _store(self, node: Node) -> int:
        """The scratch that holds a value."""
        shape = self._shape(node)
        if node not in self._stored and node.op == "whole":
            source = self._view(node, range(len(shape)))
            out = self._scratch(self._program.specs[source.register].dtype, shape)
            copy(self._program, source, View.of(out, shape, range(len(shape))))
            self._stored[node] = out
        return self._stored[node] if node in self._stored else self._compute(node, shape, True)

    def _compute(self, node: Node, shape: Shape, narrows: bool = False) -> int:
        """Compute a value into a new scratch. With `narrows`, one rounded to a half stays so."""
        value = _as_half(node) if narrows else node
        out = self._scratch(value.dtype, shape)
        self._launch(*self._prepared([Output(str(out), Level.ELEMENT, value)], shape))
        if node.level > Level.LEAF and shape == self._shape(node):
            self._stored[node] = out
        return out

    def _prepared(
        self, outputs: Sequence[Output], shape: Shape, has_guard: bool = False
    ) -> tuple[list[Output], Rows | None]:
        """The outputs rewritten for one kernel, and its `Rows` if it has to broadcast inputs."""
        roots = [output.node for output in outputs]
        fused, walk = self._fused(roots, shape), None
        if self._repeated(fused, shape) and (has_guard or _has_blocks(fused)):
            # A kernel over rows could broadcast, but can have neither a guard nor blocks.
            for node in self._where_shapes_meet(roots, shape):
                self._store(node)
            fused = [self._filled(x, shape) for x in self._fused(roots, shape)]
        elif self._repeated(fused, shape):
            walk = Rows(shape, (len(shape) - 1,))
            if _INDEX in ordered(fused):
                fused = substitute(fused, {_INDEX: self._flat_index(walk)})
        pairs = zip(outputs, fused, strict=True)
        return [dataclasses.replace(output, node=node) for output, node in pairs], walk

    def _fused(self, roots: Sequence[Node], shape: Shape) -> list[Node]:
        """The roots for a kernel over `shape`. Values of smaller shapes are stored first."""

        def is_read(node: Node) -> bool:
            is_small = node.dtype in dtypes.WIDE and self._size(node) not in (1, math.prod(shape))
            return node in self._stored or node.op == "whole" or (is_small and node.op != "input")

        given: dict[Node, Node] = {}
        for node in ordered(roots, stop=is_read):
            if is_read(node):
                given[node] = cast(Value(self._read(self._store(node))), node.dtype).node
            elif node.op == "input" and isinstance(node.attr, int):
                given[node] = self._read(self._program.constant(node.attr, node.dtype))
            elif node.op == "input" and node.attr in self._leaf.slots:
                given[node] = self._read(self._registers[node.attr])
        return substitute(roots, given)

    def _repeated(self, roots: Iterable[Node], shape: Shape) -> list[Node]:
        """The inputs that would have to be broadcast to `shape`."""
        inputs = (x for x in ordered(roots) if x.op == "input" and x.level is Level.ELEMENT)
        return [x for x in inputs if self._spec(x.attr).size != math.prod(shape)]

    def _where_shapes_meet(self, roots: Sequence[Node], shape: Shape) -> list[Node]:
        """The values that reach the size of `shape` by broadcasting smaller operands."""
        size = math.prod(shape)
        nodes = ordered(roots, stop=self._stored.__contains__)
        return [
            node
            for node in nodes
            if node.dtype in dtypes.WIDE and node not in self._stored and node.op != "whole"
            if self._size(node) == size > max(map(self._size, node.args), default=size)
        ]

    def _filled(self, root: Node, shape: Shape) -> Node:
        """`root`, with each smaller input replaced by a copy that is broadcast to `shape`."""
        given = {}
        for node in self._repeated([root], shape):
            out = self._scratch(node.dtype, shape)
            self._launch([Output(str(out), Level.ELEMENT, node)], Rows(shape, (len(shape) - 1,)))
            given[node] = self._read(out)
        return substitute([root], given)[0]

    def _flat_index(self, walk: Rows) -> Node:
        """The row-major position, in a kernel whose own index starts again with each row."""
        numbers = self._scratch("int32", walk.without_axes)
        self._launch([Output(str(numbers), Level.ELEMENT, _INDEX)])
        row = Value(make("input", "int32", attr=str(numbers), level=Level.GROUP))
        return (row * rows.row_length() + Value(_INDEX)).node

    def _launch(
        self, outputs: Sequence[Output], walk: Rows | None = None, guard: Node | None = None
    ) -> None:
        """Launch a kernel, with its slots renumbered so that equal graphs share compiled code."""
        kernel = Kernel(tuple(outputs), guard, self._kernel.numerics, over_rows=walk is not None)
        slots = [node.attr for node in kernel.inputs] + [output.slot for output in outputs]
        names = {slot: f"slot.{i}" for i, slot in enumerate(dict.fromkeys(slots))}
        inputs = {x: make("input", x.dtype, (), names[x.attr], x.level) for x in kernel.inputs}
        renamed = tuple(dataclasses.replace(x, slot=names[x.slot]) for x in outputs)
        kernel = dataclasses.replace(kernel, outputs=renamed)
        registers = {name: self._register(slot) for slot, name in names.items()}
        self._program.launch(
            kernel.transformed(lambda x: substitute(x, inputs)), registers, rows=walk
        )

    def _read(self, register: int) -> Node:
        spec = self._program.specs[register]
        level = Level.SHARED if spec.size == 1 else Level.ELEMENT
        return make("input", spec.dtype, attr=str(register), level=level)

    def _scratch(self, dtype: str, shape: Shape) -> int:
        return self._program.scratch(dtype, dict(enumerate(shape))).register

    def _register(self, slot: str) -> int:
        return int(slot) if slot.isdigit() else self._registers[slot]

    def _spec(self, slot: str) -> Spec:
        return self._program.specs[self._register(slot)]

    def _shape(self, node: Node) -> Shape:
        return self._leaf.shape_of(node)

    def _size(self, node: Node) -> int:
        return math.prod(self._shape(node))


def _has_blocks(roots: Iterable[Node]) -> bool:
    return any(node.level is Level.GROUP for node in ordered(roots))


def _as_half(node: Node) -> Node:
    """For a result of `ops.round_to`, the half before it was widened. Any other node as it is."""
    if node.op == "call" and node.attr.name == "precision_cast":
        found = node.args[1]
        while found.dtype in dtypes.WIDE and found is not node.args[0]:
            found = found.args[0]
        return found if found.dtype in dtypes.HALVES else node
    return node
