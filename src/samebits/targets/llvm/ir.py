"""Writes LLVM's text form: functions, control flow, and the instruction for each node."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from samebits.arrays import dtypes
from samebits.graph.kernel import Kernel
from samebits.graph.lowering import LOOSE
from samebits.graph.node import Node

_TYPES = {"bool": "i1", "float32": "float", "float64": "double"}  # The rest are held as integers.
_INTEGER = {"add": "add", "sub": "sub", "mul": "mul", "and": "and", "or": "or", "xor": "xor"}
_INTEGER |= {"shl": "shl", "shr": "lshr", "sar": "ashr", "floordiv": "udiv"}
_INTEGER |= {"lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq", "ne": "icmp ne"}
# No instruction has a fast-math flag, so each rounds once, in the order written.
_FLOAT = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT |= {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"}
_INTRINSICS = {"sqrt": "sqrt", "abs": "fabs", "copysign": "copysign"}


class Local(NamedTuple):
    """A value in the function being written. It prints as LLVM writes an operand."""

    element: str
    lanes: int
    """0 for a scalar."""
    name: str

    @property
    def type(self) -> str:
        """The value's LLVM type."""
        return type_of(self.element, self.lanes)

    @property
    def suffix(self) -> str:
        """How the name of an intrinsic spells the type."""
        element = {"float": "f32", "double": "f64"}.get(self.element, self.element)
        return f"v{self.lanes}{element}" if self.lanes else element

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def element_of(dtype: str) -> str:
    """The LLVM type of one element of a dtype."""
    return _TYPES.get(dtype) or f"i{8 * dtypes.itemsize(dtype)}"


def type_of(element: str, lanes: int) -> str:
    """The LLVM type of a vector, or of a scalar for 0 lanes."""
    return f"<{lanes} x {element}>" if lanes else element


def literal(value: int, element: str = "i64", lanes: int = 0) -> Local:
    """An integer constant, in every lane."""
    return vector([value] * lanes, element) if lanes else Local(element, 0, str(value))


def vector(values: Iterable[int], element: str = "i32") -> Local:
    """A constant vector of integers."""
    items = [f"{element} {value}" for value in values]
    return Local(element, len(items), f"<{', '.join(items)}>")


