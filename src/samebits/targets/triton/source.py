"""Writes Triton's Python: functions, control flow, and the expression for each node."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from samebits.arrays import dtypes
from samebits.graph.kernel import Kernel
from samebits.graph.lowering import LOOSE
from samebits.graph.node import COMPARISONS, Level, Node

Values: TypeAlias = dict[Node, str]
"""The variable that holds each node."""
VECTOR_BYTES = 16

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "shl": "<<", "sar": ">>"}
_SYMBOLS |= {"and": "&", "or": "|", "xor": "^", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}


class Source(NamedTuple):
    """A generated kernel. All that it is given is 64-bit words, which go by names."""

    name: str
    text: str
    warps: int
    parameters: tuple[str, ...]
    columns: tuple[str, ...] = ()
    """The words that each leaf has in the table, one column after another."""
    stages: int = 1
    """Triton's `num_stages`: how many turns of a loop around a dot have their loads in flight."""


def type_of(dtype: str) -> str:
    """The Triton type of a value. A half float is held as its bits."""
    return "tl." + ("int1" if dtype == "bool" else "int16" if dtype in dtypes.HALVES else dtype)


def multiple(x: str, unit: int) -> str:
    """`x` rounded down to a multiple of a power of two, in a way that Triton can see."""
    bits = unit.bit_length() - 1
    return f"({x} >> {bits} << {bits})" if bits else x


def pointer(address: str, dtype: str, *, aligned: bool = False) -> str:
    """An address as a pointer.

    An `aligned` one is rounded down as well, so that a false promise shows in the interpreter.
    """
    kind = f"tl.pointer_type({type_of('int8' if dtype == 'bool' else dtype)})"
    if aligned:
        return f"tl.multiple_of({multiple(address, 16)}.to({kind}), 16)"
    return f"{address}.to({kind})"


