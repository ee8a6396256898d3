"""The calling convention of generated functions, and the code for a kernel's scalar stage."""

from __future__ import annotations

from samebits.graph.kernel import Kernel, Output
from samebits.graph.node import Level, Node
from samebits.targets.llvm.ir import Local, Routine, element_of
from samebits.targets.llvm.words import Procedure, Word

FRAME, NOWHERE, WORKSPACE, PLAN, FUNCTIONS, POOL, RUN, FIRST_INPUT = 0, 1, 4, 6, 7, 8, 9, 10
"""Entries of a call's address table, which `run_in` of runtime.ll fills.

They are the call's working memory, a null pointer, the threads' workspaces (the next entry has the
size of one), the plan, its functions, the pool of threads, `run_in` itself, and the first input.
"""


class Columns:
    """The layout of the record that describes one leaf to a kernel's functions.

    A record is 64-bit words: where the leaf's carried scalars lie in the frame, its rank, the
    offset of its rows' geometry, and then entries of the address table: one for each input, and
    two for each output, the slot's old and new place. For an update in place those are equal.
    """

    SCRATCH, RANK, GEOMETRY = range(3)

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.width = 3 + len(kernel.inputs) + 2 * len(kernel.outputs)

    def of_input(self, node: Node) -> int:
        """The column of an input."""
        return 3 + self.kernel.inputs.index(node)

    def of_output(self, output: Output) -> int:
        """The column of an output's new place. Its old place is in the column before."""
        return 4 + len(self.kernel.inputs) + 2 * self.kernel.outputs.index(output)


class Stage(Routine):
    """A function that the runtime calls to do the part from `begin` to `end` of a stage."""

    def __init__(self, name: str, kernel: Kernel) -> None:
        types = {"addresses": "ptr", "record": "ptr", "begin": "i64", "end": "i64", "thread": "i64"}
        super().__init__(name, types)
        self.addresses, self.record, self.begin, self.end, self.thread = self.parameters
        self.columns = Columns(kernel)

    def pointer(self, column: int, record: Local | None = None) -> Local:
        """The address that a column of a record stands for."""
        return self.word(self.addresses, self.word(record or self.record, column), "ptr")

    def table(self, offset: Local) -> Local:
        """The address of one of the plan's tables."""
        return self.at(self.word(self.addresses, PLAN, "ptr"), offset)

    def scratch(self, record: Local | None = None) -> Local:
        """The address of a leaf's carried scalars, which take 8 bytes each."""
        frame = self.word(self.addresses, FRAME, "ptr")
        return self.at(frame, self.word(record or self.record, Columns.SCRATCH))


class WordStage(Procedure):
    """A stage that runs no kernel."""

    def __init__(self, name: str) -> None:
        super().__init__(name, "addresses record begin end thread")
        self.addresses, self.record, self.begin, self.end, thread = self.words
        self.workspace = self.addresses[WORKSPACE] + self.addresses[WORKSPACE + 1] * thread

    def table(self, offset: Word) -> Word:
        """The address of one of the plan's tables."""
        return self.addresses[PLAN] + offset

    def function(self, number: Word) -> Word:
        """The address of one of the plan's functions."""
        return self.addresses[FUNCTIONS][number]


def load_carried(f: Routine, kernel: Kernel, scratch: Local) -> dict[Node, Local]:
    """Read what the scalar stage left for a leaf."""
    return {
        node: f.word(scratch, i, element_of(node.dtype)) for i, node in enumerate(kernel.carried)
    }


def scalar_stage(kernel: Kernel) -> Routine:
    """Computes the scalars of a range of leaves, whose records lie side by side."""
    f = Stage("scalars", kernel)
    values: dict[Node, Local] = {}

    def compute(level: Level, record: Local) -> None:
        for node in kernel.scalar_nodes:
            if node.level is not level:
                continue
            if node.op == "const":
                values[node] = f.constant(node, 0)
            elif node.op == "rank":
                values[node] = f.cast("trunc", f.word(record, Columns.RANK), "i32")
            elif node.op in ("input", "word"):
                source, item = (node, 0) if node.op == "input" else (node.args[0], node.attr)
                place = f.at(f.pointer(f.columns.of_input(source), record), item, 4)
                values[node] = f.load(place, element_of(node.dtype))
            else:
                values[node] = f.compute(node, [values[arg] for arg in node.args])

    compute(Level.SHARED, f.record)
    with f.loop(f.begin, f.end) as leaf:
        record = f.at(f.record, leaf, 8 * f.columns.width)
        compute(Level.LEAF, record)
        scratch = f.scratch(record)
        for i, node in enumerate(kernel.carried):
            f.store(values[node], f.at(scratch, i, 8))
        for output in kernel.scalar_outputs:
            f.store(values[output.node], f.pointer(f.columns.of_output(output), record))
    return f
