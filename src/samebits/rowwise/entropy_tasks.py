"""Cross-entropy as tasks: its checks, kernels and gradient."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from samebits.arrays import arguments, dtypes
from samebits.arrays.caches import cached_property
from samebits.arrays.library import Array, Library
from samebits.autodiff.function import Backward, Function, make
from samebits.graph.kernel import Kernel, Tracer
from samebits.graph.node import Level
from samebits.graph.rounding import cast
from samebits.graph.rows import row_length, row_sum
from samebits.graph.value import Value, const, convert, signed, where
from samebits.rowwise import checks, formulas
from samebits.rowwise.formulas import Summary
from samebits.targets.program import Program, Spec

_NUMBERS = {
    "label_smoothing": arguments.Interval(0, 1, "[]"),
    "z_loss": arguments.NOT_NEGATIVE,
    "denominator": arguments.NOT_NEGATIVE,
}


class Loss(NamedTuple):
    """All that shapes the kernels of a loss."""

    logits: str
    labels: str
    ignore_index: int
    smooths: bool
    has_z_loss: bool
    divisor: str | None
    """The slot that the sum of the losses is divided by."""

    @property
    def dtype(self) -> str:
        """The compute dtype."""
        return dtypes.compute_dtype(self.logits)


@dataclasses.dataclass(frozen=True, eq=False)
class CrossEntropy(Function):
    """Takes `logits` and `labels`, and returns the loss and each row's `Summary`."""

    ignore_index: int
    reduction: str
    smooths: bool
    has_z_loss: bool
    has_denominator: bool

    def __post_init__(self) -> None:
        arguments.flag("compiled", self.compiled)
        arguments.integer("ignore_index", self.ignore_index, -(2**31))
        arguments.choice("reduction", self.reduction, ("mean", "sum", "none"))
        if self.has_denominator and self.reduction != "mean":
            raise ValueError(
                f"denominator replaces the count of a mean, but reduction is {self.reduction!r}. "
                "Leave out one of them."
            )

    @cached_property
    def slots(self) -> list[str]:
        return ["logits", "labels"]

    def checked(
        self, library: Library, arrays: list[Array], numbers: list[Any]
    ) -> tuple[list[Array], list[Any]]:
        logits, labels = arrays
        checks.require_integer("labels", labels, "Pass the number of each row's class.")
        shape = tuple(logits.shape)
        classes = shape[checks.axis_of("logits", shape, -1)]
        if tuple(labels.shape) != shape[:-1]:
            raise ValueError(
                f"labels has shape {tuple(labels.shape)}, but logits of shape {shape} need "
                f"{shape[:-1]}. Put the classes on the last axis."
            )
        if library.is_readable(labels):
            host = library.to_numpy(labels)
            wrong = ((host < 0) | (host >= classes)) & (host != self.ignore_index)
            if wrong.any():
                raise ValueError(
                    f"labels holds {host[wrong].flat[0]}, but there are {classes} classes. A label "
                    f"must be below that and not negative, or ignore_index ({self.ignore_index})."
                )
        if self.smooths or self.has_z_loss or self.has_denominator:
            pairs = zip(_NUMBERS.items(), numbers, strict=True)
            numbers = [arguments.hyperparameter(name, x, limits) for (name, limits), x in pairs]
        return arrays, numbers

    def results(self, specs: Sequence[Spec]) -> list[Spec]:
        each = Spec(dtypes.compute_dtype(specs[0].dtype), specs[0].shape[:-1])
        return [each if self.reduction == "none" else each._replace(shape=()), each, each, each]

    def build(self, specs: Sequence[Spec]) -> Program:
        return self._program(specs, ["loss", *Summary._fields])

    def _program(self, specs: Sequence[Spec], outputs: list[str]) -> Program:
        program, slots = Program(specs), {slot: i for i, slot in enumerate(self.slots)}
        logits, labels = specs[slots["logits"]], specs[slots["labels"]]
        checks.require_float("logits", logits)
        checks.require_countable("logits", logits.shape[-1])
        reduces = self.reduction != "none"
        divisor = "denominator" if self.has_denominator else "count"
        fields = self.ignore_index, self.smooths, self.has_z_loss
        loss = Loss(
            logits.dtype, labels.dtype, *fields, divisor if self.reduction == "mean" else None
        )
        for slot, spec in zip(outputs, self.results(specs), strict=True):
            slots[slot] = program.result(spec, like=slots["logits"], tag=slot)
        used = self.smooths, self.has_z_loss, self.has_denominator
        slots |= {slot: program.number(i, loss.dtype) for i, slot in enumerate(_NUMBERS) if used[i]}

        if loss.divisor:
            slots["count"] = program.temporary(loss.dtype)
            program.launch(_count_kernel(loss), slots)
        if "loss" in slots:
            slots["losses"] = (
                program.temporary(loss.dtype, labels.shape) if reduces else slots["loss"]
            )
        grad_level = None if "grad" not in slots else Level.SHARED if reduces else Level.GROUP
        kernel = _row_kernel(loss, tuple(outputs), grad_level, "shift" in self.slots)
        program.launch(kernel, slots, axis=len(logits.shape) - 1)
        if "loss" in slots and reduces:
            program.launch(_sum_kernel(loss), slots)
        return program

    def backward(self, arrays: Sequence[Array], results: Sequence[Array]) -> Backward:
        gradient = make("CrossEntropyBackward", *self.plain()[1:], True)
        return Backward(gradient, [*arrays, *results[1:]])


