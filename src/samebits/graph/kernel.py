"""Kernels: graphs that read and write named slots, and the tracer that records them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable

from samebits.arrays.caches import cached_property
from samebits.graph.node import CALL_REDUCTIONS, ROW_REDUCTIONS, Level, Node, make, ordered
from samebits.graph.numerics import EXACT, Numerics
from samebits.graph.value import Value, where


@dataclasses.dataclass(frozen=True)
class Output:
    """A value written to a slot. It has the slot's level even if it varies less."""

    slot: str
    level: Level
    node: Node

    @property
    def accumulates(self) -> bool:
        """Whether the value is a reduction over the call, combined with what the slot holds."""
        return self.node.op in CALL_REDUCTIONS

    @property
    def is_scalar(self) -> bool:
        """Whether the value is known without a pass over the elements."""
        return self.level <= Level.LEAF and not self.accumulates


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A computation applied alike to each of a list of tensors, the leaves of a launch."""

    outputs: tuple[Output, ...]
    guard: Node | None = None
    """A condition for each leaf. Where it is false, slots keep their values; new ones are zero."""
    numerics: Numerics = EXACT
    over_rows: bool = False
    """Whether `Level.GROUP` means a row rather than a block. Such a kernel has no guard."""
    split_axes: frozenset[Hashable] = frozenset()
    """The device mesh axes across which the call-wide reductions ("peak", "total") combine."""
    flushes: bool = True
    """Whether the subnormal rule holds. If not, the formula must take care of subnormals itself."""

    @property
    def roots(self) -> list[Node]:
        """The nodes of the outputs, then the guard."""
        return [output.node for output in self.outputs] + ([self.guard] if self.guard else [])

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, each after its operands."""
        return ordered(self.roots)

    @cached_property
    def inputs(self) -> list[Node]:
        """The slots that are read."""
        return [node for node in self.nodes if node.op == "input"]

    @cached_property
    def is_positional(self) -> bool:
        """Whether results depend on the order of the elements."""
        return self.over_rows or any(
            node.op == "index" or node.level is Level.GROUP for node in self.nodes
        )

    # A target runs a kernel in two stages: the scalars of all leaves, then each leaf's elements.

    @cached_property
    def scalar_outputs(self) -> list[Output]:
        """What the first stage writes."""
        return [output for output in self.outputs if output.is_scalar]

    @cached_property
    def element_outputs(self) -> list[Output]:
        """What the second stage writes."""
        return [output for output in self.outputs if not output.is_scalar]

    @cached_property
    def element_nodes(self) -> list[Node]:
        """The second stage, with the scalars that it takes as given."""
        roots = [output.node for output in self.element_outputs]
        if roots and self.guard:
            roots.append(self.guard)
        return ordered(roots, stop=lambda node: node.level <= Level.LEAF)

    @cached_property
    def carried(self) -> list[Node]:
        """The values that the first stage hands to the second."""
        return [n for n in self.element_nodes if n.level <= Level.LEAF and n.op != "const"]

    @cached_property
    def scalar_nodes(self) -> list[Node]:
        """The first stage."""
        return ordered([*(output.node for output in self.scalar_outputs), *self.carried])

    @cached_property
    def streams(self) -> list[Node]:
        """The inputs that the second stage reads."""
        return [node for node in self.inputs if node.level > Level.LEAF]

    @cached_property
    def tensors(self) -> list[Node | Output]:
        """The inputs and outputs that have a value for each element."""
        slots: list[Node | Output] = [*self.streams, *self.element_outputs]
        return [slot for slot in slots if slot.level is Level.ELEMENT]

    @cached_property
    def tensor_slots(self) -> list[str]:
        """The slot of each of `tensors`."""
        return [x.attr if isinstance(x, Node) else x.slot for x in self.tensors]

    def transformed(self, transform: Callable[[list[Node]], Iterable[Node]]) -> Kernel:
        """This kernel with its roots rewritten by `transform`."""
        roots = list(transform(self.roots))
        outputs = tuple(
            Output(output.slot, output.level, node)
            for output, node in zip(self.outputs, roots, strict=False)
        )
        return dataclasses.replace(self, outputs=outputs, guard=roots[-1] if self.guard else None)


class Tracer:
    """Collects the reads and writes of a formula into a `Kernel`."""

    def __init__(self) -> None:
        self._outputs: dict[str, Output] = {}

    @staticmethod
    def read(slot: str, dtype: str, level: Level = Level.ELEMENT) -> Value:
        """What a slot holds before the kernel runs."""
        return Value(make("input", dtype, attr=slot, level=level))

    @staticmethod
    def index() -> Value:
        """The element's row-major index. In a kernel over rows, its index within the row."""
        return Value(make("index", "int32", level=Level.ELEMENT))

    def rank(self) -> Value:
        """The leaf's rank, which the launch supplies."""
        return Value(make("rank", "int32", level=Level.LEAF))

    def write(self, slot: str, value: Value, level: Level = Level.ELEMENT) -> None:
        """Set what a slot holds after the kernel has run."""
        self._outputs[slot] = Output(slot, level, value.node)

    def kernel(self, guard: Value | None = None, numerics: Numerics = EXACT) -> Kernel:
        """The kernel of all writes so far."""
        if any(n.op in ROW_REDUCTIONS for n in ordered(x.node for x in self._outputs.values())):
            raise TypeError(
                "ops.sum, mean, max and min serve samebits.function. In a rule, write x.sum() for "
                "the whole tensor, or x.sum(-1) for its rows."
            )
        if guard is None:
            return Kernel(tuple(self._outputs.values()), None, numerics)
        for output in list(self._outputs.values()):
            if output.is_scalar:
                old = self.read(output.slot, output.node.dtype, output.level)
                self.write(output.slot, where(guard, Value(output.node), old), output.level)
        return Kernel(tuple(self._outputs.values()), guard.node, numerics)
