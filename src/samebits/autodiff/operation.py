"""Operations: the functions, such as products, that cannot be a formula for one element.

The trailing axes of each array are its own, and are named by letters, as in einsum. The axes before
them broadcast, and are named by number. An operation's trace records only which operands each
result depends on. That lets it use the same torch op, JAX primitive and rules as a formula's trace.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from samebits.arrays import dtypes
from samebits.arrays.caches import cached_property
from samebits.arrays.library import Shape
from samebits.autodiff.call import Call
from samebits.autodiff.function import Function
from samebits.autodiff.parameters import Flags, Signature
from samebits.autodiff.trace import Port, Trace
from samebits.autodiff.tracing import operands_of
from samebits.graph.node import Level, Node, make
from samebits.graph.value import Value
from samebits.targets.program import Program, Spec
from samebits.targets.views import Lengths, Name, View

RESULT = "result"


class Work(NamedTuple):
    """A call's program under construction."""

    program: Program
    trace: Trace
    batch: Lengths
    """The axes that broadcast."""
    registers: Mapping[Node, int]
    """The register of each operand."""
    results: Sequence[tuple[Port, int]]
    """The results and hints, with their registers."""

    @property
    def wide(self) -> str:
        """The compute dtype."""
        return self.trace.results[0].node.dtype

    def lengths(self, port: Port, register: int) -> dict[Name, int]:
        """The axes of an operand or a result."""
        shape = self.program.specs[register].shape
        names = [*self.batch, *port.axes]
        return dict(zip(names[len(names) - len(shape) :], shape, strict=True))

    def view(self, port: Port, register: int | None = None, *, for_kernels: bool = False) -> View:
        """An operand, or the result in some register."""
        register = self.registers[port.node] if register is None else register
        return self.program.view(register, self.lengths(port, register), for_kernels=for_kernels)


class Operation(Function):
    """A function that builds its own program.

    Its formula takes the `Spec` of each array, and returns the axis letters of each and the result.
    """

    kind: ClassVar[type[Trace]]
    is_placed = True
    unmatched: Collection[str] = ()
    """The arrays of floats that need not have the first one's dtype."""

    def result_lengths(self, shapes: Mapping[str, Shape], options: Mapping[str, Any]) -> Shape:
        """The lengths of the result's own axes. Raises ValueError if the arrays' axes disagree."""
        raise NotImplementedError

    def graph(self, operands: Sequence[Port], wide: str) -> Node:
        """The result's node."""
        raise NotImplementedError

    def launch(self, work: Work) -> None:
        """Add the launches of a call, or of a derivative's."""
        raise NotImplementedError

    def _within_a_formula(self, given: dict[str, Any], options: dict[str, Any], dtype: Any) -> Any:
        raise TypeError(
            f"A formula sees one element, so it cannot call {self.title}. Call it on arrays."
        )

    def prepare(
        self, axes: object, specs: Mapping[str, Spec], flags: Flags, dtype: Any, compiled: bool
    ) -> Call:
        if not isinstance(dtype, str):
            raise TypeError(f"dtype must be one dtype, got {dtype}.")
        first, *others = [name for name in specs if name not in (*self.indices, *self.unmatched)]
        for name in (name for name in others if specs[name].dtype != specs[first].dtype):
            raise TypeError(
                f"{name} has dtype {specs[name].dtype}, but {first} has {specs[first].dtype}. "
                "Convert them to one dtype, also under torch.autocast. For a wider result, pass "
                "dtype=."
            )
        arrays = tuple((name, spec.dtype, name in self.per_row) for name, spec in specs.items())
        options = dict.fromkeys(self.parameters.options) | Signature((), flags, "").constants()
        letters = self.formula(*map(specs.get, self.parameters.arrays), **options)
        axes = " ".join(letters[name] for name in [*specs, RESULT])
        trace = self.trace(Signature(arrays, (*flags, ("axes", axes)), dtype))
        shapes = tuple(None if x.is_number else specs[x.name].shape for x in trace.operands)
        return dataclasses.replace(Call.of(trace, (), shapes, compiled), hinted=bool(trace.hints))

    @functools.lru_cache(maxsize=512)  # noqa: B019
    def trace(self, signature: Signature) -> Trace:
        assert isinstance(signature.dtype, str)
        wide = dtypes.compute_dtype(signature.dtype, signature.arrays[0][1])
        *letters, last = signature.constants()["axes"].split(" ")
        operands = tuple(
            port._replace(role=port.name, axes="" if port.is_number else letters[i])
            for i, port in enumerate(operands_of(signature, wide))
        )
        node = self.graph(operands, wide)
        result = Port(RESULT, node, signature.dtype, Level.ELEMENT, role=RESULT, axes=last)
        return self.kind(self, signature, (), operands, (result,))

    def last_axes(self, trace: Trace, operands: Sequence[Shape | None]) -> Shape:
        shapes = {x.role: shape or () for x, shape in zip(trace.operands, operands, strict=True)}
        return self.result_lengths(shapes, trace.constants)

    def program(self, call: Call, specs: Sequence[Spec]) -> Program:
        program, (arrays, numbers) = Program(specs), call.ports
        registers = {port.node: i for i, port in enumerate(arrays)}
        registers |= {x.node: program.number(i, x.node.dtype) for i, x in enumerate(numbers)}
        results = [
            (port, program.result(Spec(port.dtype, shape), like=0, tag=i))
            for i, (port, shape) in enumerate(call.returned)
        ]
        self.launch(Work(program, call.trace, dict(enumerate(call.rows.shape)), registers, results))
        return program


@dataclasses.dataclass(frozen=True, eq=False)
class _Once(Trace):
    """The trace of a `Fused`. A gradient reads all operands and hints, and has no derivative."""

    @cached_property
    def hints(self) -> tuple[Port, ...]:
        return () if self.steps else tuple(self.function.hints(self))

    def _derive(
        self, wanted: list[int], grads: list[Value], stored: list[Value], used: list[bool]
    ) -> Sequence[Value | None]:
        kept = stored if self.function.needs_result and not self.steps else []
        ports = *self.operands, *self.hints
        sources = *(x.node for x in grads + kept), *(x.node for x in ports)
        return [Value(make("gradient", grads[0].dtype, sources, i)) for i in wanted]

    def _pullback(self, wanted: tuple[int, ...], hinted: bool) -> Trace:
        """`torch.func.grad` asks for the pullback of a pullback, although it never runs that."""
        trace = super()._pullback(wanted, hinted)
        return dataclasses.replace(trace, flaw=self._flaw_of(())) if self.steps else trace

    def _flaw_of(self, tangents: Sequence[Port]) -> str:
        return (
            f"{self.function.title} has first derivatives in reverse mode only. "
            f"For any other, {self.function.unfused}."
        )


class Fused(Operation):
    """An operation whose gradients are launches written by hand."""

    kind = _Once
    needs_result: ClassVar[bool] = False
    """Whether the gradients read the result."""
    unfused: ClassVar[str]
    """What a user can do to get the other derivatives."""

    def hints(self, trace: Trace) -> tuple[Port, ...]:
        """What the forward pass leaves for the gradients. Their axes prefix the result's."""
        raise NotImplementedError

    def graph(self, operands: Sequence[Port], wide: str) -> Node:
        return make("fused", wide, tuple(port.node for port in operands))
