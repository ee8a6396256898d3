"""The kernels around the rule: accumulating, measuring, and deciding whether and how far to step.

Slots named "run.*" are the scalars of the state, and "now.*" pass between the kernels of one step.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable

from samebits.arrays import dtypes
from samebits.graph import norm
from samebits.graph.elementary import ldexp, power_of_two
from samebits.graph.kernel import Kernel, Tracer
from samebits.graph.node import Level
from samebits.graph.rounding import cast
from samebits.graph.value import Value, apply, clip, const, convert, is_finite, minimum, where
from samebits.optim import loss_scale
from samebits.optim.settings import StepFlags
from samebits.targets.program import Spec

SHARED, LEAF = Level.SHARED, Level.LEAF
_INT_MAX = 2**31 - 1

PEAKS = {"now.peak": Spec("int32", ()), "now.culprit": Spec("int32", ())}
FIRST_TOTALS = {f"now.first{i}": Spec("int32", (2,)) for i in range(norm.LIMBS)}
SECOND_TOTALS = {f"now.second{i}": Spec("int32", (2,)) for i in range(norm.LIMBS)}
MEASURES = PEAKS | FIRST_TOTALS | SECOND_TOTALS
HANDED_ON = {
    **MEASURES,
    "now.shift": ("int32", ()),
    "now.root": ("float32", ()),
    "now.scale": ("float32", ()),
    "now.closes": ("bool", ()),
    "now.applies": ("bool", ()),
}


def increment(count: Value) -> Value:
    """`count + 1`, staying at the largest int32 rather than wrapping."""
    return minimum(count, _INT_MAX - 1) + 1


def _is_present(t: Tracer, flags: StepFlags, grad_dtype: str | None) -> Value:
    """Whether the leaf has a gradient in this call."""
    if grad_dtype and flags.has_blanks:
        return t.read("now.present", "float32", LEAF) != 0
    return const(bool(grad_dtype), "bool")


def _has_sum(t: Tracer) -> Value:
    return t.read("grad_count", "int32", LEAF) > 0


def has_gradient(t: Tracer, flags: StepFlags, grad_dtype: str | None) -> Value:
    """Whether the leaf has had any gradient in this window."""
    present = _is_present(t, flags, grad_dtype)
    may_wait = flags.accumulate > 1 and (flags.has_blanks or not grad_dtype)
    return present | _has_sum(t) if may_wait else present


def window_sum(t: Tracer, flags: StepFlags, dtype: str, grad_dtype: str | None) -> Value:
    """The sum of the leaf's gradients in this window, with the loss scale still in it."""
    parts = []
    if flags.accumulate > 1:  # A closed window's sum is ignored, which saves a pass to clear it.
        parts.append(where(_has_sum(t), t.read("grad_sum", dtype), -0.0))
    if grad_dtype:
        grad = cast(t.read("grad", grad_dtype), dtype)
        is_mixed = parts and flags.has_blanks  # Otherwise a guard keeps blanks from being read.
        parts.append(where(_is_present(t, flags, grad_dtype), grad, -0.0) if is_mixed else grad)
    return sum(parts[1:], parts[0])


def prepared_gradient(t: Tracer, flags: StepFlags, dtype: str, grad_dtype: str | None) -> Value:
    """The gradient as the rule sees it: unscaled, averaged and clipped."""
    grad = window_sum(t, flags, dtype, grad_dtype)
    if not (flags.clips or flags.unscales or flags.accumulate > 1):
        return grad
    divisor = _divisor(flags, convert(t.read("now.scale", "float32", SHARED), dtype))
    if not flags.clips:
        return grad * (1 / divisor)
    root = convert(t.read("now.root", "float32", SHARED), dtype)
    shift = t.read("now.shift", "int32", SHARED)
    limit = t.read("max_grad_norm", dtype, SHARED)
    clips = ~(ldexp(root / divisor, -shift) <= limit) & (limit < math.inf)
    # The factor limit / norm may be too small for a float, so it is applied in two parts.
    layout = dtypes.FORMATS[dtype]
    first = clip(shift, layout.min_exponent, layout.bias)
    second = where(is_finite(root), ldexp(limit / root, shift - first), math.nan)
    return grad * where(clips, power_of_two(first, dtype), 1) * where(clips, second, 1 / divisor)


def _divisor(flags: StepFlags, scale: Value) -> Value:
    return (scale if flags.unscales else const(1, scale.dtype)) * flags.accumulate


def _closes(t: Tracer, flags: StepFlags) -> Value:
    """Whether this call brings the last gradient of a window."""
    return t.read("run.pending", "int32", SHARED) >= flags.accumulate - 1


def _guess(t: Tracer, flags: StepFlags) -> Value:
    return norm.guess(_divisor(flags, t.read("run.loss_scale", "float32", SHARED)))


