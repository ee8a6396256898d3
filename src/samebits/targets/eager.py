"""The eager target: one operation at a time in the arrays' own library. It is the reference."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from samebits.arrays import dtypes, interrupts
from samebits.arrays.library import Array, Library, Shape
from samebits.graph.kernel import Kernel
from samebits.graph.node import BLOCK, Level, Node
from samebits.targets import eager_views
from samebits.targets.eager_rows import run_rows
from samebits.targets.evaluator import Evaluator
from samebits.targets.kinds import OUT, Gather, Product, Scatter
from samebits.targets.program import Launch, Program, Spec
from samebits.targets.target import Arguments, Executable, Target, Task
from samebits.targets.views import Name, View

_Shared: TypeAlias = dict[tuple[Any, ...], tuple[Array, list[Array]]]
"""Scalars that launches share, keyed by node and operand ids. Entries keep the operands alive."""


class Eager(Target):
    """Runs programs through the array API."""

    def prepare(
        self, program: Program, arguments: Arguments, task: Task, *, in_place: bool
    ) -> Executable:
        library, program = self.library, program.with_all_items()
        interpreter = _interpreter(library, library.device(arguments.arrays[0]))

        def execute(arguments: Arguments, numbers: Sequence[Any]) -> Sequence[Array]:
            arrays, _, _, originals = arguments
            with library.computing():
                rounded = {(i, d): interpreter.number(numbers[i], d) for i, d in program.numbers}
                results = dict(
                    zip(program.results, interpreter.run(program, arrays, rounded), strict=True)
                )
            if in_place:
                targets = {i: originals.get(i, arrays[i]) for i in program.written}
                writers = [library.writer(x, results.pop(i)) for i, x in targets.items()]
                with library.writing():
                    interrupts.together(writers)
            return list(results.values())

        return execute


@functools.lru_cache(maxsize=64)
def _interpreter(library: Library, device: Any) -> Interpreter:
    return Interpreter(library, device)


class _Registers(dict[int, Array]):
    """The present value of each register. A temporary starts as zeros."""

    def __init__(self, evaluator: Evaluator, program: Program) -> None:
        self._evaluator, self._program = evaluator, program

    def __missing__(self, register: int) -> Array:
        evaluator, spec = self._evaluator, self._program.specs[register]
        if alias := self._program.aliases.get(register):
            return eager_views.read_view(evaluator, self[alias.view.register], *alias)
        zero = evaluator.array(0, dtypes.real(spec.dtype))
        return self.setdefault(register, evaluator.xp.broadcast_to(zero, _real_shape(spec)))

    def __setitem__(self, register: int, values: Array) -> None:
        if alias := self._program.aliases.get(register):
            self.write(*alias, values)
        else:
            super().__setitem__(register, values)

    def write(self, view: View, names: Sequence[Name], values: Array) -> None:
        """Replace a view's elements by values that have an axis for each name."""
        if 0 not in values.shape:
            old = self[view.register]
            self[view.register] = eager_views.write_view(self._evaluator, old, view, names, values)