@dataclasses.dataclass(frozen=True, eq=False)
class CrossEntropyAndGrad(CrossEntropy):
    """Returns the loss and the gradient of its sum, from one walk over the logits."""

    has_backward = False

    def results(self, specs: Sequence[Spec]) -> list[Spec]:
        return [super().results(specs)[0], specs[0]]

    def build(self, specs: Sequence[Spec]) -> Program:
        return self._program(specs, ["loss", "gradient"])


@dataclasses.dataclass(frozen=True, eq=False)
class CrossEntropyBackward(CrossEntropy):
    """Takes `grad`, `logits`, `labels` and perhaps the summaries, and returns the gradient."""

    summarized: bool

    has_backward = False

    @cached_property
    def slots(self) -> list[str]:
        return ["grad", "logits", "labels", *Summary._fields * self.summarized]

    def checked(
        self, library: Library, arrays: list[Array], numbers: list[Any]
    ) -> tuple[list[Array], list[Any]]:
        return arrays, numbers

    def results(self, specs: Sequence[Spec]) -> list[Spec]:
        return [specs[1]]

    def build(self, specs: Sequence[Spec]) -> Program:
        return self._program(specs, ["gradient"])

    def without_hints(self, arrays: Sequence[Array]) -> tuple[Function, Sequence[Array]]:
        return make(*self.plain()[:-1], False), arrays[:3]


def _labels(t: Tracer, loss: Loss, level: Level) -> tuple[Value, Value]:
    """The label, and whether it counts."""
    label = signed(t.read("labels", loss.labels, level))
    return label, (label != loss.ignore_index) | (loss.ignore_index < 0 and loss.labels[0] == "u")


def _number(t: Tracer, loss: Loss, slot: str) -> Value:
    """One of the numbers, or NaN if it was traced and is out of range."""
    x = t.read(slot, loss.dtype, Level.SHARED)
    return where((x >= 0) & (x <= _NUMBERS[slot].high), x, math.nan)


def _divided(t: Tracer, loss: Loss, x: Value) -> Value:
    """`x` over the divisor. With no label that counts, the loss is 0 whatever that is."""
    if loss.divisor is None:
        return x
    count = t.read("count", loss.dtype, Level.SHARED)
    divisor = count if loss.divisor == "count" else _number(t, loss, loss.divisor)
    return x / where(count == 0, 1, divisor)


@functools.lru_cache(maxsize=64)
def _count_kernel(loss: Loss) -> Kernel:
    t = Tracer()
    counts = _labels(t, loss, Level.ELEMENT)[1]
    t.write("count", row_sum(where(counts, const(1, loss.dtype), 0)), Level.GROUP)
    return t.row_kernel()


@functools.lru_cache(maxsize=64)
def _sum_kernel(loss: Loss) -> Kernel:
    t = Tracer()
    t.write("loss", _divided(t, loss, row_sum(t.read("losses", loss.dtype))), Level.GROUP)
    return t.row_kernel()


@functools.lru_cache(maxsize=256)
def _row_kernel(
    loss: Loss, outputs: tuple[str, ...], grad: Level | None, summarized: bool
) -> Kernel:
    t = Tracer()
    label, counts = _labels(t, loss, Level.GROUP)
    row = formulas.Row(
        cast(t.read("logits", loss.logits), loss.dtype),
        t.index() == convert(label, "int32"),
        counts,
        _number(t, loss, "label_smoothing") if loss.smooths else None,
        _number(t, loss, "z_loss") if loss.has_z_loss else None,
    )
    if summarized:
        summary = Summary(*(t.read(slot, loss.dtype, Level.GROUP) for slot in Summary._fields))
    else:
        summary = formulas.summarize(row)
        valid = ~counts | ((label >= 0) & (label < convert(row_length(), label.dtype)))
        summary = summary._replace(others=where(valid, summary.others, math.nan))
    if "loss" in outputs:
        t.write("losses", formulas.cross_entropy(row, summary), Level.GROUP)
    if "shift" in outputs:
        for slot, value in summary._asdict().items():
            t.write(slot, value, Level.GROUP)
    if "gradient" in outputs:
        incoming = const(1, loss.dtype) if grad is None else t.read("grad", loss.dtype, grad)
        gradient = formulas.cross_entropy_backward(row, summary, _divided(t, loss, incoming))
        t.write("gradient", cast(gradient, loss.logits))
    return t.row_kernel()
