"""Traces: the graphs of functions. The derivative of a trace is a trace, to any order."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from samebits.arrays.caches import cached_property
from samebits.autodiff.parameters import Signature
from samebits.graph.derivatives import gradients
from samebits.graph.node import ROW_REDUCTIONS, Level, Node, make, ordered
from samebits.graph.value import Value, const


class Port(NamedTuple):
    """An operand or a result of a trace."""

    name: str
    node: Node
    """Its value in the compute dtype. An operand whose node is a row's reduction is a hint."""
    dtype: str
    """That in which it is stored."""
    level: Level
    """ELEMENT, or GROUP if it has one value for each row, and so lacks the rows' axes."""
    is_number: bool = False
    """Whether it is a keyword's value, which gets no gradient."""

    def twin(self, name: str) -> Port:
        """An operand that is stored as this is."""
        return self._replace(name=name, node=make("input", self.node.dtype, (), name, self.level))


class Pullback(NamedTuple):
    """What takes the gradients of a trace's results to those of some operands."""

    trace: Trace
    """Its operands are those gradients, then what is saved."""
    saved: tuple[int, ...]
    """Positions among the first trace's operands, results and hints."""


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """A function of arrays that broadcast, for one choice of dtypes and flags.

    A result that is stored in a smaller shape than the operands have together is summed to it.
    """

    function: Any
    """The `Function` that it comes from."""
    signature: Signature
    steps: tuple[Any, ...]
    """The way from the formula's trace: each pullback's arguments, or None to transpose."""
    operands: tuple[Port, ...]
    results: tuple[Port, ...]
    gradient: Callable[[list[Value], list[Value]], Sequence[Value | None]] | None = None
    """From the results' gradients and the stored results, a gradient for each operand."""
    linear: int = 0
    """In a derivative, how many of the first operands are gradients or tangents."""
    transpose_of: Trace | None = None
    is_tuple: bool = False
    """Whether the formula returns its results as one."""

    @cached_property
    def constants(self) -> dict[str, Any]:
        """The keywords that the formula got as they are."""
        return self.signature.constants()

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, each after its operands."""
        nodes = ordered(port.node for port in self.results)
        if {n for n in nodes if n.op == "input"} - {port.node for port in self.operands}:
            raise TypeError(
                f"The gradient of {self.function.__name__} is not linear in the gradient that it "
                "takes, so it has no forward mode. Use reverse mode."
            )
        return nodes

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the graph, the same in every process."""
        numbers = {node: i for i, node in enumerate(self.nodes)}
        text = repr([(node, [numbers[arg] for arg in node.args]) for node in self.nodes])
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    @cached_property
    def differentiable(self) -> tuple[int, ...]:
        """The operands that have a gradient."""
        return tuple(
            i
            for i, port in enumerate(self.operands)
            if port.node.op == "input" and port.node.dtype[0] == "f" and not port.is_number
        )

    @cached_property
    def hints(self) -> tuple[Port, ...]:
        """The reductions that the gradient needs again. Saving them changes no bit."""
        needed = set(ordered(port.node for port in self._gradients(self.differentiable)))
        needed -= {port.node for port in self.operands}
        found = (node for node in self.nodes if node.op in ROW_REDUCTIONS and node in needed)
        return tuple(Port("A row's sum", node, node.dtype, Level.GROUP) for node in found)

    def pullback(self, wanted: tuple[int, ...], hinted: bool) -> Pullback:
        """The pullback to the `wanted` operands. If `hinted`, it takes the hints."""
        if (wanted, hinted) not in self._pullbacks:
            results = self._gradients(wanted)
            used = set(ordered(port.node for port in results))
            known = [*self.operands, *self._twins("result"), *(self.hints if hinted else ())]
            saved = tuple(i for i, port in enumerate(known) if port.node in used)
            operands = (*self._twins("grad"), *(known[i] for i in saved))
            trace = self._derived((wanted, hinted), operands, results)
            self._pullbacks[wanted, hinted] = Pullback(trace, saved)
        return self._pullbacks[wanted, hinted]

    @cached_property
    def transposed(self) -> Trace:
        """For a pullback, the map from tangents to tangents, which is all of forward mode."""
        if self.transpose_of:
            return self.transpose_of
        operands = (*self._twins("grad"), *self.operands[self.linear :])
        return self._derived(None, operands, self._gradients(range(self.linear)))

    def following(self, steps: Sequence[Any]) -> Trace:
        """The derivative that some steps lead to."""
        return functools.reduce(
            lambda trace, step: trace.pullback(*step).trace if step else trace.transposed,
            steps,
            self,
        )

    @cached_property
    def _pullbacks(self) -> dict[tuple[tuple[int, ...], bool], Pullback]:
        return {}

    def _derived(self, step: Any, operands: tuple[Port, ...], results: tuple[Port, ...]) -> Trace:
        origin = self.function, self.signature, (*self.steps, step)
        return Trace(*origin, operands, results, None, len(self.results), None if step else self)

    def _twins(self, role: str) -> list[Port]:
        order = "'" * len(self.steps)
        return [x.twin(f"{role}{order}[{i}]") for i, x in enumerate(self.results)]

    def _gradients(self, wanted: Iterable[int]) -> tuple[Port, ...]:
        wanted, ports = list(wanted), self.operands
        for name in (ports[i].name for i in wanted if ports[i].is_number):
            raise TypeError(
                f"Keywords such as {name} get no gradient. Detach it or stop its gradient; or to "
                "learn it, apply it to an array yourself, as a temperature divides the logits."
            )
        grads, stored = ([Value(x.node) for x in self._twins(role)] for role in ("grad", "result"))
        if self.gradient:
            given = self.gradient(grads, stored)
            found = [given[i] for i in wanted]
        else:
            self.nodes  # noqa: B018 (It raises for a graph that cannot be evaluated.)
            seeds = [(x.node, g, x.level) for x, g in zip(self.results, grads, strict=True)]
            found = gradients(seeds, [ports[i].node for i in wanted])
        return tuple(
            ports[i]._replace(node=(const(0, ports[i].node.dtype) if x is None else x).node)
            for i, x in zip(wanted, found, strict=True)
        )