class Routine:
    """One kernel under construction. Every value gets a variable of its own."""

    def __init__(self, name: str, warps: int, stages: int = 1) -> None:
        self._name, self._warps, self._stages = name, warps, stages
        self._parameters: dict[str, str] = {}
        self._constants: Values = {}
        self._counter = itertools.count()
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._depth = 1

    def parameter(self, word: str) -> str:
        """A word that the launch passes by value."""
        name = "".join(c if c.isascii() and c.isalnum() else "_" for c in word)
        return self._parameters.setdefault(word, f"{name}_{len(self._parameters)}")

    def do(self, statement: str) -> None:
        """Append a statement."""
        self._lines.append("    " * self._depth + statement)

    def name(self) -> str:
        """A variable that is not in use."""
        return f"v{next(self._counter)}"

    def let(self, expression: str) -> str:
        """Append an assignment, and return its variable."""
        name = self.name()
        self.do(f"{name} = {expression}")
        return name

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        """The body of an `if`, `else` or `while`."""
        self.do(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    @contextlib.contextmanager
    def loop(self, begin: str, end: str, step: int) -> Iterator[str]:
        """Code for each int64 from `begin` up to `end`. `begin` is a multiple of `step`."""
        counter = self.name()
        with self.block(f"for {counter} in range({begin}, {end}, {step})"):
            yield self.let(multiple(f"tl.cast({counter}, tl.int64)", step))

    def load(self, place: str, dtype: str, mask: str | None = None) -> str:
        """Read through a pointer. What a mask leaves out reads as zero."""
        loaded = f"tl.load({place}, {mask}, 0)" if mask else f"tl.load({place})"
        return self.let(f"{loaded} != 0" if dtype == "bool" else loaded)

    def store(self, place: str, value: str, dtype: str, mask: str | None = None) -> None:
        """The inverse of `load`."""
        self.do(f"tl.store({place}, {value}{'.to(tl.int8)' * (dtype == 'bool')}, {mask})")

    def constant(self, node: Node) -> str:
        """A `const` node. A float goes by its bits, which keeps the sign of a zero."""
        if node not in self._constants:
            if node.dtype in dtypes.WIDE:
                integer = dtypes.FORMATS[node.dtype].integer
                bits = np.array(node.attr, node.dtype).view(integer)
                text = f"tl.full((), {bits}, tl.{integer}).to(tl.{node.dtype}, bitcast=True)"
            else:
                text = f"tl.full((), {node.attr}, {type_of(node.dtype)})"
            self._constants[node] = self.name()
            self._entry.append(f"    {self._constants[node]} = {text}  # {node.attr}")
        return self._constants[node]

    def compute(self, node: Node, values: Mapping[Node, str]) -> str:
        """The variable for a node that works element by element."""
        return self.constant(node) if node.op == "const" else self.let(_expression(node, values))

    def inline(self, kernel: Kernel, x: str) -> str:
        """The result of a lowered kernel that has one input, and works element by element."""
        values = {kernel.inputs[0]: x}
        for node in kernel.nodes:
            if node not in values:
                values[node] = self.compute(node, values)
        return values[kernel.roots[0]]

    def source(self, columns: tuple[str, ...] = ()) -> Source:
        """The finished kernel."""
        head = f"def {self._name}({', '.join(self._parameters.values())}):"
        text = "\n".join([head, *self._entry, *self._lines, ""])
        return Source(self._name, text, self._warps, tuple(self._parameters), columns, self._stages)


def _expression(node: Node, values: Mapping[Node, str]) -> str:
    args, kind = [values[arg] for arg in node.args], type_of(node.dtype)
    x, y = args[0], args[-1]
    match node.attr.name if node.op == "call" else node.op:
        case "where":
            return f"tl.where({', '.join(args)})"
        case "convert":
            return f"{x}.to({kind})"
        case "bitcast":
            return f"{x}.to({kind}, bitcast=True)"
        case "from_float16":
            return f"{x}.to(tl.float16, bitcast=True).to({kind})"
        case "to_float16":
            return f"{x}.to(tl.float16).to({kind}, bitcast=True)"
        case "shr":
            return f"({x}.to(tl.u{node.dtype}) >> {node.args[1].attr}).to({kind})"
        case "neg":  # Some releases of Triton take -x for 0 - x, which is never -0.
            return f"{x} * -1.0"
        case "abs":
            return f"tl.abs({x})"
        case "copysign":
            integer, top = dtypes.FORMATS[node.dtype].integer, 8 * dtypes.itemsize(node.dtype) - 1
            size, sign = (f"{v}.to(tl.{integer}, bitcast=True)" for v in (f"tl.abs({x})", y))
            return f"({size} | {sign} & {-1 << top}).to({kind}, bitcast=True)"
        case "sqrt":  # The plain root and quotient are approximate, though only in float32.
            return f"tl.sqrt_rn({x})" if node.dtype == "float32" else f"tl.sqrt({x})"
        case "div":
            is_plain = node.dtype == "float64" or node.attr == LOOSE
            return f"{x} / {y}" if is_plain else f"tl.div_rn({x}, {y})"
        case "add" | "sub" | "mul" if node.dtype not in dtypes.WIDE:
            return f"tl.{node.op}({x}, {y}, sanitize_overflow=False)"
        case "mul" if node.dtype == "float32" and node.attr != LOOSE:  # It must never be fused.
            return f"times({x}, {y})"
        case "add" | "sub" if node.attr == LOOSE and (fused := _fused(node, values)):
            return fused
        case op if op in COMPARISONS and node.level < Level.ELEMENT:
            # The interpreter would broadcast a bare comparison in the dtype of its operands.
            return f"tl.where({x} {_SYMBOLS[op]} {y}, True, False)"
    return f"{x} {_SYMBOLS[node.op]} {y}"


def _fused(node: Node, values: Mapping[Node, str]) -> str | None:
    """An explicit `tl.fma`, if one fits. `enable_fp_fusion` would fuse in `exp` and `log` too."""
    signs = "", "-" * (node.op == "sub")
    for i, product in enumerate(node.args):
        if product.op == "mul" and product.attr == LOOSE:
            a, b, c = (values[arg] for arg in (*product.args, node.args[1 - i]))
            return f"tl.fma({signs[i]}{a}, {b}, {signs[1 - i]}{c})"
    return None
