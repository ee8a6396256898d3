"""The losses of a linear layer's logits, which exist only a block at a time.

The formulas are those of cross-entropy. In the forward pass a block has all classes of some tokens.
The backward pass knows each row's reductions, so its block has some classes of all tokens. The
weight's gradient, by far the larger one, is thus finished block by block, with no float32 copy.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from samebits.arrays.library import Shape
from samebits.autodiff import checks
from samebits.autodiff.call import Call
from samebits.autodiff.launches import widened
from samebits.autodiff.operation import RESULT, Fused, Work
from samebits.autodiff.parameters import Signature
from samebits.autodiff.trace import Port, Trace
from samebits.functions import loss_formulas
from samebits.functions.products import require_inputs
from samebits.graph.node import Level, Node, substitute
from samebits.graph.rows import position, row_length
from samebits.graph.value import Value, const
from samebits.targets.building import Sum, Sweep, blocks, packed
from samebits.targets.program import Spec
from samebits.targets.views import Lengths, View

_LOGITS = 1 << 23
"""About how many logits exist at a time."""
_FEWEST = 256
"""The fewest tokens or classes in a block, to repay reading the product's whole other factor."""


def _linear_cross_entropy(
    x: Spec,
    weight: Spec,
    labels: Spec,
    class_weight: Spec | None = None,
    *,
    ignore_index: int,
    label_smoothing: Any,
    z_loss: Any,
) -> dict[str, str]:
    if len(weight.shape) != 2:
        raise ValueError(f"weight has shape {weight.shape}. Give it the shape [classes, inputs].")
    checks.require_integer("labels", labels, "Pass the number of each row's class.")
    if class_weight:
        loss_formulas.require_weights("class_weight", class_weight, weight.shape[:1])
        if class_weight.dtype == "float64" != x.dtype:
            raise TypeError(f"class_weight has dtype float64, but x has {x.dtype}. Pass float32.")
    return {"x": "td", "weight": "vd", "labels": "t", "class_weight": "v", RESULT: "t"}


def _of_logits(trace: Trace) -> Trace:
    """Cross-entropy's own trace, for the same options."""
    (_, stored, _), _, labels, *weights = trace.signature.arrays
    arrays = ("logits", stored, False), labels, *(("weight", *x[1:]) for x in weights)
    flags = trace.signature.flags[:-1]
    return loss_formulas.losses.trace(Signature(arrays, flags, trace.signature.dtype))


def _role(port: Port, roles: Mapping[Node, str]) -> str:
    """What an array of cross-entropy is called here, where `weight` is the layer's."""
    return "class_weight" if port.name == "weight" else roles.get(port.node, port.name)


