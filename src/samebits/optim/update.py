"""The fused kernel of a leaf: read it from its storage, apply the rule, and store it again."""

from __future__ import annotations

import functools

from samebits.arrays import dtypes
from samebits.graph.kernel import Kernel, Tracer
from samebits.graph.node import Level
from samebits.graph.noise import noise
from samebits.graph.rounding import cast
from samebits.graph.value import Value, convert, where
from samebits.optim import control, squares
from samebits.optim.moments import MOMENT_STORAGES
from samebits.optim.rule import bind
from samebits.optim.settings import Recipe, StepFlags
from samebits.optim.weights import Noise, weight_storage

_RESERVED = (
    "weight",
    "grad",
    "delta",
    "step",
    "identity",
    "master",
    "offset",
    "grad_sum",
    "grad_count",
    "rate",
    "lr_scale",
    "max_grad_norm",
)


def noise_of(t: Tracer, count: Value, is_shard: bool, purpose: str = "") -> Noise:
    """The rounding noise of a leaf's buffers at one count. A shard has an "offset" in the whole."""
    index = t.index() + t.read("offset", "int32", Level.LEAF) if is_shard else t.index()
    seed, leaf = t.read("run.seed", "int32", Level.SHARED), t.read("identity", "int32", Level.LEAF)
    return lambda buffer: noise(seed, leaf, count, purpose + buffer, index)


@functools.lru_cache(maxsize=1024)
def update_kernel(
    recipe: Recipe,
    flags: StepFlags,
    weight_dtype: str,
    grad_dtype: str | None,
    as_delta: bool = False,
    is_shard: bool = False,
) -> Kernel:
    """One step of one kind of leaf.

    Args:
        recipe: The rule and the storages.
        flags: What happens to the gradient first, and whether the step may be left out.
        weight_dtype: The real dtype of the visible weight.
        grad_dtype: That of the gradient; None if only accumulated ones are left to apply.
        as_delta: Write what to add to the visible weight, as optax wants, instead of the weight.
        is_shard: Whether the leaf is a part of a larger tensor.
    """
    t, dtype, rule = Tracer(), dtypes.compute_dtype(weight_dtype), recipe.rule
    weights, moments = weight_storage(recipe.weights, weight_dtype), MOMENT_STORAGES[recipe.moments]
    count = control.increment(t.read("step", "int32", Level.LEAF))
    noise = noise_of(t, count, is_shard)
    hyper = bind(recipe.form, lambda i: t.read(f"number.{i}", dtype, Level.SHARED))
    if recipe.schedule:  # Always its float32 value, which is what a scheduler would write.
        hyper["lr"] = convert(t.read("rate", "float32", Level.SHARED), dtype) * hyper["lr"]
    hyper["lr"] = hyper["lr"] * t.read("lr_scale", dtype, Level.SHARED)

    def read(name: str) -> Value:
        return moments.read(t, name, dtype, name in rule.squares)

    weight = weights.read(t, weight_dtype)
    grad = control.prepared_gradient(t, flags, dtype, grad_dtype)
    trace = functools.partial(rule.trace, weight, grad, read, convert(count, dtype))
    if recipe.moments == "int8":
        squares.check(rule, hyper, trace, read)
    change, new_moments = trace(**hyper)
    visible, remainder = weights.split(weight + change, weight_dtype, noise)

    t.write("step", count, Level.LEAF)
    if not as_delta:
        t.write("weight", visible)
    elif weight_dtype in dtypes.HALVES:
        t.write("delta", _delta(t.read("weight", weight_dtype), visible))
    else:
        t.write("delta", change)
    for name, value in new_moments.items():
        _check_moment_name(rule.name, name)
        moments.write(t, name, value, name in rule.squares, noise)
    if weights.slot and remainder is not None:
        t.write(weights.slot, remainder)

    guard = None
    if flags.skips or flags.accumulate > 1 or flags.has_blanks:
        applies = t.read("now.applies", "bool", Level.SHARED)
        guard = applies & control.has_gradient(t, flags, grad_dtype)
    return t.kernel(guard, flags.numerics)


def _delta(old: Value, new: Value) -> Value:
    """A float32 that takes one half to another when added. -0.0 leaves even a zero as it is."""
    before, after = cast(old, "float32"), cast(new, "float32")
    return where(before == after, -0.0, after - before)


def _check_moment_name(rule: str, name: object) -> None:
    if not isinstance(name, str) or not name.isidentifier():
        raise TypeError(f"{rule} names a moment {name!r}. Use a name such as 'exp_avg'.")
    if name in _RESERVED or name.startswith(("remainder", "compensation")):
        raise ValueError(f"{rule} names a moment {name!r}, which is reserved. Rename it.")
