"""Symbolic values. Python's operators on them build a graph instead of computing."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, TypeAlias, TypeVar

from samebits.arrays import dtypes
from samebits.arrays.library import Shape
from samebits.graph import tensors
from samebits.graph.node import COMPARISONS, Node, make

Operand: TypeAlias = "Value | float"
_Axes: TypeAlias = int | Sequence[int] | None
_Binary = TypeVar("_Binary", bound=Callable[..., "Value"])


def _operator(op: str, *, swap: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return apply(op, other, self) if swap else apply(op, self, other)

    return method


class Value:
    """A number that is not known yet. A Python number beside it takes its dtype.

    In a rule it is also a tensor, with some of NumPy's methods. A reduction keeps its axes.
    """

    __slots__ = ("node",)
    __array_ufunc__ = None  # Makes NumPy's scalars defer to our operators.
    _power: ClassVar[Callable[[Value, Operand], Value]]  # See `power_operator`.

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def dtype(self) -> str:
        """The name of the dtype."""
        return self.node.dtype

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __and__, __rand__ = _operator("and"), _operator("and", swap=True)
    __or__, __ror__ = _operator("or"), _operator("or", swap=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", swap=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    __lshift__ = _operator("shl")
    __rshift__ = _operator("shr")

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return apply("ne", self, other)

    def __neg__(self) -> Value:
        return apply("neg", self) if self.dtype in dtypes.WIDE else 0 - self

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype == "bool" else -1)

    def __pow__(self, exponent: Operand) -> Value:
        return Value._power(self, exponent)

    def __rpow__(self, base: float) -> Value:
        return const(base, self.dtype) ** self

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a traced value cannot steer Python's `if`, `and`, `or`, `min` or `max`; "
            "use samebits.ops.where, minimum or maximum, or the operators & | ~"
        )

    def __float__(self) -> NoReturn:
        raise TypeError("a traced value is not a number yet; use the functions of samebits.ops")

    def __repr__(self) -> str:
        return f"Value({self.dtype})"

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return tensors.current().shape_of(self.node)

    @property
    def ndim(self) -> int:
        """How many axes there are."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """How many elements there are."""
        return math.prod(self.shape)

    def _reduced(self, kind: str, axis: _Axes, keepdims: bool) -> Value:
        if not keepdims:
            raise ValueError("a reduction always keeps its axes; reshape the result instead")
        return Value(tensors.current().reduce(kind, self.node, axis))

    def sum(self, axis: _Axes = None, *, keepdims: bool = True) -> Value:
        """The sum along some axes, or all, in the order of `samebits.sum`."""
        return self._reduced("sum", axis, keepdims)

    def mean(self, axis: _Axes = None, *, keepdims: bool = True) -> Value:
        """The sum, divided by the number of its terms."""
        if (total := self.sum(axis, keepdims=keepdims)).node is self.node:
            return self
        return total / Value(tensors.current().count(self.node, total.node))

    def norm(self, *, axis: _Axes = None, keepdims: bool = True) -> Value:
        """The Euclidean norm. `axis` is keyword-only, since torch's first argument is the order."""
        return sqrt((self * self).sum(axis, keepdims=keepdims))

    def max(self, axis: _Axes = None, *, keepdims: bool = True) -> Value:
        """The largest value, or NaN if any is."""
        return self._reduced("max", axis, keepdims)

    def min(self, axis: _Axes = None, *, keepdims: bool = True) -> Value:
        """The smallest value, or NaN if any is."""
        return self._reduced("min", axis, keepdims)

    def __matmul__(self, other: Value) -> Value:
        return Value(tensors.current().matmul(*(x.node for x in lift(self, other))))

    def transpose(self, order: Sequence[int]) -> Value:
        """The same values, with the old axis `order[i]` as axis i."""
        return Value(tensors.current().transpose(self.node, order))

    @property
    def T(self) -> Value:
        """The axes in reverse."""
        return self.transpose(range(self.ndim)[::-1])

    @property
    def mT(self) -> Value:
        """The last two axes swapped."""
        return self.transpose([*range(self.ndim - 2), -1, -2])

    def reshape(self, *shape: Any) -> Value:
        """The same values in another shape, given as lengths or as one tuple. One may be -1."""
        return Value(tensors.current().reshape(self.node, shape[0] if len(shape) == 1 else shape))


def power_operator(function: _Binary) -> _Binary:
    """Register `function` as `Value.__pow__`. It lives in `powers`, which imports this module."""
    Value._power = function
    return function


def const(number: float, dtype: str) -> Value:
    """A constant. A float is rounded to `dtype` and flushed; an integer wraps."""
    if dtype in dtypes.WIDE:
        number = dtypes.rounded(number, dtype)
        if abs(number) < 2.0 ** dtypes.FORMATS[dtype].min_exponent:
            number *= 0.0
    elif not isinstance(number, numbers.Integral):
        raise TypeError(f"{number!r} cannot be combined with a {dtype} value")
    elif dtype == "bool":
        number = bool(number)
    else:
        half = 1 << (8 * dtypes.itemsize(dtype) - 1)
        number = (int(number) + half) % (2 * half) - half
    return Value(make("const", dtype, attr=number))


