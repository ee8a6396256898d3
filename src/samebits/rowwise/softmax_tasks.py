"""Softmax and its relatives as tasks: their checks, kernels and gradients."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from samebits.arrays import arguments, dtypes
from samebits.arrays.caches import cached_property
from samebits.arrays.library import Array, Library, Shape
from samebits.autodiff.function import Backward, Function, make
from samebits.graph.kernel import Kernel, Tracer
from samebits.graph.node import Level
from samebits.graph.rounding import cast
from samebits.graph.rows import row_length
from samebits.graph.value import Value, convert, signed, where
from samebits.rowwise import checks, formulas
from samebits.targets.program import Program, Spec

TEMPERATURES = arguments.Interval(0, 1e30, "(]")
"""Their reciprocals are normal numbers."""


@dataclasses.dataclass(frozen=True, eq=False)
class Softmax(Function):
    """Takes `x`, and `mask` and `length` if it has them. Its one number is the temperature."""

    function: str
    axis: int
    dtype: str | None
    tempered: bool
    has_mask: bool
    has_length: bool

    def __post_init__(self) -> None:
        arguments.flag("compiled", self.compiled)
        arguments.integer("axis", self.axis, -64, 63)
        if self.dtype is not None:
            arguments.choice("dtype", self.dtype, dtypes.FLOATS)

    @cached_property
    def slots(self) -> list[str]:
        return ["x", *["mask"] * self.has_mask, *["length"] * self.has_length]

    @property
    def subject(self) -> int:
        """Which of the arrays has the rows."""
        return 0

    def checked(
        self, library: Library, arrays: list[Array], numbers: list[Any]
    ) -> tuple[list[Array], list[Any]]:
        if self.tempered:
            numbers = [arguments.hyperparameter("temperature", numbers[0], TEMPERATURES)]
        if self.has_mask or self.has_length:
            name, arrays = self.slots[self.subject], list(arrays)
            shape = tuple(arrays[self.subject].shape)
            axis = checks.axis_of(name, shape, self.axis)
            if self.has_mask:
                i = self.slots.index("mask")
                arrays[i] = _checked_mask(library, arrays[i], shape)
            if self.has_length:
                arrays[-1] = _checked_length(library, arrays[-1], shape, axis)
        return arrays, numbers

    def results(self, specs: Sequence[Spec]) -> list[Spec]:
        dtype, shape = specs[0]
        if self.function == "logsumexp":
            shape = _without(shape, checks.axis_of("x", shape, self.axis))
        return [Spec(self.dtype or dtype, shape)]

    def build(self, specs: Sequence[Spec]) -> Program:
        name, shape = self.slots[self.subject], specs[self.subject].shape
        checks.require_float(name, specs[self.subject])
        axis = checks.axis_of(name, shape, self.axis)
        checks.require_countable(name, shape[axis])
        program, (result,) = Program(specs), self.results(specs)
        given = {slot: spec.dtype for slot, spec in zip(self.slots, specs, strict=True)}
        slots = {slot: i for i, slot in enumerate(given)}
        slots["result"] = program.result(result, like=self.subject, tag="result")
        if self.tempered:
            slots["temperature"] = program.number(
                0, dtypes.compute_dtype(result.dtype, *given.values())
            )
        kernel = _kernel(self.function, tuple(given.items()), result.dtype, self.tempered)
        program.launch(kernel, slots, axis=axis)
        return program

    def backward(self, arrays: Sequence[Array], results: Sequence[Array]) -> Backward:
        reduces, dtype = self.function == "logsumexp", dtypes.name_of(arrays[0].dtype)
        masks = self.has_mask and reduces, self.has_length and reduces
        fields = self.compiled, f"{self.function}_backward", self.axis, dtype, self.tempered, *masks
        return Backward(make("SoftmaxBackward", *fields), list(arrays if reduces else results))


@dataclasses.dataclass(frozen=True, eq=False)
class SoftmaxBackward(Softmax):
    """Takes `grad`, then the output `y`, or for logsumexp all that it took."""

    has_backward = False

    @cached_property
    def slots(self) -> list[str]:
        saved = "x" if self.function == "logsumexp_backward" else "y"
        return ["grad", saved, *["mask"] * self.has_mask, *["length"] * self.has_length]

    @property
    def subject(self) -> int:
        return 1

    def results(self, specs: Sequence[Spec]) -> list[Spec]:
        return [Spec(self.dtype or specs[1].dtype, specs[1].shape)]

    def build(self, specs: Sequence[Spec]) -> Program:
        checks.require_float("grad", specs[0])
        shape = specs[1].shape
        if self.slots[1] == "x":
            shape = _without(shape, checks.axis_of("x", shape, self.axis))
        if specs[0].shape != shape:
            raise ValueError(f"grad has shape {specs[0].shape}. Give it the result's, {shape}.")
        return super().build(specs)


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def _broadcast(library: Library, name: str, array: Array, shape: Shape, what: str) -> Array:
    own = tuple(array.shape)
    if own == shape:
        return array
    if len(own) > len(shape) or any(
        a not in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} has shape {own}, which does not broadcast to {shape}, {what}.")
    return library.xp.broadcast_to(array, shape)


def _checked_mask(library: Library, mask: Array, shape: Shape) -> Array:
    if (dtype := dtypes.name_of(mask.dtype)) != "bool":
        raise TypeError(
            f"mask has dtype {dtype}, but must be bool, with True for what to keep. Compare it "
            "with 0, or if it is additive, add it to x."
        )
    return _broadcast(library, "mask", mask, shape, "the shape of x")


def _checked_length(library: Library, length: Array, shape: Shape, axis: int) -> Array:
    checks.require_integer("length", length)
    if library.is_readable(length) and (host := library.to_numpy(length)).size:
        for extreme in (int(np.min(host)), int(np.max(host))):
            if not 0 <= extreme <= shape[axis]:
                raise ValueError(f"length must be from 0 to {shape[axis]}, got {extreme}.")
    if len(shape) == 1 and tuple(length.shape) == (1,):
        length = library.xp.reshape(length, ())
    return _broadcast(
        library, "length", length, _without(shape, axis), "that of x without the axis"
    )


@functools.lru_cache(maxsize=256)
def _kernel(
    function: str, given: tuple[tuple[str, str], ...], dtype: str, tempered: bool
) -> Kernel:
    t, held = Tracer(), dict(given)
    wide, coldness = dtypes.compute_dtype(dtype, *held.values()), None
    if tempered:
        temperature = t.read("temperature", wide, Level.SHARED)
        valid = (temperature > 0) & (temperature <= TEMPERATURES.high)
        coldness = where(valid, 1 / temperature, math.nan)

    def read(slot: str, level: Level = Level.ELEMENT) -> Value:
        return cast(t.read(slot, held[slot], level), wide)

    if "y" in held:
        grad = -read("grad") if function == "softmin_backward" else read("grad")
        formula = getattr(formulas, function.replace("softmin", "softmax"))
        t.write("result", cast(formula(read("y"), grad, coldness), dtype))
        return t.row_kernel()

    x, keeps = -read("x") if function == "softmin" else read("x"), []
    if "mask" in held:
        keeps.append(t.read("mask", "bool"))
    if "length" in held:
        length = signed(t.read("length", held["length"], Level.GROUP))
        valid = (length >= 0) & (length <= convert(row_length(), length.dtype))
        keeps.append(t.index() < where(valid, convert(length, "int32"), row_length()))
        x = where(valid, x, math.nan)
    keep = functools.reduce(Value.__and__, keeps) if keeps else True
    x = where(keep, x, -math.inf)
    if function == "logsumexp":
        t.write("result", cast(formulas.logsumexp(x, coldness), dtype), Level.GROUP)
    elif function == "logsumexp_backward":
        gradient = formulas.logsumexp_backward(x, read("grad", Level.GROUP), coldness)
        t.write("result", cast(gradient, dtype))
    elif function == "log_softmax":  # A NaN spreads over its row, but not to what is masked.
        t.write("result", cast(where(keep, formulas.log_softmax(x, coldness), -math.inf), dtype))
    else:
        t.write("result", cast(where(keep, formulas.softmax(x, coldness), 0), dtype))
    return t.row_kernel()