class Routine:
    """One function under construction."""

    def __init__(self, name: str, parameters: dict[str, str], *, internal: bool = False) -> None:
        self.name = name
        self.parameters = [Local(element, 0, f"%{p}") for p, element in parameters.items()]
        self._internal = internal
        self._counter = itertools.count()
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._globals: dict[str, None] = {}
        self._constants: dict[tuple[Node, int], Local] = {}

    def do(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self._lines.append(f"  {instruction}")

    def let(self, element: str, lanes: int, instruction: str) -> Local:
        """Append an instruction, and return its result."""
        result = Local(element, lanes, f"%v{next(self._counter)}")
        self.do(f"{result.name} = {instruction}")
        return result

    def op(self, instruction: str, a: Local, b: Local | int) -> Local:
        """A binary instruction or a comparison."""
        right = literal(b, a.element, a.lanes) if isinstance(b, int) else b
        element = "i1" if "cmp" in instruction else a.element
        return self.let(element, a.lanes, f"{instruction} {a}, {right.name}")

    def cast(self, instruction: str, x: Local, element: str) -> Local:
        """A conversion of each lane."""
        return self.let(element, x.lanes, f"{instruction} {x} to {type_of(element, x.lanes)}")

    def reshape(self, x: Local, element: str, lanes: int) -> Local:
        """A bitcast to a type that may have another number of lanes."""
        return self.let(element, lanes, f"bitcast {x} to {type_of(element, lanes)}")

    def select(self, condition: Local, a: Local, b: Local) -> Local:
        """`a` where the condition holds, else `b`."""
        return self.let(a.element, a.lanes, f"select {condition}, {a}, {b}")

    def shuffle(self, a: Local, b: Local, picks: Iterable[int]) -> Local:
        """Lanes picked from two vectors."""
        mask = vector(picks)
        return self.let(a.element, mask.lanes, f"shufflevector {a}, {b}, {mask}")

    def splat(self, x: Local, lanes: int) -> Local:
        """A scalar in every lane. A vector is returned as it is."""
        if x.lanes == lanes:
            return x
        one = self.let(x.element, 1, f"insertelement <1 x {x.element}> poison, {x}, i32 0")
        return self.shuffle(one, one, [0] * lanes)

    def intrinsic(self, name: str, *args: Local, lanes: int | None = None) -> Local:
        """A call of `llvm.<name>`, overloaded on the first argument."""
        first = args[0]
        lanes = first.lanes if lanes is None else lanes
        symbol = f"@llvm.{name}.{first.suffix}"
        return self.let(
            first.element, lanes, self.declared(type_of(first.element, lanes), symbol, args)
        )

    def effect(self, name: str, *args: Local) -> None:
        """A call of `llvm.<name>` that has no result."""
        self.do(self.declared("void", f"@llvm.{name}", args))

    def declared(self, returned: str, symbol: str, args: Sequence[Local]) -> str:
        """The text of a call, whose function the module then declares."""
        self._globals[f"declare {returned} {symbol}({', '.join(a.type for a in args)})"] = None
        return f"call {returned} {symbol}({', '.join(map(str, args))})"

    def copy(self, target: Local, source: Local, size: Local) -> None:
        """Copy bytes between places that do not overlap."""
        self.effect("memcpy.p0.p0.i64", target, source, size, literal(0, "i1"))

    def clear(self, target: Local, size: Local, byte: int = 0) -> None:
        """Set bytes to zero, or to another value."""
        self.effect("memset.p0.i64", target, literal(byte, "i8"), size, literal(0, "i1"))

    def prefetch(self, pointer: Local, cache: int) -> None:
        """Prefetch a line into the L1 or L2 cache. No address can make this hint fault."""
        flags = (literal(x, "i32") for x in (0, 4 - cache, 1))  # To read, how near, data.
        self.effect("prefetch.p0", pointer, *flags)

    def at(self, pointer: Local, index: Local | int, stride: int = 1) -> Local:
        """The address `index * stride` bytes past `pointer`."""
        offset = literal(index) if isinstance(index, int) else index
        return self.let("ptr", 0, f"getelementptr [{stride} x i8], {pointer}, {offset}")

    def load(self, pointer: Local, element: str, lanes: int = 0) -> Local:
        """Read memory of any alignment."""
        return self.let(element, lanes, f"load {type_of(element, lanes)}, {pointer}, align 1")

    def store(self, value: Local, pointer: Local) -> None:
        """Write memory of any alignment."""
        self.do(f"store {value}, {pointer}, align 1")

    def load_array(
        self,
        pointer: Local,
        element: str,
        lanes: int,
        count: Local | None = None,
        skip: Local | None = None,
    ) -> Local:
        """Read an array's elements, where a bool is a byte.

        With a `count`, only those from `skip` up to it are touched, and the rest are zeros.
        """
        if element == "i1":
            return self.op("icmp ne", self.load_array(pointer, "i8", lanes, count, skip), 0)
        if count is None:
            return self.load(pointer, element, lanes)
        zeros = Local(element, lanes, "zeroinitializer")
        mask = self.first(count, lanes)
        mask = self.op("xor", mask, self.first(skip, lanes)) if skip else mask
        args = (pointer, literal(1, "i32"), mask, zeros)
        symbol = f"@llvm.masked.load.{zeros.suffix}.p0"
        return self.let(element, lanes, self.declared(zeros.type, symbol, args))

    def store_array(
        self, value: Local, pointer: Local, count: Local | None = None, every: int = 1
    ) -> None:
        """The inverse of `load_array`. With a count, it stores only lanes that `every` divides."""
        if value.element == "i1":
            value = self.cast("zext", value, "i8")
        if count is None:
            self.store(value, pointer)
        else:
            args = (value, pointer, literal(1, "i32"), self.first(count, value.lanes, every))
            self.effect(f"masked.store.{value.suffix}.p0", *args)

    def gather(self, pointer: Local, offsets: Local, element: str) -> Local:
        """Read an element at each of some offsets, in bytes."""
        places, like = self._places(pointer, offsets), Local(element, offsets.lanes, "poison")
        args = (places, literal(1, "i32"), literal(1, "i1", like.lanes), like)
        symbol = f"@llvm.masked.gather.{like.suffix}.v{like.lanes}p0"
        return self.let(element, like.lanes, self.declared(like.type, symbol, args))

    def scatter(self, value: Local, pointer: Local, offsets: Local, count: Local) -> None:
        """The inverse of `gather`, for the first lanes."""
        args = self._places(pointer, offsets), literal(1, "i32"), self.first(count, value.lanes)
        self.effect(f"masked.scatter.{value.suffix}.v{value.lanes}p0", value, *args)

    def _places(self, pointer: Local, offsets: Local) -> Local:
        return self.let("ptr", offsets.lanes, f"getelementptr i8, {pointer}, {offsets}")

    def first(self, count: Local, lanes: int, every: int = 1) -> Local:
        """A mask of the lanes below `count` that `every` divides."""
        bound = self.splat(self.cast("trunc", count, "i32"), lanes)
        numbers = (2**31 - 1 if i % every else i for i in range(lanes))
        return self.op("icmp slt", vector(numbers), bound)

    def word(self, table: Local, index: Local | int, element: str = "i64") -> Local:
        """An entry of a table of 64-bit words."""
        return self.load(self.at(table, index, 8), element)

    def stack(self, size: int) -> Local:
        """Uninitialised bytes that last until the function returns."""
        with self._in_entry():
            return self.let("ptr", 0, f"alloca [{size} x i8], align 64")

    def variable(self, initial: Local) -> Cell:
        """A value that changes from one pass of a loop to the next."""
        with self._in_entry():
            variable = Cell(self, self.let("ptr", 0, f"alloca {initial.type}"), initial)
        variable.set(initial)
        return variable

    @contextlib.contextmanager
    def _in_entry(self) -> Iterator[None]:
        lines, self._lines = self._lines, self._entry
        yield
        self._lines = lines

    @contextlib.contextmanager
    def when(self, condition: Local) -> Iterator[None]:
        """Code that runs only if the condition holds."""
        label = f"when{next(self._counter)}"
        self.do(f"br {condition}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.do(f"br label %{label}.end\n{label}.end:")

    @contextlib.contextmanager
    def either(self, condition: Local) -> Iterator[Callable[[], None]]:
        """An if-else. Calling what it yields ends the first branch and begins the second."""
        label = f"either{next(self._counter)}"
        self.do(f"br {condition}, label %{label}, label %{label}.else\n{label}:")
        yield lambda: self.do(f"br label %{label}.end\n{label}.else:")
        self.do(f"br label %{label}.end\n{label}.end:")

    @contextlib.contextmanager
    def loop(self, begin: Local, end: Local, step: Local | int = 1) -> Iterator[Local]:
        """Code that runs for each counter value from `begin` up to `end`."""
        label, counter = f"loop{next(self._counter)}", self.variable(begin)
        self.do(f"br label %{label}\n{label}:")
        current = counter.get()
        more = self.op("icmp slt", current, end)
        self.do(f"br {more}, label %{label}.body, label %{label}.end\n{label}.body:")
        yield current
        counter.set(self.op("add nsw", current, step))
        self.do(f"br label %{label}\n{label}.end:")

    def constant(self, node: Node, lanes: int) -> Local:
        """A `const` node. Floats are hidden from LLVM, whose folding knows of no flush mode."""
        element = element_of(node.dtype)
        if node.dtype not in dtypes.WIDE:
            return literal(int(node.attr), element, lanes)
        if (node, lanes) not in self._constants:
            integer = dtypes.FORMATS[node.dtype].integer
            bits = np.array(node.attr, node.dtype).view(integer)
            symbol = f"@{self.name}.{len(self._constants)}"
            self._globals[f"{symbol} = private constant {element_of(integer)} {bits}"] = None
            with self._in_entry():
                value = self.let(element, 0, f"load volatile {element}, ptr {symbol}")
                self._constants[node, lanes] = self.splat(value, lanes)
        return self._constants[node, lanes]

    def compute(self, node: Node, args: Sequence[Local]) -> Local:
        """The instruction for a node that works lane by lane."""
        x, element = args[0], element_of(node.dtype)
        is_float = node.args[0].dtype in dtypes.WIDE
        if node.op == "where":
            return self.select(*args)
        if node.op == "bitcast":
            return self.cast("bitcast", x, element)
        if node.op == "convert":
            return self._convert(x, node.args[0].dtype, node.dtype)
        if node.op == "call" and node.attr.name == "from_float16":
            return self.cast("fpext", self.cast("bitcast", x, "half"), element)
        if node.op == "call" and node.attr.name == "to_float16":
            return self.cast("bitcast", self.cast("fptrunc", x, "half"), element)
        if node.op in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[node.op], *args)
        if node.op == "neg":
            return self.let(element, x.lanes, f"fneg {x}")
        instruction = (_FLOAT if is_float else _INTEGER)[node.op]
        return self.op(instruction + (" contract" if node.attr == LOOSE else ""), *args)

    def inline(self, kernel: Kernel, x: Local) -> Local:
        """The result of a lowered kernel whose only input is `x`."""
        values: dict[Node, Local] = {}
        for node in kernel.nodes:
            if node.op in ("input", "const"):
                values[node] = x if node.op == "input" else self.constant(node, x.lanes)
            else:
                values[node] = self.compute(node, [values[arg] for arg in node.args])
        return values[kernel.roots[0]]

    def _convert(self, x: Local, source: str, target: str) -> Local:
        element, grows = element_of(target), dtypes.itemsize(target) > dtypes.itemsize(source)
        if source in dtypes.WIDE and target in dtypes.WIDE:
            return self.cast("fpext" if grows else "fptrunc", x, element)
        if source in dtypes.WIDE:  # Out of range it gives poison, which must not spread.
            return self.let(element, x.lanes, f"freeze {self.cast('fptosi', x, element)}")
        signed = source.startswith("int")
        if target in dtypes.WIDE:
            return self.cast("sitofp" if signed else "uitofp", x, element)
        return self.cast(("sext" if signed else "zext") if grows else "trunc", x, element)

    def parts(self) -> list[str]:
        """The declarations that the function needs, then its definition."""
        head = f"{'internal ' * self._internal}void @{self.name}"
        head += f"({', '.join(map(str, self.parameters))}) {'noinline ' * self._internal}#0"
        body = "\n".join([*self._entry, *self._lines])
        return [*self._globals, f"define {head} {{\n{body}\n  ret void\n}}"]


class Cell(NamedTuple):
    """A place on the stack, which LLVM turns into a register."""

    function: Routine
    pointer: Local
    like: Local

    def get(self) -> Local:
        """The current value."""
        return self.function.load(self.pointer, self.like.element, self.like.lanes)

    def set(self, value: Local) -> None:
        """Replace the value."""
        self.function.store(value, self.pointer)


def module(*functions: Routine) -> str:
    """The text of a module with these functions."""
    return "\n".join(dict.fromkeys(part for function in functions for part in function.parts()))