class Interpreter(Evaluator):
    """Runs programs on the arrays of one library and device, and writes to none of them."""

    rows, chains, scatter = run_rows, eager_views.run_chains, eager_views.scatter

    def run(
        self, program: Program, arrays: Sequence[Array], numbers: Mapping[tuple[int, str], Array]
    ) -> list[Array]:
        """The program's results."""
        specs = program.specs
        registers = _Registers(self, program)
        for i, array in enumerate(arrays):
            is_complex = specs[i].dtype in dtypes.COMPONENTS
            registers[i] = self.library.split_complex(array) if is_complex else array
        registers.update((register, numbers[key]) for key, register in program.numbers.items())
        registers.update((r, self.array(*key)) for key, r in program.constants.items())
        self.launches(program.launches, program, registers, {})
        return [
            self.library.join_complex(registers[i], specs[i].dtype)
            if specs[i].dtype in dtypes.COMPONENTS
            else self.library.finish(registers[i])
            for i in program.results
        ]

    def launches(
        self, launches: Sequence[Any], program: Program, registers: Any, shared: _Shared
    ) -> None:
        """Run some of a program's launches."""
        for launch in launches:
            needed = getattr(launch, "needed", None)
            if needed is not None and not self._may_hold(registers[needed]):
                continue
            if isinstance(launch, Launch):
                self._launch(launch, program.specs, registers, shared)
            elif isinstance(launch, Product):
                self.product(launch, program, registers)
            else:
                self._move_rows(launch, program.specs, registers)

    def product(self, product: Product, program: Program, registers: Any) -> None:
        """Run a product, on a mapping from registers to their values."""
        out, names = product.out, [name for group in product.groups for name in group]
        if not math.prod(map(out.length, names)):
            return
        offsets, *groups = product.layout(lambda register: program.strides(register, {}))
        stored, flags = program.specs[out.register].dtype, (product.finishes, product.skips)
        how = eager_views.Chains(tuple(groups), len(product.terms), product.dtype, stored, *flags)
        arrays = [
            registers[x.register] if x and i != OUT else None for i, x in enumerate(product.views)
        ]
        registers.write(out, names, self.chains(how, arrays, offsets, product.terms.start))

    def _move_rows(
        self, launch: Gather | Scatter, specs: list[Spec], registers: _Registers
    ) -> None:
        def as_rows(register: int) -> Array:
            *rest, width = specs[register].shape
            return self.xp.reshape(registers[register], (math.prod(rest), width))

        indices = self.xp.reshape(registers[launch.indices], (specs[launch.indices].size,))
        if isinstance(launch, Gather):
            target, new = launch.rows, eager_views.gather(self, as_rows(launch.table), indices)
        else:
            target, (stored, shape) = launch.table, specs[launch.table]
            how = eager_views.Chains((), math.prod(shape[:-1]), launch.dtype, stored, True, False)
            new = self.scatter(how, as_rows(launch.rows), indices)
        registers[target] = self.xp.reshape(new, specs[target].shape)

    def _launch(
        self, launch: Launch, specs: list[Spec], registers: _Registers, shared: _Shared
    ) -> None:
        kernel, xp = self.lower(launch.kernel), self.xp

        def read(slot: str, leaf: int) -> Array:
            return registers[launch.slots[slot][leaf]]

        leaves, guard = range(len(launch.ranks)), cast(Node, kernel.guard)
        values: dict[Node, Array] = {}
        for node in kernel.scalar_nodes:  # A scalar of each leaf is one vector for all of them.
            operands = [values[arg] for arg in node.args]
            if node.op == "rank":
                values[node] = self.array(launch.ranks, "int32")
            elif node.op == "input" and node.level is Level.LEAF:
                values[node] = xp.stack([read(node.attr, leaf) for leaf in leaves])
            elif node.op == "input":
                x = read(node.attr, 0)
                values[node] = xp.reshape(x, ()) if set(x.shape) == {1} else x
            elif node.level is Level.LEAF:
                values[node] = self._operation(node)(*operands)
            else:
                key = (node, *map(id, operands))
                if key not in shared:
                    shared[key] = self._operation(node)(*operands), operands
                values[node] = shared[key][0]
        wanted = [output.node for output in kernel.scalar_outputs] + kernel.carried

        for leaf in leaves:
            own = {n: values[n][leaf] if n.level is Level.LEAF else values[n] for n in wanted}
            results = [(output, own[output.node]) for output in kernel.scalar_outputs]
            if launch.rows:
                streams = [read(node.attr, leaf) for node in kernel.streams]
                new = self.rows(kernel, launch.rows, [own[n] for n in kernel.carried], streams)
                results += [
                    (output, xp.reshape(x, specs[launch.slots[output.slot][leaf]].shape))
                    for output, x in zip(kernel.element_outputs, new, strict=True)
                ]
            elif kernel.element_outputs:
                new = [read(output.slot, leaf) for output in kernel.element_outputs]
                if specs[launch.tensors[leaf][0]].size and self._may_hold(own.get(guard)):
                    streams = [read(node.attr, leaf) for node in kernel.streams]
                    new = self.elements(kernel, [own[n] for n in kernel.carried], streams, new)
                results += zip(kernel.element_outputs, new, strict=True)
            for output, x in results:
                registers[launch.slots[output.slot][leaf]] = x

    def _may_hold(self, guard: Array | None) -> bool:
        return guard is None or not self.library.is_readable(guard) or bool(guard)

    def elements(
        self, kernel: Kernel, carried: list[Array], streams: list[Array], old: list[Array]
    ) -> list[Array]:
        """The element stage for one leaf: the new values of its outputs, which now hold `old`."""
        xp, outputs = self.xp, kernel.element_outputs
        given = dict(zip(kernel.carried + kernel.streams, carried + streams, strict=True))
        levels = [node.level for node in kernel.streams] + [output.level for output in outputs]
        shape = tuple((streams + old)[levels.index(Level.ELEMENT)].shape)
        given.update(
            (node, self.index(shape)) for node in kernel.element_nodes if node.op == "index"
        )
        compute = functools.partial(self._in_blocks, shape)
        values = self.evaluate(kernel.element_nodes, given, [o.node for o in outputs], compute)
        results = []
        for output, before, value in zip(outputs, old, values, strict=True):
            if output.accumulates:
                value = self.over_devices(kernel, output.node.op, value, streams)
            if output.node.op == "peak":
                value = xp.maximum(before, value)
            elif output.node.op == "total":
                value = self.add_words(before, value)
            elif output.node.level is Level.GROUP:
                value = xp.reshape(value, before.shape)
            elif tuple(value.shape) != tuple(before.shape):
                value = xp.reshape(xp.broadcast_to(value, shape), before.shape)
            results.append(xp.where(given[kernel.guard], value, before) if kernel.guard else value)
        return results

    def _in_blocks(self, shape: Shape, node: Node, operands: list[Array]) -> Array:
        if node.op == "block_max":
            return self._block_max(self.xp.broadcast_to(operands[0], shape))
        if node.level is Level.ELEMENT:
            pairs = zip(node.args, operands, strict=True)
            operands = [self._spread(x, shape) if a.level is Level.GROUP else x for a, x in pairs]
        return self.apply(node, operands)

    def over_devices(self, kernel: Kernel, op: str, share: Array, streams: list[Array]) -> Array:
        """A "peak" or a "total" of a whole leaf, given `share`: that of this device's shard."""
        return share

    def add_words(self, a: Array, b: Array) -> Array:
        """The sum of two 64-bit integers, each a low and a high word."""
        low, top = a[0] + b[0], self.array(-(2**31), "int32")
        carry = self.library.convert((low ^ top) < (a[0] ^ top), "int32")
        return self.xp.stack([low, a[1] + b[1] + carry])

    def _block_max(self, values: Array) -> Array:
        xp = self.xp
        flat = xp.reshape(values, (-1,))
        padding = self.array([0] * (-flat.shape[0] % BLOCK), "int32")
        return xp.max(xp.reshape(xp.concat([flat, padding]), (-1, BLOCK)), axis=1)

    def _spread(self, blocks: Array, shape: Shape) -> Array:
        """One value for each block, repeated for each of the block's elements."""
        xp = self.xp
        column = xp.reshape(blocks, (-1, 1))
        flat = xp.reshape(xp.broadcast_to(column, (column.shape[0], BLOCK)), (-1,))
        return xp.reshape(flat[: int(np.prod(shape))], shape)


def _real_shape(spec: Spec) -> Shape:
    return (*spec.shape, 2) if spec.dtype in dtypes.COMPONENTS else spec.shape
