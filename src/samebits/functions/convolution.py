"""Convolution, as products of views whose windows overlap. Only padding makes a copy."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from samebits.arrays import arguments
from samebits.arrays.library import Array, Shape, surely
from samebits.autodiff.bilinear import Bilinear
from samebits.autodiff.operation import Work
from samebits.autodiff.trace import Trace
from samebits.functions.products import require_bias_vector, require_outputs
from samebits.targets.building import Sum, copy
from samebits.targets.program import Program, Spec
from samebits.targets.views import View

_INPUTS, _TAPS, _OUTPUTS = "xyz", "rst", "uvw"


class _Axis(NamedTuple):
    """A spatial axis: its letter in the input, the weight and the output, and its geometry."""

    input: str
    tap: str
    output: str
    length: int
    taps: int
    stride: int
    dilation: int
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        """How much of the input a window covers."""
        return self.dilation * (self.taps - 1) + 1

    @property
    def outputs(self) -> int:
        """How many windows there are."""
        return (self.before + self.length + self.after - self.span) // self.stride + 1

    def phases(self) -> Iterator[_Phase]:
        """The input positions, grouped by remainder modulo the stride. A group shares its taps."""
        every = self.stride // math.gcd(self.stride, self.dilation)
        for first in range(min(self.stride, self.length)):
            reach = [first + self.before - tap * self.dilation for tap in range(self.taps)]
            tap = next((i for i, x in enumerate(reach) if x % self.stride == 0), self.taps)
            inputs, taps = range(first, self.length, self.stride), range(tap, self.taps, every)
            output = reach[tap] // self.stride if taps else 0
            yield _Phase(inputs, taps, output, -every * self.dilation // self.stride)


class _Phase(NamedTuple):
    """`inputs[i]` times `taps[j]` goes to the output `first + i + j * step`, if that exists."""

    inputs: range
    taps: range
    first: int
    step: int


def _axes(x: Shape, weight: Shape, options: Mapping[str, Any]) -> list[_Axis]:
    rank = len(options["axes"].split(" ")[0]) - 1

    def each(name: str) -> Sequence[int]:
        return options[name] * rank if len(options[name]) == 1 else options[name]  # type: ignore[no-any-return]

    strides, dilations, axes = each("stride"), each("dilation"), []
    for i, (length, taps) in enumerate(zip(x[-rank:], weight[-rank:], strict=True)):
        axis = _Axis(_INPUTS[i], _TAPS[i], _OUTPUTS[i], length, taps, strides[i], dilations[i])
        if options["before"] == "same":
            axes.append(axis._replace(before=(axis.span - 1) // 2, after=axis.span // 2))
        else:
            axes.append(axis._replace(before=each("before")[i], after=each("after")[i]))
    return axes


def _conv(
    x: Spec,
    weight: Spec,
    bias: Any = None,
    *,
    stride: Shape,
    dilation: Shape,
    before: Any,
    after: Any,
    groups: int,
) -> dict[str, str]:
    if not 1 <= (rank := len(weight.shape) - 2) <= 3:
        raise ValueError(
            f"weight has shape {weight.shape}. Give it [outputs, inputs // groups], and then 1 to "
            "3 spatial axes."
        )
    if len(x.shape) not in (rank + 1, rank + 2):
        raise ValueError(
            f"x has shape {x.shape}, but weight has {rank} spatial axes. Give x [samples, "
            "channels], or only [channels], and then as many spatial axes."
        )
    require_bias_vector(bias)
    for name, numbers in {"stride": stride, "dilation": dilation, "padding": before}.items():
        if numbers != "same" and len(numbers) not in (1, rank):
            raise ValueError(
                f"{name} has {len(numbers)} entries, but weight has {rank} spatial axes. Give one "
                "for all of them, or one for each."
            )
    if before == "same" and set(stride) != {1}:
        raise ValueError('padding="same" needs a stride of 1. Give the padding as numbers.')
    spatial = {"x": "c" + _INPUTS[:rank], "weight": "oi" + _TAPS[:rank]}
    return spatial | {"bias": "o", "result": "o" + _OUTPUTS[:rank]}


class _Conv(Bilinear):
    def result_lengths(self, shapes: Mapping[str, Shape], options: Mapping[str, Any]) -> Shape:
        x, weight, groups = shapes["x"], shapes["weight"], options["groups"]
        axes = _axes(x, weight, options)
        channels, (outputs, inputs) = x[-len(axes) - 1], weight[-len(axes) - 2 : -len(axes)]
        if surely(channels != inputs * groups) or surely(outputs % groups != 0):
            raise ValueError(
                f"x has {channels} channels and groups is {groups}, but weight has shape {weight}. "
                "Put the channels of x before its spatial axes, and give weight the shape "
                "[outputs, channels // groups, ...], where groups divides both."
            )
        require_outputs(shapes, outputs)
        for axis in axes:
            if surely(axis.taps < 1) or surely(axis.outputs < 1):
                raise ValueError(
                    f"x has shape {x}, but a window of weight, whose shape is {weight}, covers "
                    f"{axis.span} places. It must cover at least 1, and fit x with its padding."
                )
        return (outputs, *(axis.outputs for axis in axes))

    def separable(self, trace: Trace) -> str:
        return "o" if trace.constants["groups"] == 1 else ""

    def multiply(
        self, work: Work, role: str, views: Mapping[str, View], addend: View | None
    ) -> None:
        program, options, (x, weight, y) = work.program, work.trace.constants, views.values()
        axes = _axes(program.specs[x.register].shape, program.specs[weight.register].shape, options)
        groups, inputs = options["groups"], weight.length("i")
        outputs = weight.length("o") // groups

        def grouped(view: Any) -> Any:
            view = view and view.split("c", {"g": (groups, inputs), "i": (inputs, 1)})
            return view and view.split("o", {"g": (groups, outputs), "o": (outputs, 1)})

        if role == "x":
            _spread(work, axes, *map(grouped, (x, weight, y, addend)))
            return
        margins = {axis.input: (axis.before, axis.length, axis.after) for axis in axes}
        windows = _padded(program, grouped(x), margins)
        for axis in axes:
            parts = {axis.tap: (axis.taps, axis.dilation), axis.output: (axis.outputs, axis.stride)}
            windows = windows.split(axis.input, parts)
        weight, y = grouped(weight), grouped(y)
        out, other = (weight, y) if role == "weight" else (y, weight)
        summed = [x for x in [*work.batch, "i", *_TAPS, *_OUTPUTS] if x not in out.axes]
        Sum(program, out, work.wide).add(other, windows, summed).finish(grouped(addend))


def _spread(
    work: Work, axes: list[_Axis], x: View, weight: View, y: View, addend: View | None
) -> None:
    """The input's gradient: for each phase, a convolution with a stride of 1 that runs backward."""
    phases, margins = [list(axis.phases()) for axis in axes], {}
    for axis, own in zip(axes, phases, strict=True):
        low = min([0, *(p.first + (len(p.taps) - 1) * p.step for p in own if p.taps)])
        high = max([axis.outputs, *(p.first + len(p.inputs) for p in own if p.taps)])
        margins[axis.output] = -low, axis.outputs, high - axis.outputs
    padded = _padded(work.program, y, margins)
    summed = [name for name in [*work.batch, "o", *_TAPS] if name not in x.axes]
    for chosen in itertools.product(*phases):
        pairs, windows = list(zip(axes, chosen, strict=True)), padded
        for axis, phase in pairs:
            parts = {axis.tap: (len(phase.taps), phase.step), axis.input: (len(phase.inputs), 1)}
            windows = windows.split(axis.output, parts, margins[axis.output][0] + phase.first)
        inputs = {axis.input: phase.inputs for axis, phase in pairs}
        total = Sum(work.program, x.part(**inputs), work.wide)
        if all(phase.taps for phase in chosen):
            total.add(weight.part(**{axis.tap: p.taps for axis, p in pairs}), windows, summed)
        total.finish(addend and addend.part(**inputs))