@dataclasses.dataclass
class _Blocks:
    """Logits a block at a time, along one axis."""

    work: Work
    views: Mapping[str, View]
    along: str

    def __post_init__(self) -> None:
        x, weight, self.program = self.views["x"], self.views["weight"], self.work.program
        self.whole = {**self.work.batch, "t": x.length("t"), "v": weight.length("v")}
        others = math.prod(n for name, n in self.whole.items() if name != self.along)
        self.size = max(_FEWEST, _LOGITS // max(1, others) // _FEWEST * _FEWEST)
        lengths = self.whole | {self.along: min(self.size, self.whole[self.along])}
        self._room = self.program.scratch(self.program.specs[x.register].dtype, lengths)

    def logits(self, span: range) -> tuple[dict[str, View], Lengths]:
        """The views within a block, with the logits among them, and the block's axes."""
        own = {name: view.part(**{self.along: span}) for name, view in self.views.items()}
        own["logits"] = self._room.part(**{self.along: range(len(span))})
        Sum(self.program, own["logits"], self.work.wide).add(own["x"], own["weight"], "d").finish()
        return own, self.whole | {self.along: len(span)}


def _read(sweep: Sweep, port: Port, view: View) -> Node:
    return widened(sweep.read(view, port.level), port.node.dtype).node


class _LinearLosses(Fused):
    indices, unmatched = ("labels",), ("class_weight",)
    unfused = "call cross_entropy on the result of linear"

    def result_lengths(self, shapes: Mapping[str, Shape], options: Mapping[str, Any]) -> Shape:
        require_inputs(shapes["x"], shapes["weight"])
        return shapes["x"][-2:-1]

    def check_positions(self, positions: Any, call: Call) -> None:
        classes = (call.operands[1] or ())[-2]
        loss_formulas.require_classes(positions, classes, call.trace.constants["ignore_index"])

    def hints(self, trace: Trace) -> tuple[Port, ...]:
        hints = enumerate(_of_logits(trace).hints)
        return tuple(port._replace(role=f"hint {i}", axes="t") for i, port in hints)

    def separable(self, trace: Trace) -> str:
        return "t"

    def launch(self, work: Work) -> None:
        views = {port.role: work.view(port) for port in work.trace.operands}
        results = {port.role: work.view(port, register) for port, register in work.results}
        checks.require_countable("weight", views["weight"].length("v"))
        if "class_weight" in results:
            raise TypeError(f"class_weight gets no gradient here. Detach it, or {self.unfused}.")
        if work.trace.steps:
            self._backward(work, views, results)
        else:
            self._forward(work, views | results)

    def _forward(self, work: Work, views: Mapping[str, View]) -> None:
        trace, cut = _of_logits(work.trace), _Blocks(work, views, "t")
        for span in blocks(cut.whole["t"], cut.size):
            own, lengths = cut.logits(span)
            with Sweep(work.program, lengths, "v") as sweep:
                given = {x.node: _read(sweep, x, own[_role(x, {})]) for x in trace.operands}
                nodes = substitute([x.node for x in (*trace.results, *trace.hints)], given)
                for (port, _), node in zip(work.results, nodes, strict=True):
                    sweep.write(own[port.role], Value(node), Level.GROUP)

    def _backward(self, work: Work, views: dict[str, View], results: Mapping[str, View]) -> None:
        program, classes = work.program, views["weight"].length("v")
        pullback = _of_logits(work.trace).following(("pullback", (0,), True))
        roles = {port.node: port.role for port in work.trace.operands}
        roles[pullback.operands[0].node] = RESULT
        views["class"] = program.scratch("int32", {"v": classes})
        with Sweep(program, {"v": classes}, "v") as sweep:
            sweep.write(views["class"], position())
        cut = _Blocks(work, views, "v")
        tokens = {name: n for name, n in cut.whole.items() if name != "v"}
        for role in (x.role for x in work.trace.operands if x.axes == "t"):
            views[role] = packed(program, views[role], tokens)
        of_x = Sum(program, results["x"], work.wide) if "x" in results else None
        for span in blocks(classes, cut.size):
            own, lengths = cut.logits(span)
            with Sweep(program, lengths, "v") as sweep:
                given = {x.node: _read(sweep, x, own[_role(x, roles)]) for x in pullback.operands}
                given[position().node] = sweep.read(own["class"]).node
                given[row_length().node] = const(classes, "int32").node
                sweep.write(own["logits"], Value(*substitute([pullback.results[0].node], given)))
            if of_x:
                shared = {k: n for k, n in work.batch.items() if k not in results["x"].axes}
                first = span.start * math.prod(shared.values())
                of_x.add(own["logits"], own["weight"], ["v", *shared], first)
            if "weight" in results:
                out = results["weight"].part(v=span)
                summed = [name for name in [*work.batch, "t"] if name not in out.axes]
                Sum(program, out, work.wide).add(own["logits"], own["x"], summed).finish()
        if of_x:
            of_x.finish()


losses = _LinearLosses(
    _linear_cross_entropy, None, loss_formulas.OF_ROWS, ["ignore_index"], per_row=["labels"]
)
