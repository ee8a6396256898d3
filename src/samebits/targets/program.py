"""Programs: launches, one after another, over numbered registers."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from samebits.arrays import dtypes
from samebits.arrays.caches import cached_property
from samebits.arrays.library import Shape, surely
from samebits.graph.kernel import Kernel
from samebits.graph.node import BLOCK, Level, Node
from samebits.graph.rows import Rows
from samebits.targets.kinds import Gather, Product, Scatter
from samebits.targets.views import Alias, Lengths, Name, View, row_major


class Spec(NamedTuple):
    """The dtype and shape of an array."""

    dtype: str
    shape: Shape

    @property
    def size(self) -> int:
        """How many elements a kernel sees: a complex number counts as two."""
        return math.prod(self.shape) * (2 if self.dtype in dtypes.COMPONENTS else 1)

    @property
    def row_size(self) -> int:
        """The number of elements at one index of the first axis."""
        return math.prod(self.shape[1:])

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclasses.dataclass(frozen=True)
class Launch:
    """A kernel, and for each of its slots the register of each leaf."""

    kernel: Kernel
    slots: Mapping[str, Sequence[int]]
    ranks: Sequence[int]
    tensors: Sequence[Sequence[int]]
    """For each leaf, the registers that hold one value for each of its elements."""
    rows: Rows | None
    """For a kernel over rows. Its inputs broadcast to `rows.shape`, and its outputs have it."""
    in_segments: bool = False
    """Whether it sums each segment of a row separately, into one tile. See `walks`."""
    stacks: tuple[str, ...] = ()
    """The slots that hold the partial sums of several rows. See `llvm.stacks`."""
    needed: int | None = None
    """The register of a flag. While that is false, a target may leave the launch out."""

    def registers(self, leaf: int) -> list[int]:
        """The registers that it reads or writes for a leaf."""
        return [column[leaf] for column in self.slots.values()]

    def written(self, leaf: int) -> list[int]:
        """The registers that it writes for a leaf."""
        return [self.slots[output.slot][leaf] for output in self.kernel.outputs]

    def renumbered(self, new: Mapping[int, int], leaves: Sequence[int]) -> Launch:
        """A copy for only some `leaves`, in which each register `r` has become `new[r]`."""
        return dataclasses.replace(
            self,
            slots={slot: [new[column[i]] for i in leaves] for slot, column in self.slots.items()},
            ranks=[self.ranks[i] for i in leaves],
            tensors=[[new[register] for register in self.tensors[i]] for i in leaves],
            needed=None if self.needed is None else new[self.needed],
        )


@dataclasses.dataclass(frozen=True)
class Each:
    """The same launches for each of some items, such as heads. No two write to the same memory.

    `body(program, views, items)` adds the launches. The llvm target gives each item to a thread, so
    it passes the views without the items' axes, and None as `items`. Other targets take all items
    at once.
    """

    items: Lengths
    views: Mapping[str, View]
    body: Callable[[Program, Mapping[str, View], Lengths | None], None]


class Program:
    """What a target runs in one call.

    The first registers are the call's arrays. The others are its numbers, and new arrays, which
    start as zeros. A launch may write an argument; the caller chooses whether in place.
    """

    def __init__(self, arguments: Sequence[Spec]) -> None:
        self.specs = list(arguments)
        self.arity = len(arguments)
        self.numbers: dict[tuple[int, str], int] = {}
        """The register for each position among the call's numbers, and dtype."""
        self.constants: dict[tuple[float, str], int] = {}
        """The register for each number, and dtype, that the program itself holds."""
        self.launches: list[Launch | Product | Gather | Scatter | Each] = []
        self.results: dict[int, int] = {}
        """The registers that a call returns, each with the argument that it is laid out like."""
        self.tags: dict[int, Hashable] = {}
        """The tag by which the caller knows each new result. An argument's is its position."""
        self.recycled: dict[int, int] = {}
        """For some new results, an argument whose memory they may take if nobody else needs it."""
        self.aliases: dict[int, Alias] = {}
        """The registers by which kernels reach views."""
        self.scratches: set[int] = set()
        """The temporaries that need not start as zeros."""
        self.viewed: dict[int, bool] = {}
        """The registers that only views reach, and whether the last axis must be contiguous."""
        self.has_parts = False
        """Whether it includes other programs: one for each leaf whose rule sees a whole tensor."""

    def number(self, position: int, dtype: str) -> int:
        """The register for one of the call's numbers, rounded to `dtype`."""
        if (position, dtype) not in self.numbers:
            self.numbers[position, dtype] = self.temporary(dtype)
        return self.numbers[position, dtype]

    def constant(self, number: float, dtype: str) -> int:
        """The register for a number that is the same in every call."""
        if (number, dtype) not in self.constants:
            self.constants[number, dtype] = self.temporary(dtype)
        return self.constants[number, dtype]

    def temporary(self, dtype: str, shape: Shape = ()) -> int:
        """A register that lasts for one call."""
        self.specs.append(Spec(dtype, shape))
        return len(self.specs) - 1

    def scratch(self, dtype: str, lengths: Lengths) -> View:
        """A temporary that is written before it is read."""
        self.scratches.add(register := self.temporary(dtype, tuple(lengths.values())))
        return View.of(register, self.specs[register].shape, lengths)

    def view(self, register: int, names: Iterable[Name], *, for_kernels: bool = False) -> View:
        """A view of a whole register. Its array then needs no copy, whatever its strides.

        With `for_kernels`, the array is still copied unless its last axis has stride 0 or 1.
        """
        self.viewed[register] = for_kernels or self.viewed.get(register, False)
        return View.of(register, self.specs[register].shape, names)

    def alias(self, view: View, names: Sequence[Name]) -> int:
        """A register for a view, with an axis for each name."""
        dtype, shape = self.specs[view.register]
        if not (view.is_within(shape) and view.axes.keys() <= set(names)):
            raise AssertionError(f"{view} is not within {shape}, along {names}")
        register = self.temporary(dtype, tuple(map(view.length, names)))
        self.aliases[register] = Alias(view, names)
        return register

    def checked(self, product: Product) -> Product:
        """Return a product, after checking that all its views lie within their arrays."""
        lengths = {name: product.out.length(name) for name in product.out.axes}
        for view in filter(None, product.views):
            for name, axis in view.axes.items():
                is_summed = name in product.summed and view in (product.a, product.b)
                if axis.length != (lengths.setdefault if is_summed else lengths.get)(
                    name, axis.length
                ):
                    raise AssertionError(f"the axis {name} has two lengths in {product}")
            if not view.is_within(self.specs[view.register].shape) or view.axes.keys() - lengths:
                raise AssertionError(f"{view} does not fit {product}")
        return product

    def move_rows(self, launch: Gather | Scatter) -> None:
        """Add a gather or a scatter, after checking that it has a row for each index."""
        table, indices, rows = (self.specs[r] for r in (launch.table, launch.indices, launch.rows))
        if indices.dtype != "int32" or rows.size != indices.size * table.shape[-1]:
            raise AssertionError(f"{rows} are not the rows of {table} for {indices}")
        self.launches.append(launch)

    def strides(self, register: int, given: Mapping[int, Shape]) -> Shape:
        """A register's strides in elements. `given` has, in bytes, any that are not row-major."""
        if alias := self.aliases.get(register):
            strides = self.strides(alias.view.register, given)
            return tuple(alias.view.stride(name, strides) for name in alias.names)
        dtype, shape = self.specs[register]
        if register in given:
            return tuple(step // dtypes.itemsize(dtype) for step in given[register])
        return row_major(shape)

    def result(self, spec: Spec, like: int, tag: Hashable) -> int:
        """A register for a new array that the call returns."""
        register = self.temporary(*spec)
        self.results[register], self.tags[register] = like, tag
        return register

    @property
    def written(self) -> list[int]:
        """The arguments that get new values."""
        return [register for register in self.results if register < self.arity]

    @property
    def kernels(self) -> list[Launch]:
        """The launches that run kernels."""
        return [launch for launch in self.launches if isinstance(launch, Launch)]

    @cached_property
    def picks(self) -> dict[str, list[int]]:
        """For each compute dtype, the positions of the numbers that are wanted in it."""
        return {wide: [i for i, dtype in self.numbers if dtype == wide] for wide in dtypes.WIDE}

    def returned(self, in_place: bool) -> list[int]:
        """The results that need new arrays."""
        return [register for register in self.results if not in_place or register >= self.arity]

    def launch(
        self,
        kernel: Kernel,
        slots: Mapping[str, int | Sequence[int]],
        ranks: Sequence[int] = (0,),
        rows: Rows | None = None,
    ) -> None:
        """Run `kernel` on the leaves numbered `ranks`. A single register serves every leaf.

        Every register is checked against its slot here, so no target can run past an array.
        """
        uses = [(node.attr, node.level, node) for node in kernel.inputs]
        uses += [(output.slot, output.level, output.node) for output in kernel.outputs]
        columns: dict[str, Sequence[int]] = {}
        for slot, _, _ in uses:
            given = slots[slot]
            columns[slot] = [given] * len(ranks) if isinstance(given, int) else given
        element_slots = dict.fromkeys(slot for slot, level, _ in uses if level is Level.ELEMENT)
        tensors = [[columns[slot][i] for slot in element_slots] for i in range(len(ranks))]
        written = {output.slot for output in kernel.outputs}
        for slot, level, node in uses:
            width = _width(kernel, node)
            for register, leaf in zip(columns[slot], tensors, strict=True):
                spec, wanted = self.specs[register], width
                if level is Level.GROUP:
                    wanted = rows.count if rows else -(-self.specs[leaf[0]].size // BLOCK)
                elif level is Level.ELEMENT and not rows:
                    wanted = self.specs[leaf[0]].size
                elif level is Level.ELEMENT and rows:
                    wanted = math.prod(rows.shape) if slot in written else spec.size
                    wanted = wanted if broadcasts(spec.shape, rows.shape) else -1
                if (dtypes.real(spec.dtype), spec.size) != (node.dtype, wanted):
                    raise AssertionError(f"slot {slot} needs {wanted} of {node.dtype}, not {spec}")
        self.add(Launch(kernel, columns, ranks, tensors, rows))

    def add(self, launch: Launch | Product) -> None:
        """Add a launch that has been checked. The arguments that it writes become results."""
        if isinstance(launch, Product):
            written = [launch.out.register]
        else:
            written = [r for output in launch.kernel.outputs for r in launch.slots[output.slot]]
        self.results.update((r, r) for r in written if r < self.arity)
        self.launches.append(launch)

    def without_launches(self) -> Program:
        """A copy with the same registers, for a target to fill with launches of its own."""
        program = copy.copy(self)
        program.specs, program.launches = list(self.specs), []
        program.aliases, program.scratches = dict(self.aliases), set(self.scratches)
        return program

    def with_all_items(self) -> Program:
        """The same program, with the launches for all items at once in place of each `Each`."""
        program = self.without_launches()
        for launch in self.launches:
            if isinstance(launch, Each):
                launch.body(program, launch.views, launch.items)
            else:
                program.launches.append(launch)
        return program

    def launch_each(self, leaves: Iterable[tuple[Kernel, Mapping[str, int], int]]) -> None:
        """Launch each leaf's kernel, with its slots and rank. Leaves that can share a launch do."""
        groups: dict[Hashable, list[tuple[Kernel, Mapping[str, int], int]]] = {}
        for leaf in leaves:
            kernel, slots, _ = leaf
            shared = tuple(slots[n.attr] for n in kernel.inputs if n.level is Level.SHARED)
            groups.setdefault((id(kernel), shared), []).append(leaf)
        for group in groups.values():
            kernels, slots_of, ranks = zip(*group, strict=True)
            used = [n.attr for n in kernels[0].inputs] + [o.slot for o in kernels[0].outputs]
            self.launch(kernels[0], {slot: [s[slot] for s in slots_of] for slot in used}, ranks)


def broadcasts(shape: Shape, to: Shape) -> bool:
    """Whether an array of one shape can be repeated to fill another."""
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and not any(
        surely(own != n) and surely(own != 1) for own, n in pairs
    )


def _width(kernel: Kernel, node: Node) -> int:
    """How many values the scalar slot of `node` holds."""
    if node.op == "input":
        return 2 if any(n.op == "word" and n.args[0] is node for n in kernel.nodes) else 1
    return 2 if node.op == "total" else 1
