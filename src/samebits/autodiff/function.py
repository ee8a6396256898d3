"""`samebits.function`, which turns a formula into a differentiable function of arrays."""

from __future__ import annotations

import functools
import numbers
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias, overload

from samebits.arrays import arguments, dtypes
from samebits.arrays.arguments import Interval
from samebits.arrays.library import Array, Library, Shape, under_dynamo
from samebits.autodiff import checks, tape
from samebits.autodiff.call import Call
from samebits.autodiff.calling import runner
from samebits.autodiff.launches import program_for
from samebits.autodiff.parameters import Flags, Parameters, Signature
from samebits.autodiff.trace import Trace
from samebits.autodiff.tracing import trace_formula
from samebits.graph.node import ROW_REDUCTIONS, Level
from samebits.graph.value import Value
from samebits.targets import names
from samebits.targets.program import Program, Spec

Formula: TypeAlias = Callable[..., Any]
Limits: TypeAlias = Mapping[str, tuple[float, float] | Interval]


class Function:
    """A formula as a function of arrays. `samebits.function` makes one."""

    __name__: str
    indices: Collection[str] = ()
    """The arguments, such as labels and masks, that may be lists or NumPy arrays in any library."""
    is_placed = False
    """Whether each CPU device of a JAX mesh runs its part natively. If not, XLA gets a graph."""

    def __init__(
        self,
        formula: Formula,
        gradient: Formula | None = None,
        limits: Limits | None = None,
        static: Collection[str] = (),
        per_row: Collection[str] = (),
    ) -> None:
        """`per_row` names the arrays that have one value for each row, and so lack its axes."""
        self.parameters = Parameters(formula, static)
        self.parameters.require_options(limits := limits or {})
        self.limits = {k: x if isinstance(x, Interval) else Interval(*x) for k, x in limits.items()}
        self.formula, self.gradient, self.per_row = formula, gradient, per_row
        functools.update_wrapper(self, formula, updated=())
        self.__signature__ = self.parameters.public
        self.name = names.name_of(self)

    @property
    def title(self) -> str:
        """The name of the public function."""
        return self.__name__.lstrip("_")

    def __call__(
        self, /, *arrays: Array, dtype: Any = None, compiled: bool = True, **options: Any
    ) -> Array:
        return self.along(None, arrays, options, dtype, compiled)

    def along(
        self,
        axes: tuple[int, ...] | None,
        arrays: Sequence[Array],
        options: dict[str, Any],
        dtype: Any = None,
        compiled: bool = True,
    ) -> Any:
        """Call the function with its rows along `axes`. None means the last axis, if any."""
        if type(dtype) is tuple:
            dtype = tuple(map(dtypes.name_of, dtype))
        elif dtype is not None:
            dtype = dtypes.name_of(dtype)
        if under_dynamo():
            return self._past_dynamo(axes, arrays, options, dtype, compiled)
        given, flags, numbers = self.parameters.bind(arrays, options)
        kinds = set(map(type, given.values()))
        if Value in kinds:
            return self._within_a_formula(given, options, dtype)
        is_tracked = tape.Tracked in kinds
        plain = {name: tape.untracked(x) for name, x in given.items()} if is_tracked else given
        if type(compiled) is not bool:
            compiled = arguments.flag("compiled", compiled)
        library, call, operands = self._call(axes, plain, flags, numbers, dtype, compiled)
        if is_tracked:
            results: Sequence[Any] = tape.record(call, list(given.values()), operands)
        else:
            results = runner(library)(call, operands)
        return tuple(results[: len(call.results)]) if call.trace.is_tuple else results[0]

    def _call(
        self,
        axes: tuple[int, ...] | None,
        arrays: dict[str, Array],
        flags: Flags,
        numbers: Sequence[Any],
        dtype: Any = None,
        compiled: bool = True,
    ) -> tuple[Library, Call, list[Any]]:
        library = checks.adopt(arrays, self.indices)
        specs = tuple([(k, dtypes.name_of(x.dtype), library.shape(x)) for k, x in arrays.items()])
        # Under a tracer, lengths may be symbols, which cannot be keys.
        prepare = _prepared.__wrapped__ if library.is_watched() else _prepared
        call = prepare(self, axes, specs, flags, dtype, compiled)
        return library, call, self.checked(library, call, [*arrays.values(), *numbers])

    def gradients(
        self, grad: Array, arrays: Sequence[Array], wanted: Sequence[int], **options: Any
    ) -> Sequence[Array]:
        """The gradients of the `wanted` arrays, without a forward pass.

        They must need neither the result nor hints. An array that they do not read may hold any
        values, but must have the right shape and dtype.
        """
        bound = self.parameters.bind(arrays, options)
        library, call, operands = self._call(None, *bound, dtypes.name_of(grad.dtype))
        if library.shape(grad) != call.results[0]:
            raise ValueError(f"grad has shape {tuple(grad.shape)}, not {call.results[0]}.")
        pullback = call.pullback(tuple(wanted))
        return runner(library)(pullback, [grad, *(operands[i] for i in pullback.trace.saved)])

    def overwrite(self, arrays: Sequence[Array], options: Mapping[str, Any]) -> None:
        """Put the result in the first array, unseen by any autodiff.

        The formula must be elementwise, and each array must have the first one's shape or be 0-d.
        """
        _, call, operands = self._call(None, *self.parameters.bind(arrays, options))
        call.in_place.run(operands)

    def _past_dynamo(
        self, axes: Any, arrays: Sequence[Any], options: dict[str, Any], *rest: Any
    ) -> Any:
        from samebits.targets import dynamo

        first: Any = arrays[0] if arrays else options.get(next(iter(self.parameters.arrays)))
        arrays = [
            dynamo.Constant(x) if type(x) is float else dynamo.as_beside(x, first) for x in arrays
        ]
        options = {name: dynamo.as_beside(x, first) for name, x in options.items()}
        for name, value in options.items():
            if name in self.parameters.static:
                options[name] = dynamo.Constant(value) if type(value) is float else value
            elif type(value) is int and name in self.parameters.options:
                options[name] = value * 1.0  # As an integer, each new one would be a new graph.
        return dynamo.inline(_along, (self.name, axes, arrays, options, *rest))

    def _within_a_formula(self, given: dict[str, Any], options: dict[str, Any], dtype: Any) -> Any:
        if self.gradient:
            raise TypeError(
                "A formula cannot call softmax, cross-entropy or any other function that has a "
                "gradient of its own. Call it on arrays, or write its maths out."
            )
        if dtype:
            raise TypeError(f"Within a formula, {self.__name__} takes no dtype. Use ops.round_to.")
        for name in self.limits.keys() & options.keys():
            if not isinstance(options[name], Value | None):
                arguments.number(name, options[name], self.limits[name])
        keywords = {name: x for name, x in options.items() if name not in self.parameters.arrays}
        return self.formula(*map(given.get, self.parameters.arrays), **keywords)

    def checked(self, library: Library, call: Call, operands: Sequence[Any]) -> list[Any]:
        """The operands, with numbers as floats. Raises for any bad value that can be read."""
        found, trace = list(operands), call.trace
        for i, port in enumerate(() if trace.steps else trace.operands):
            if call.operands[i] is None:
                found[i] = checks.number(library, port.name, found[i], self.limits.get(port.name))
            elif port.level is Level.GROUP and port.name in self.indices and port.dtype != "bool":
                if not library.is_traced(found[i]):
                    library.require(found[i], port.name)
                if library.is_readable(found[i]):
                    positions = library.to_numpy(found[i])
                    self.check_positions(positions, call)
        return found

    def check_specs(self, specs: Mapping[str, Spec], axes: tuple[int, ...]) -> None:
        """Raise for arrays that a built-in function does not take, although they broadcast."""

    def check_positions(self, positions: Any, call: Call) -> None:
        """Raise if `positions`, the NumPy values of a per-row index array, are out of range."""

    def prepare(
        self,
        axes: tuple[int, ...] | None,
        specs: Mapping[str, Spec],
        flags: Flags,
        dtype: Any,
        compiled: bool,
    ) -> Call:
        """The call for such arrays. Raises if they do not fit the function."""
        of_elements = [name for name in specs if name not in self.per_row]
        widest = max(of_elements, key=lambda name: len(specs[name].shape))
        shape, is_default = specs[widest].shape, axes is None
        axes = (-1,) * bool(shape) if axes is None else axes
        axes = tuple(checks.axis_of(widest, shape, axis) - len(shape) for axis in axes)
        self.check_specs(specs, axes)
        # A 0-d array among larger ones is constant along a row, so it counts as per-row.
        arrays = tuple(
            (name, spec.dtype, name in self.per_row or (bool(shape) and not spec.shape))
            for name, spec in specs.items()
        )
        trace = self.trace(Signature(arrays, flags, dtype))
        operations = {node.op for node in trace.nodes}
        if is_default and operations.intersection(ROW_REDUCTIONS):
            checks.axis_of(widest, shape, -1)
        shapes = [spec.shape for spec in specs.values()]
        call = Call.of(
            trace, axes, (*shapes, *[None] * (len(trace.operands) - len(shapes))), compiled
        )
        if operations & {"index", "row_length"} and isinstance(call.rows.length, numbers.Integral):
            checks.require_countable(widest, call.rows.length)
        return call

    def separable(self, trace: Trace) -> str:
        """The letters of the axes along which a call can be sharded without cutting a sum."""
        return ""

    def last_axes(self, trace: Trace, operands: Sequence[Shape | None]) -> Shape:
        """The lengths of the result's own axes, which follow those that broadcast."""
        return ()

    def program(self, call: Call, specs: Sequence[Spec]) -> Program:
        """The launches of a call, or of a derivative's."""
        return program_for(specs, *call.ports, call.returned, call.rows, call.overwrites)

    @functools.lru_cache(maxsize=512)  # noqa: B019
    def trace(self, signature: Signature) -> Trace:
        """The formula's graph."""
        return trace_formula(self, signature)

    def __reduce__(self) -> Any:
        """Pickle by name if the module holds this object, as after a decorator. Else by parts."""
        if getattr(sys.modules.get(self.__module__), self.__name__, None) is self:
            return self.__name__
        static = self.parameters.static
        return type(self), (self.formula, self.gradient, self.limits, static, self.per_row)

    def __deepcopy__(self, memo: Any) -> Function:
        return self

    def __repr__(self) -> str:
        return f"<samebits function {self.__name__}>"


