"""The graph of a leaf's step: read it from its storage, apply the rule, and store it again."""

from __future__ import annotations

import dataclasses
import functools

from samebits.arrays import dtypes
from samebits.arrays.caches import cached_property
from samebits.graph import tensors
from samebits.graph.kernel import Kernel, Tracer
from samebits.graph.node import Level
from samebits.graph.noise import noise
from samebits.graph.rounding import cast
from samebits.graph.value import Value, convert, where
from samebits.optim import control, squares
from samebits.optim.moments import MOMENT_STORAGES, MomentStorage
from samebits.optim.rule import bind
from samebits.optim.settings import Recipe, StepFlags
from samebits.optim.weights import Noise, weight_storage
from samebits.targets.program import Spec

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
    """The rounding noise of a leaf's buffers at one step. A shard adds its "offset" to indices."""
    index = t.index() + t.read("offset", "int32", Level.LEAF) if is_shard else t.index()
    seed, leaf = t.read("run.seed", "int32", Level.SHARED), t.read("identity", "int32", Level.LEAF)
    return lambda buffer: noise(seed, leaf, count, purpose + buffer, index)


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """The graph of a leaf's step, and the shapes in it."""

    kernel: Kernel
    leaf: tensors.Leaf

    @cached_property
    def is_whole(self) -> bool:
        """Whether an element's step depends on other elements. Then `optim.whole` launches it."""
        return bool(self.leaf.slots) or any(node.op == "whole" for node in self.kernel.nodes)


def fitted(recipe: Recipe, flags: StepFlags, weight: Spec, label: str) -> Recipe:
    """The recipe, with the weight's shape if the rule needs it. Raises for an unfit weight."""
    dtype = dtypes.real(weight.dtype)
    if dtype not in dtypes.FLOATS:
        raise TypeError(
            f"{label} has dtype {weight.dtype}, which cannot be trained. Convert it to "
            f"{', '.join(dtypes.FLOATS)} or complex, or leave it out of the parameters."
        )
    if recipe.shape is not None or not needs_shape(recipe, flags, dtype):
        return recipe
    recipe = dataclasses.replace(recipe, shape=weight.shape)
    try:
        update = update_of(recipe, flags, dtype, dtype)
    except ValueError as error:
        raise ValueError(f"{label} has shape {weight.shape}. {error}") from error
    if update.is_whole and weight.dtype in dtypes.COMPONENTS:
        raise TypeError(
            f"{label} is {weight.dtype}, but {recipe.rule.name} takes sums or products of a whole "
            "tensor, which must be real. Train its real and imaginary parts as two parameters."
        )
    return recipe


@functools.lru_cache(maxsize=1024)
def needs_shape(recipe: Recipe, flags: StepFlags, dtype: str) -> bool:
    """Whether one graph cannot serve weights of all shapes."""
    try:
        return update_of(recipe, flags, dtype, dtype).is_whole
    except tensors.NeedsShape:
        return True


@functools.lru_cache(maxsize=1024)
def update_of(
    recipe: Recipe,
    flags: StepFlags,
    weight_dtype: str,
    grad_dtype: str | None,
    as_delta: bool = False,
    is_shard: bool = False,
) -> Update:
    """One step of one kind of leaf.

    Args:
        recipe: The rule and the storages, `fitted` to the weight.
        flags: What happens to the gradient first, and whether the step may be left out.
        weight_dtype: The real dtype of the visible weight.
        grad_dtype: The real dtype of the gradient; None if the leaf has only accumulated ones.
        as_delta: Write what to add to the visible weight, as optax wants, instead of the weight.
        is_shard: Whether the leaf is a part of a larger tensor.
    """
    t, dtype, rule = Tracer(), dtypes.compute_dtype(weight_dtype), recipe.rule
    weights = weight_storage(recipe.weights, weight_dtype)
    count = control.increment(t.read("step", "int32", Level.LEAF))
    noise = noise_of(t, count, is_shard)
    hyper = bind(recipe.form, lambda i: t.read(f"number.{i}", dtype, Level.SHARED))
    if recipe.schedule:  # Always its float32 value, which is what a scheduler would write.
        hyper["lr"] = convert(t.read("rate", "float32", Level.SHARED), dtype) * hyper["lr"]
    hyper["lr"] = hyper["lr"] * t.read("lr_scale", dtype, Level.SHARED)

    leaf = tensors.Leaf(recipe.shape)

    def storage(name: str) -> MomentStorage:
        return MOMENT_STORAGES["float32" if name in leaf.slots else recipe.moments]

    def read(name: str) -> Value:
        return storage(name).read(t, name, dtype, name in rule.squares)

    weight = weights.read(t, weight_dtype)
    grad = control.prepared_gradient(t, flags, dtype, grad_dtype)
    trace = functools.partial(rule.trace, leaf, weight, grad, read, convert(count, dtype))
    change, new_moments = trace(hyper)
    if recipe.moments == "int8":
        squares.check(rule, hyper, trace, read, leaf)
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
        storage(name).write(t, name, value, name in rule.squares, noise)
    if weights.slot and remainder is not None:
        t.write(weights.slot, remainder)

    guard = None
    if flags.skips or flags.accumulate > 1 or flags.has_blanks:
        applies = t.read("now.applies", "bool", Level.SHARED)
        guard = applies & control.has_gradient(t, flags, grad_dtype)
    return Update(t.kernel(guard, flags.numerics), leaf)


def _delta(old: Value, new: Value) -> Value:
    """The float32 to add to `old` to get `new`. For no change, -0.0, which keeps a zero's sign."""
    before, after = cast(old, "float32"), cast(new, "float32")
    return where(before == after, -0.0, after - before)


def _check_moment_name(rule: str, name: object) -> None:
    if not isinstance(name, str) or not name.isidentifier():
        raise TypeError(f"{rule} names a moment {name!r}. Use a name such as 'exp_avg'.")
    if name in _RESERVED or name.startswith(("remainder", "compensation")):
        raise ValueError(f"{rule} names a moment {name!r}, which is reserved. Rename it.")