def _padded(program: Program, x: View, margins: Mapping[str, tuple[int, int, int]]) -> View:
    """`x` padded with zeros. `margins` gives (before, length, after) for each padded axis."""
    if not any(before or after for before, _, after in margins.values()):
        return x
    lengths = {name: axis.length for name, axis in x.axes.items() if name not in margins}
    lengths |= {name: sum(parts) for name, parts in margins.items()}
    padded = program.scratch(program.specs[x.register].dtype, lengths)
    copy(program, None, padded)
    inside = {name: range(before, before + n) for name, (before, n, _) in margins.items()}
    if all(inside.values()):
        copy(program, x, padded.part(**inside))
    return padded


CONV = _Conv(_conv, static=["stride", "dilation", "before", "after", "groups"])


def _integers(name: str, value: Any, low: int) -> Shape:
    entries = value if isinstance(value, tuple | list) else [value]
    return tuple([operator.index(arguments.integer(name, x, low)) for x in entries])


def _margins(padding: Any) -> tuple[Any, Any]:
    if isinstance(padding, str):
        is_same = arguments.choice("padding", padding, ("same", "valid")) == "same"
        return ("same", "same") if is_same else ((0,), (0,))
    entries = padding if isinstance(padding, tuple | list) else [padding]
    pairs = [_integers("padding", entry, 0) for entry in entries]
    if any([len(pair) not in (1, 2) for pair in pairs]):  # noqa: C419
        raise ValueError(f"padding is {padding}. Give each axis a number, or (before, after).")
    return tuple([pair[0] for pair in pairs]), tuple([pair[-1] for pair in pairs])


def geometry(stride: Any, padding: Any, dilation: Any, groups: Any) -> dict[str, Any]:
    """The options of `CONV`, from those of `conv`."""
    before, after = _margins(padding)
    return {
        "stride": _integers("stride", stride, 1),
        "dilation": _integers("dilation", dilation, 1),
        "before": before,
        "after": after,
        "groups": arguments.integer("groups", groups, 1),
    }


def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[int | tuple[int, int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    dtype: Any = None,
    compiled: bool = True,
) -> Array:
    """Convolution along 1 to 3 axes, as torch's `conv1d` to `conv3d` define it.

    Each element is a chain, as in `matmul`: over the input channels, and within each over the
    window. The weight's gradient sums by sample and then by output position. The input's gradient
    sums by output channel and then by position in the window.

    Args:
        x: [samples, channels, *spatial], or without the first axis.
        weight: [outputs, channels // groups, *window].
        bias: One number for each output.
        stride: From one window to the next, for all axes or for each.
        padding: Zeros at both ends, for all axes or for each. An axis may have (before, after).
            "same" keeps the lengths, and "valid" is 0.
        dilation: From one place of a window to the next.
        groups: Splits the channels and the outputs into this many independent convolutions.
        dtype: The result's dtype. By default, that of `x`.
        compiled: False computes one operation at a time, to the same bits.

    Example:
        >>> import numpy as np, samebits as sb
        >>> sb.conv(np.float32([[1, 2, 4]]), np.float32([[[-1, 1]]]), padding=[(1, 0)])
        array([[1., 1., 2.]], dtype=float32)
    """
    options = geometry(stride, padding, dilation, groups)
    return CONV.along(None, [x, weight, bias], options, dtype, compiled)
