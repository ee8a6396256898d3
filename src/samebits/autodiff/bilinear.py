"""Operations that are linear in each of two factors, and may add a bias.

sum(result * grad) is linear in each of three arrays: the two factors and the result's gradient.
These are the three roles, and the derivative by any one is a product of the other two. So every
derivative, in either mode and of any order, is a sum of such products, and an operation only has
to say how to launch the product that yields each role.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from samebits.arrays.caches import cached_property
from samebits.autodiff.operation import RESULT, Operation, Work
from samebits.autodiff.trace import Port, Trace
from samebits.graph.node import Node, make
from samebits.graph.value import Value
from samebits.targets.building import Sum, add_up
from samebits.targets.kinds import Product
from samebits.targets.views import View

BIAS = "bias"


def _total(terms: Sequence[Sequence[Node]], wide: str) -> Node:
    return make("terms", wide, tuple(make("term", wide, tuple(term)) for term in terms))


@dataclasses.dataclass(frozen=True, eq=False)
class _Terms(Trace):
    """The trace of a `Bilinear`: each result is a sum of terms, each a product of operands."""

    @cached_property
    def hints(self) -> tuple[Port, ...]:
        return ()

    def _derive(
        self, wanted: list[int], grads: list[Value], stored: list[Value], used: list[bool]
    ) -> Sequence[Value | None]:
        seeds = list(itertools.compress(zip(self.results, grads, strict=True), used))

        def terms(operand: Node) -> list[list[Node]]:
            return [
                [grad.node, *(x for x in term.args if x is not operand)]
                for result, grad in seeds
                for term in result.node.args
                if operand in term.args
            ]

        return [Value(_total(terms(self.operands[i].node), grads[0].dtype)) for i in wanted]

    def _flaw_of(self, tangents: Sequence[Port]) -> None:
        return None


class Bilinear(Operation):
    """An operation whose first two arrays are the factors. A third, if any, is the bias."""

    kind = _Terms

    def graph(self, operands: Sequence[Port], wide: str) -> Node:
        nodes = [port.node for port in operands]
        return _total([term for term in (nodes[2:], nodes[:2]) if term], wide)

    def separable(self, trace: Trace) -> str:
        return "".join(port.axes for port in trace.results)

    def multiply(
        self, work: Work, role: str, views: Mapping[str, View], addend: View | None
    ) -> None:
        """Launch the product that yields one role from the other two, plus an addend."""
        a, b = (view for name, view in views.items() if name != role)
        letters = dict.fromkeys(work.trace.constants["axes"].replace(" ", ""))
        summed = [name for name in [*work.batch, *letters] if name not in views[role].axes]
        Sum(work.program, views[role], work.wide).add(a, b, summed).finish(addend)

    def launch(self, work: Work) -> None:
        ports, program = {port.node: port for port in work.trace.operands}, work.program
        for result, register in work.results:
            out, total = work.view(result, register), None
            terms = sorted(([ports[x] for x in term.args] for term in result.node.args), key=len)
            for term in terms:
                is_last, target = term is terms[-1], out
                if term[0].role == BIAS and not (total or is_last):
                    total = work.view(term[0])
                    continue
                if not is_last or (total and result.role == BIAS):
                    target = program.scratch(work.wide, work.lengths(result, register))
                self._term(work, result, term, target, total)
                total = target
            if total is not out:
                program.launches.append(program.checked(Product(out, work.wide, start=total)))

    def _term(
        self, work: Work, result: Port, term: list[Port], out: View, total: View | None
    ) -> None:
        program, role = work.program, result.role
        if len(term) > 1:
            views = {port.role: work.view(port) for port in term} | {role: out}
            order = [*self.parameters.arrays, RESULT]
            self.multiply(work, role, {x: views[x] for x in order if x in views}, total)
            return
        addend = work.view(term[0], for_kernels=role == BIAS)
        if role == BIAS:
            lengths = {**work.batch, **{name: addend.length(name) for name in term[0].axes}}
            add_up(program, addend, lengths, out, work.wide, result.axes)
            addend = out
        if total or role != BIAS:
            launch = Product(out, work.wide, start=total, addend=addend)
            program.launches.append(program.checked(launch))