def _read_all(t: Tracer, slots: Iterable[str]) -> list[Value]:
    return [t.read(slot, "int32", SHARED) for slot in slots]


def _guessed_well(t: Tracer, flags: StepFlags) -> Value:
    peak = t.read("now.peak", "int32", SHARED)
    return norm.suits(_guess(t, flags), peak, _read_all(t, FIRST_TOTALS))


def _pass(t: Tracer, flags: StepFlags, grad_dtype: str | None, is_needed: Value) -> Kernel:
    kernel = t.kernel(is_needed & has_gradient(t, flags, grad_dtype))
    return dataclasses.replace(kernel, split_axes=flags.split_axes)


@functools.lru_cache(maxsize=256)
def first_pass(flags: StepFlags, dtype: str, grad_dtype: str | None) -> Kernel:
    """Finds the largest gradient and the first leaf that is not finite, and sums the squares."""
    t = Tracer()
    grad = window_sum(t, flags, dtype, grad_dtype)
    t.write("now.peak", norm.peak(grad), SHARED)
    t.write("now.culprit", apply("peak", where(is_finite(grad), 0, _INT_MAX - t.rank())), SHARED)
    if flags.clips:
        for slot, total in zip(
            FIRST_TOTALS, norm.square_totals(grad, _guess(t, flags)), strict=True
        ):
            t.write(slot, total, SHARED)
    return _pass(t, flags, grad_dtype, _closes(t, flags))


@functools.lru_cache(maxsize=256)
def second_pass(flags: StepFlags, dtype: str, grad_dtype: str | None) -> Kernel:
    """Sums the squares again, if the gradients were too large or small for the first pass."""
    t = Tracer()
    grad, peak = window_sum(t, flags, dtype, grad_dtype), t.read("now.peak", "int32", SHARED)
    for slot, total in zip(SECOND_TOTALS, norm.square_totals(grad, peak), strict=True):
        t.write(slot, total, SHARED)
    is_needed = _closes(t, flags) & norm.all_finite(peak) & ~_guessed_well(t, flags)
    return _pass(t, flags, grad_dtype, is_needed)


@functools.lru_cache(maxsize=256)
def decision_kernel(flags: StepFlags) -> Kernel:
    """Decides whether the step applies, and advances the scalars of the state."""
    t = Tracer()

    def read(slot: str, dtype: str = "int32") -> Value:
        return t.read(slot, dtype, SHARED)

    def update(slot: str, condition: Value, value: Value) -> None:
        t.write(slot, where(condition, value, read(slot, value.dtype)), SHARED)

    closes = applies = _closes(t, flags)
    peak, scale = read("now.peak"), read("run.loss_scale", "float32")
    finite = norm.all_finite(peak)
    if flags.skips:
        applies = closes & finite
        update("run.skipped", closes & ~finite, increment(read("run.skipped")))
    if flags.skips or flags.clips:
        update("run.first_nonfinite", closes, where(finite, -1, _INT_MAX - read("now.culprit")))
    if flags.clips:
        suits = _guessed_well(t, flags)
        first, second = (
            norm.scaled_norm(_read_all(t, x), peak) for x in (FIRST_TOTALS, SECOND_TOTALS)
        )
        root, shift = (
            where(suits, first, second),
            norm.shift(where(suits, _guess(t, flags), peak)),
        )
        t.write("now.root", root, SHARED)
        t.write("now.shift", shift, SHARED)
        size = where(finite, ldexp(root / _divisor(flags, scale), -shift), root)
        update("run.grad_norm", closes, size)
    if flags.dynamic_scale:
        new, good = loss_scale.adjust(flags.dynamic_scale, scale, read("run.good_steps"), finite)
        update("run.loss_scale", closes, new)
        update("run.good_steps", closes, good)
    update("run.step", applies, increment(read("run.step")))
    t.write("run.pending", where(closes, 0, read("run.pending") + 1), SHARED)
    for slot, value in (("now.scale", scale), ("now.closes", closes), ("now.applies", applies)):
        t.write(slot, value, SHARED)
    return t.kernel()


@functools.lru_cache(maxsize=256)
def accumulate_kernel(flags: StepFlags, dtype: str, grad_dtype: str) -> Kernel:
    """Adds a gradient to an open window."""
    t = Tracer()
    t.write("grad_sum", window_sum(t, flags, dtype, grad_dtype))
    t.write("grad_count", t.read("grad_count", "int32", LEAF) + 1, LEAF)
    return t.kernel(~t.read("now.closes", "bool", SHARED) & _is_present(t, flags, grad_dtype))


@functools.lru_cache(maxsize=256)
def closing_kernel() -> Kernel:
    """Marks a leaf's window as empty once it has closed."""
    t = Tracer()
    t.write("grad_count", const(0, "int32"), LEAF)
    return t.kernel(t.read("now.closes", "bool", SHARED))