def lift(*operands: Operand) -> list[Value]:
    """The operands as values, each Python number in the dtype of the first value."""
    dtype = next((x.dtype for x in operands if isinstance(x, Value)), None)
    for x in operands:
        if not isinstance(x, Value | numbers.Real):
            raise TypeError(f"a {type(x).__name__} cannot be combined with a traced value")
    if dtype is None:
        raise TypeError("at least one operand must be a traced value")
    return [x if isinstance(x, Value) else const(x, dtype) for x in operands]


def apply(op: str, *operands: Operand) -> Value:
    """An operation whose operands share one dtype."""
    args = tuple(x.node for x in lift(*operands))
    return Value(make(op, "bool" if op in COMPARISONS else args[0].dtype, args))


def where(condition: Value | bool, if_true: Operand, if_false: Operand) -> Value:
    """`if_true` where `condition` holds, else `if_false`. Both are always computed."""
    if isinstance(condition, bool):
        return lift(if_true, if_false)[not condition]
    if not isinstance(if_true, Value) and not isinstance(if_false, Value):
        # Two numbers take the dtype of the values that the condition compares.
        compared = condition.node
        while compared.dtype == "bool" and compared.args:
            compared = compared.args[0]
        if_true = const(if_true, compared.dtype)
    a, b = lift(if_true, if_false)
    return Value(make("where", a.dtype, (condition.node, a.node, b.node)))


def sqrt(x: Value) -> Value:
    """The correctly rounded square root."""
    return apply("sqrt", x)


def is_nan(x: Value) -> Value:
    """Whether `x` is NaN."""
    return x != x


def is_finite(x: Value) -> Value:
    """Whether `x` is neither infinite nor NaN."""
    return abs(x) < float("inf")


def maximum(a: Operand, b: Operand) -> Value:
    """The larger value, `b` if they are equal, and NaN if either is NaN."""
    a, b = lift(a, b)
    return where((a > b) | is_nan(a) if _may_be_nan(a) else a > b, a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller value, `b` if they are equal, and NaN if either is NaN."""
    a, b = lift(a, b)
    return where((a < b) | is_nan(a) if _may_be_nan(a) else a < b, a, b)


def _may_be_nan(x: Value) -> bool:
    return x.dtype in dtypes.WIDE and (x.node.op != "const" or x.node.attr != x.node.attr)


def clip(x: Value, low: Operand, high: Operand) -> Value:
    """`x` held between `low` and `high`. NaN stays NaN."""
    return minimum(high, maximum(low, x))


def sign(x: Value) -> Value:
    """1 or -1 by the sign of `x`. Zeros and NaN are returned as they are."""
    return where(x > 0, 1, where(x < 0, -1, stop_gradient(x)))


def convert(x: Value, dtype: str) -> Value:
    """`x` as another dtype. A float that an integer dtype cannot hold gives an arbitrary value."""
    return x if x.dtype == dtype else Value(make("convert", dtype, (x.node,)))


def bitcast(x: Value, dtype: str) -> Value:
    """The bits of `x` read as another dtype of the same width."""
    return Value(make("bitcast", dtype, (x.node,)))


def bits_of(x: Value) -> Value:
    """The bits of a float as a signed integer."""
    return bitcast(x, dtypes.FORMATS[x.dtype].integer)


def signed(x: Value) -> Value:
    """Any integer as an int32 or int64. An unsigned one that is too large becomes negative."""
    if dtypes.itemsize(x.dtype) < 4:
        return convert(x, "int32")
    return bitcast(x, x.dtype[1:]) if x.dtype.startswith("u") else x


def at_least(x: Value, exponent: int) -> Value:
    """`x`, with the promise that it is 0 or |x| >= 2^exponent, so that flushes can be left out."""
    return Value(make("at_least", x.dtype, (x.node,), exponent))


def word(pair: Value, which: int) -> Value:
    """The low (0) or high (1) int32 of an input that holds two."""
    return Value(make("word", "int32", (pair.node,), which))


Slopes: TypeAlias = Callable[..., Sequence["Value | float | None"]]
"""`slopes(result, *operands)`: the partial derivative by each operand, or None where it is 0."""


@dataclasses.dataclass(frozen=True, eq=False)
class Composite:
    """A function that stays one node of the graph until a target lowers it.

    A target may run an instruction that gives the same bits in its place, and no derivative looks
    into the definition, which may manipulate bits.
    """

    definition: Callable[..., Value]
    model: Callable[..., Any]
    """`model(library, *arrays)`: the same function in JAX's operations, to differentiate a step."""
    slopes: Slopes | None

    @property
    def name(self) -> str:
        """The name of the defining function."""
        return self.definition.__name__

    def __repr__(self) -> str:
        return self.name


def composite(
    model: Callable[..., Any], slopes: Slopes | None = None
) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Make a function of values a `Composite`."""

    def decorate(definition: Callable[..., Value]) -> Callable[..., Value]:
        function = Composite(definition, model, slopes)

        @functools.wraps(definition)
        def call(*operands: Operand) -> Value:
            args = lift(*operands)
            nodes = tuple(arg.node for arg in args)
            return Value(make("call", definition(*args).dtype, nodes, function))

        return call

    return decorate


@composite(lambda library, x: library.stop_gradient(x), lambda y, x: [None])
def stop_gradient(x: Value) -> Value:
    """`x`, as a constant to every derivative."""
    return x
