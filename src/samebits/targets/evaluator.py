"""Computes the nodes of a graph one at a time, through the array API."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from samebits.arrays import dtypes
from samebits.arrays.finding import find_library
from samebits.arrays.library import Array, Library, Shape
from samebits.graph.kernel import Kernel
from samebits.graph.lowering import lower
from samebits.graph.node import Node

_OPERATORS: dict[str, Callable[..., Array]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{op: getattr(operator, op) for op in ("lt", "le", "eq", "ne", "floordiv")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "sar": operator.rshift,
}


class Evaluator:
    """Evaluates graphs on the arrays of one library and device."""

    def __init__(self, library: Library, device: Any = None) -> None:
        self.library, self.xp, self.device = library, library.xp, device
        self._operation = functools.lru_cache(maxsize=1 << 16)(self.operation)

    def lower(self, kernel: Kernel) -> Kernel:
        """The kernel as this interpreter runs it."""
        return lower(kernel, compiled=False)

    def array(self, values: Any, dtype: str) -> Array:
        """Python numbers as an array on the device. CUDA divides inexactly by a CPU scalar."""
        with np.errstate(all="ignore"):
            return self.library.from_numpy(np.asarray(values, dtypes.NUMPY[dtype]), self.device)

    def number(self, value: Any, dtype: str) -> Array:
        """One of a call's numbers: a Python number or an array of no dimensions."""
        if find_library(value) is not self.library:
            return self.array(float(value), dtype)
        return self.xp.asarray(self.library.convert(value, dtype), device=self.device)

    def operation(self, node: Node) -> Callable[..., Array]:
        """The function that computes a node from its operands."""
        library = self.library
        match node.op:
            case "const":
                constant = self.array(node.attr, node.dtype)
                return lambda: constant
            case "shr":
                kept = 8 * dtypes.itemsize(node.dtype) - node.args[1].attr
                mask = self.array((1 << kept) - 1, node.dtype)
                return lambda x, count: (x >> count) & mask
            case "convert":
                return lambda x: library.convert(x, node.dtype)
            case "bitcast":
                return lambda x: library.bitcast(x, node.dtype)
            case "call":  # Only in a graph that is not lowered.
                return functools.partial(node.attr.model, library)
            case "at_least":
                return lambda x: x
            case "word":
                return lambda x: x[..., node.attr]
            case "sqrt":
                return library.sqrt
            case "where" | "copysign":
                return getattr(self.xp, node.op)  # type: ignore[no-any-return]
            case "peak":
                return self.xp.max  # type: ignore[no-any-return]
            case "total":
                return self.total
        return _OPERATORS[node.op]

    def apply(self, node: Node, operands: list[Array]) -> Array:
        """A node's value, from those of its operands."""
        return self._operation(node)(*operands)

    def fold(self, add: Callable[[Array, Array], Array], terms: Array) -> Array:
        """The sum along the first axis, from first to last."""
        return functools.reduce(add, (terms[i, ...] for i in range(terms.shape[0])))

    def scan(
        self,
        step: Callable[..., tuple[Sequence[Array], Sequence[Array]]],
        state: Sequence[Array],
        items: Sequence[Array],
        sources: Sequence[Array],
    ) -> tuple[Sequence[Array], Sequence[Array]]:
        """As `jax.lax.scan`: call `step` along the first axis of `items`.

        `step` takes the state and one element of each item, and returns a new state and outputs.
        `sources` are the arrays that it closes over. Returns the last state and stacked outputs.
        """
        outputs = []
        for i in range(items[0].shape[0]):
            state, new = step(state, *(x[i, ...] for x in items))
            outputs.append(new)
        return state, [self.xp.stack(column) for column in zip(*outputs, strict=True)]

    def call(self, kernel: Kernel, inputs: Mapping[str, Array]) -> list[Array]:
        """The outputs of a kernel that works element by element, for the array in each slot."""
        kernel = self.lower(kernel)
        given = {node: inputs[node.attr] for node in kernel.inputs}
        return self.evaluate(kernel.nodes, given, kernel.roots, self.apply)

    def evaluate(
        self,
        nodes: list[Node],
        given: dict[Node, Array],
        wanted: list[Node],
        compute: Callable[[Node, list[Array]], Array],
    ) -> list[Array]:
        """The values of `wanted`. Other values are dropped after their last use."""
        values, kept = dict(given), set(wanted)
        last_user = {arg: node for node in nodes if node not in given for arg in node.args}
        for node in nodes:
            if node in given:
                continue
            values[node] = compute(node, [values[arg] for arg in node.args])
            for arg in node.args:
                if last_user[arg] is node and arg not in kept:
                    values.pop(arg, None)
        return [values[node] for node in wanted]

    def index(self, shape: Shape) -> Array:
        """Each element's row-major position, wrapped to int32."""
        position = self.array(0, "int32")
        for axis, length in enumerate(shape):
            steps = self.library.convert(self.xp.arange(length, device=self.device), "int32")
            steps = self.xp.reshape(steps, (length,) + (1,) * (len(shape) - axis - 1))
            position = position * self.array(np.int64(length).astype(np.int32), "int32") + steps
        return position

    def total(self, values: Array) -> Array:
        """The exact sum of int32 values, as a low and a high word."""
        total = self.xp.sum(values, dtype=self.library.dtype("int64"))
        return self.library.convert(self.xp.stack([total, total >> 32]), "int32")
