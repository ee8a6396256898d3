"""How generated kernels find their arrays, and the code for a kernel's scalar stage.

A stage asks for words by name, and the plan supplies them:

    in.SLOT    the address from which a slot is read
    new.SLOT   the address to which it is written
    old.SLOT   the address of what it held before, which is 0 if it held nothing
    rank       the leaf's number
    scratch    the address of the leaf's carried scalars, which take 8 bytes each
    leaves     how many leaves there are
    table      the address of the stage's columns
"""

from __future__ import annotations

import functools

from samebits.graph.kernel import Kernel, Output
from samebits.graph.node import Level, Node
from samebits.targets.triton.source import Routine, Source, Values, pointer

WARP = 32
_LEAVES_AT_ONCE = 256


def needs_scalar_stage(kernel: Kernel) -> bool:
    """Whether the scalars need a launch of their own, as they do if the kernel writes any.

    Otherwise each program computes them for itself.
    """
    written = {output.slot for output in kernel.outputs}
    return bool(kernel.scalar_outputs) or any(
        node.op == "input" and node.attr in written for node in kernel.scalar_nodes
    )


class Stage(Routine):
    """A kernel's code for one leaf, whose words are parameters, or for `many`, from a table."""

    def __init__(self, name: str, kernel: Kernel, warps: int, *, many: bool) -> None:
        super().__init__(name, warps)
        self.kernel, self.many = kernel, many
        self.leaf = "0"
        """Which of many leaves the code that follows works on."""
        self._columns: dict[str, int] = {}

    def word(self, name: str, level: Level = Level.LEAF) -> str:
        """One of the leaf's words, or at the shared level one of the launch's."""
        if level is Level.SHARED or not self.many:
            return self.parameter(name)
        column = self._columns.setdefault(name, len(self._columns))
        table, leaves = pointer(self.parameter("table"), "int64"), self.parameter("leaves")
        return self.load(f"{table} + {column} * {leaves} + {self.leaf}", "int64")

    def address(self, slot: Node | Output) -> str:
        """Where an input is read, or an output written."""
        name = f"in.{slot.attr}" if isinstance(slot, Node) else f"new.{slot.slot}"
        return self.word(name, slot.level)

    def scalars(self, level: Level, values: Values) -> None:
        """Add the scalars of one level to `values`."""
        for node in self.kernel.scalar_nodes:
            if node.level is not level:
                continue
            if node.op == "rank":
                values[node] = self.let(f"{self.word('rank')}.to(tl.int32)")
            elif node.op in ("input", "word"):
                slot, item = (node, 0) if node.op == "input" else (node.args[0], node.attr)
                place = f"{pointer(self.address(slot), node.dtype)} + {item}"
                values[node] = self.load(place, node.dtype)
            else:
                values[node] = self.compute(node, values)

    def carried_places(self) -> Values:
        """Pointers to what the scalar stage leaves for the leaf."""
        scratch = self.word("scratch") if self.kernel.carried else ""
        return {
            node: pointer(f"({scratch} + {8 * i})", node.dtype)
            for i, node in enumerate(self.kernel.carried)
        }

    def given(self) -> Values:
        """The scalars that the pass over the elements takes as given."""
        values = {n: self.constant(n) for n in self.kernel.element_nodes if n.op == "const"}
        if needs_scalar_stage(self.kernel):
            return values | {n: self.load(p, n.dtype) for n, p in self.carried_places().items()}
        self.scalars(Level.SHARED, values)
        self.scalars(Level.LEAF, values)
        return values

    def finish(self) -> Source:
        """The finished kernel, with its columns."""
        return self.source(tuple(self._columns))


@functools.lru_cache(maxsize=512)
def scalar_stage(kernel: Kernel, many: bool) -> Source:
    """One program that computes the scalars of all leaves, with a thread for each."""
    f = Stage("scalars", kernel, _LEAVES_AT_ONCE // WARP if many else 1, many=many)
    values: Values = {}

    def write(level: Level) -> None:
        f.do("tl.debug_barrier()")  # Several threads read a scalar that one of them overwrites.
        for output in kernel.scalar_outputs:
            if output.level is level:
                dtype = output.node.dtype
                f.store(pointer(f.address(output), dtype), values[output.node], dtype)

    def compute_leaves() -> None:
        f.scalars(Level.LEAF, values)
        write(Level.LEAF)
        for node, place in f.carried_places().items():
            f.store(place, values[node], node.dtype)

    f.scalars(Level.SHARED, values)
    if many:
        leaves = f.parameter("leaves")
        with f.loop("0", leaves, _LEAVES_AT_ONCE) as first:  # Spare threads repeat the last leaf.
            f.leaf = f.let(f"tl.minimum({first} + tl.arange(0, {_LEAVES_AT_ONCE}), {leaves} - 1)")
            compute_leaves()
    else:
        compute_leaves()
    write(Level.SHARED)
    return f.finish()


def word_writer(count: int) -> Source:
    """A kernel that takes an address and `count` words, and writes them there."""
    f = Routine("words", warps=1)
    place = f.let(pointer(f.parameter("place"), "int64"))
    for i in range(count):
        f.store(f"{place} + {i}", f.parameter(f"word.{i}"), "int64")
    return f.source()