def _along(name: str, *rest: Any) -> Any:
    return names.named(name).along(*rest)


@functools.lru_cache(maxsize=1024)
def _prepared(
    function: Function,
    axes: tuple[int, ...] | None,
    given: tuple[tuple[str, str, Shape], ...],
    flags: Flags,
    dtype: Any,
    compiled: bool,
) -> Call:
    specs = {name: Spec(kind, shape) for name, kind, shape in given}
    dtype = checks.result_dtype(specs, function.indices, dtype)
    return function.prepare(axes, specs, flags, dtype, compiled)


@overload
def function(formula: Formula, /) -> Function: ...
@overload
def function(
    *, gradient: Formula | None = None, limits: Limits | None = None, static: Collection[str] = ()
) -> Callable[[Formula], Function]: ...
def function(
    formula: Formula | None = None,
    /,
    *,
    gradient: Formula | None = None,
    limits: Limits | None = None,
    static: Collection[str] = (),
) -> Function | Callable[[Formula], Function]:
    """Make a fused, differentiable function of arrays from a formula for one element.

    The formula's positional arguments are arrays, which broadcast. One whose default is None is
    optional. They reach it as values in the compute dtype, for Python's operators and
    `samebits.ops`, whose reductions run along the last axis. It returns a value or a tuple of
    them. A result that is the same all along a row, such as a sum, loses that axis.

    Its keyword-only arguments are numbers or flags. A number can change without a new compilation,
    and gets no gradient. A flag has a bool or a string as its default, and Python may branch on it.
    The function also takes `dtype`, which is by default that of the first array, and `compiled`.

    Args:
        formula: The formula.
        gradient: Replaces the derived gradient. It takes the result's gradient, the result, and
            then what the formula takes. It returns a gradient, or None, for each array.
        limits: For a number, `(low, high)` such that `low <= value < high`.
        static: Keywords that reach the formula as Python numbers. Each new value is traced anew.

    Example:
        >>> import numpy as np, samebits as sb
        >>> @sb.function
        ... def unit(x, *, eps=0.0):
        ...     return x / sb.ops.sqrt(sb.ops.sum(x * x) + eps)
        >>> unit(np.float32([3, 4]))
        array([0.6, 0.8], dtype=float32)
    """
    make = functools.partial(Function, gradient=gradient, limits=limits, static=static)
    return make if formula is None else make(formula)
