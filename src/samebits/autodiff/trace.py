"""Traces: the graphs of functions. The derivative of a trace is a trace, to any order."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

from samebits.arrays import dtypes
from samebits.arrays.caches import cached_property
from samebits.autodiff.parameters import Signature
from samebits.graph.derivatives import gradients, may_be_linear
from samebits.graph.node import ROW_REDUCTIONS, Level, Node, make, ordered
from samebits.graph.value import Value, const


class Port(NamedTuple):
    """An operand or a result of a trace."""

    name: str
    node: Node
    """Its value in the compute dtype. An operand whose node is a row's reduction is a hint."""
    dtype: str
    """The dtype in which it is stored."""
    level: Level
    """ELEMENT, or GROUP if it has one value for each row, and so lacks the rows' axes."""
    is_number: bool = False
    """Whether it is a keyword's value, which gets no gradient."""
    role: str = ""
    """In an `Operation`, the name of the array that this is, or is a gradient or tangent of."""
    axes: str = ""
    """In an `Operation`, a letter for each trailing axis. Only the axes before those broadcast."""

    def twin(self, name: str) -> Port:
        """A new operand with this port's dtypes, level and axes."""
        return self._replace(name=name, node=make("input", self.node.dtype, (), name, self.level))


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """A function of arrays that broadcast, for one choice of dtypes and flags.

    A result whose shape is smaller than the operands' broadcast shape is summed down to its own.
    """

    function: Any
    """The `Function` that it comes from."""
    signature: Signature
    steps: tuple[Any, ...]
    """The steps that derive this trace from the formula's: each a method's name and arguments."""
    operands: tuple[Port, ...]
    results: tuple[Port, ...]
    gradient: Callable[[list[Value], list[Value]], Sequence[Value | None]] | None = None
    """From the results' gradients and the stored results, a gradient for each operand."""
    is_tuple: bool = False
    """Whether the formula returns a tuple."""
    parent: Trace | None = None
    """The trace to which the last step was applied."""
    linear: int = 0
    """In a derivative, how many of the first operands are gradients or tangents."""
    saved: tuple[int, ...] = ()
    """In a pullback, the other operands' positions in the parent's operands, results and hints."""
    flaw: str | None = None
    """If set, why this trace cannot be run or differentiated. It can still be transposed back."""

    @cached_property
    def constants(self) -> dict[str, Any]:
        """The keywords that the formula got as they are."""
        return self.signature.constants()

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, each after its operands."""
        return ordered(port.node for port in self.results)

    def require_sound(self) -> None:
        """Raise TypeError if it has a `flaw`."""
        if self.flaw:
            raise TypeError(self.flaw)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the graph, the same in every process."""
        numbers = {node: i for i, node in enumerate(self.nodes)}
        text = repr([(node, [numbers[arg] for arg in node.args]) for node in self.nodes])
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    def moving(self, flags: Iterable[bool]) -> tuple[int, ...]:
        """The positions of the flagged operands that are differentiable: floats, but not hints."""
        pairs = enumerate(zip(self.operands, flags, strict=True))
        return tuple(
            i
            for i, (x, flag) in pairs
            if flag and x.node.op == "input" and x.node.dtype in dtypes.WIDE
        )

    @cached_property
    def hints(self) -> tuple[Port, ...]:
        """The reductions that the gradient needs again. Saving them changes no bit."""
        arrays = self.moving(not port.is_number for port in self.operands)
        needed = set(ordered(port.node for port in self._gradients(arrays)))
        needed -= {port.node for port in self.operands}
        found = (node for node in self.nodes if node.op in ROW_REDUCTIONS and node in needed)
        return tuple(Port("A row's sum", node, node.dtype, Level.GROUP) for node in found)

    def following(self, *steps: tuple[Any, ...]) -> Trace:
        """The derivative that some steps lead to. Each is made once."""
        trace = self
        for step in steps:
            if step not in trace._derived:
                trace._derived[step] = getattr(trace, f"_{step[0]}")(*step[1:])
            trace = trace._derived[step]
        return trace

    @cached_property
    def _derived(self) -> dict[tuple[Any, ...], Trace]:
        return {}

    def _child(self, step: tuple[Any, ...], *ports: tuple[Port, ...], **rest: Any) -> Trace:
        steps, (operands, results) = (*self.steps, step), ports
        kind = type(self)
        return kind(self.function, self.signature, steps, operands, results, parent=self, **rest)

    def _pullback(self, wanted: tuple[int, ...], hinted: bool) -> Trace:
        """The trace of the `wanted` operands' gradients. If `hinted`, it reads the hints."""
        results, grads = self._gradients(wanted), self._twins("grad")
        used = set(ordered(port.node for port in results))
        known = [*self.operands, *self._twins("result"), *(self.hints if hinted else ())]
        saved = tuple(i for i, port in enumerate(known) if port.node in used)
        operands = (*grads, *(known[i] for i in saved))
        return self._child(
            ("pullback", wanted, hinted), operands, results, linear=len(grads), saved=saved
        )

    def _only(self, present: tuple[int, ...]) -> Trace:
        """A pullback for when some results are unused. Their slopes, which may be NaN, drop out."""
        assert self.parent
        operands = (*(self.operands[i] for i in present), *self.operands[self.linear :])
        results = self.parent._gradients(self.steps[-1][1], present)
        return self._child(("only", present), operands, results, linear=len(present))

    def _transposed(self) -> Trace:
        """The transpose: the forward-mode trace of a pullback, or the pullback of such a trace."""
        if self.parent and self.steps[-1] == ("transposed",):
            return self.parent
        tangents, results = self._twins("grad"), self._gradients(range(self.linear))
        operands, flaw = (*tangents, *self.operands[self.linear :]), self._flaw_of(results)
        return self._child(("transposed",), operands, results, linear=len(tangents), flaw=flaw)

    def _flaw_of(self, tangents: Sequence[Port]) -> str | None:
        """Why `tangents`, the results of this pullback's transpose, are invalid, or None."""
        grads = {port.node for port in self.operands[: self.linear]}
        if may_be_linear([x.node for x in self.results], grads) and grads.isdisjoint(
            ordered(x.node for x in tangents)
        ):
            return None
        return (
            f"The gradient of {self.function.__name__} is not linear in the gradient that it "
            "takes, so it has no forward mode. Use reverse mode."
        )

    def _twins(self, role: str) -> list[Port]:
        order = "'" * len(self.steps)
        return [x.twin(f"{role}{order}[{i}]") for i, x in enumerate(self.results)]

    def _gradients(
        self, wanted: Iterable[int], present: Container[int] | None = None
    ) -> tuple[Port, ...]:
        wanted, ports = list(wanted), self.operands
        for name in (ports[i].name for i in wanted if ports[i].is_number):
            raise TypeError(
                f"Keywords such as {name} get no gradient. Detach it, or stop its gradient. To "
                "learn it, apply it to the arrays yourself, or give it to a formula by position."
            )
        self.require_sound()
        grads, stored = ([Value(x.node) for x in self._twins(role)] for role in ("grad", "result"))
        used = [present is None or i in present for i in range(len(grads))]
        return tuple(
            ports[i]._replace(node=(const(0, ports[i].node.dtype) if x is None else x).node)
            for i, x in zip(wanted, self._derive(wanted, grads, stored, used), strict=True)
        )

    def _derive(
        self, wanted: list[int], grads: list[Value], stored: list[Value], used: list[bool]
    ) -> Sequence[Value | None]:
        """The `wanted` operands' gradients, from the results and the gradients of those `used`."""
        if self.gradient:
            grads = [
                g if is_used else const(0, g.dtype) for g, is_used in zip(grads, used, strict=True)
            ]
            given = self.gradient(grads, stored)
            return [given[i] for i in wanted]
        seeds = [(x.node, g, x.level) for x, g in zip(self.results, grads, strict=True)]
        return gradients(itertools.compress(seeds, used), [self.operands[i].node for i in wanted])
