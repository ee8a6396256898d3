"""An optimizer's state: what it holds for the whole run, and what for each leaf."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from samebits.arrays import dtypes
from samebits.arrays.finding import library_of
from samebits.arrays.library import Array, Library, Shape
from samebits.arrays.trees import Tree
from samebits.graph.node import BLOCK, Level
from samebits.graph.noise import identity
from samebits.optim.settings import Recipe, RunOptions, StepFlags
from samebits.optim.update import fitted, update_of
from samebits.targets.program import Spec

LeafState: TypeAlias = dict[str, Array]
"""A leaf's "step", its "identity" and its buffers."""
Extent: TypeAlias = Level | Shape
"""How often a slot's value changes within a leaf, or the shape that the rule gave it."""
BOOKKEEPING = "step", "identity", "grad_sum", "grad_count"
"""The slots of a leaf that hold neither a moment nor a remainder."""


class OptimizerState(NamedTuple):
    """A tree of arrays whose structure, shapes and dtypes never change.

    Attributes:
        step: How many steps have been applied. It drives schedules.
        skipped: How many were left out because a gradient was not finite.
        grad_norm: The last global norm, unscaled and before clipping. It is measured only with
            `max_grad_norm`, and until then is NaN, or -1 under `jax_debug_nans`.
        loss_scale: What to multiply the next loss by. 1 without `loss_scale`.
        good_steps: Finite steps since the loss scale last changed. -1 after an overflow with the
            scale at its minimum.
        pending: Gradients accumulated since the last step.
        first_nonfinite: The position of the first leaf whose last gradient was not finite, or -1.
        seed: The seed of the rounding noise, as two words.
        counts: For each leaf, how many steps it has taken.
        identities: For each leaf, the hash of the name that it had at `init`.
        buffers: For each kind of buffer, a tree like the parameters, with None where a leaf
            needs none.
    """

    step: Array
    skipped: Array
    grad_norm: Array
    loss_scale: Array
    good_steps: Array
    pending: Array
    first_nonfinite: Array
    seed: Array
    counts: Tree
    identities: Tree
    buffers: dict[str, Tree]


_INT, _FLOAT = Spec("int32", ()), Spec("float32", ())
RUN_SPECS = {
    "step": _INT,
    "skipped": _INT,
    "grad_norm": _FLOAT,
    "loss_scale": _FLOAT,
    "good_steps": _INT,
    "pending": _INT,
    "first_nonfinite": _INT,
    "seed": Spec("int32", (2,)),
}


def initial_run_state(run: RunOptions, library: Library, device: Any = None) -> dict[str, Array]:
    """The scalars of a new state."""
    values = {
        "grad_norm": -1 if library.traps(math.nan) else math.nan,
        "loss_scale": run.initial_scale,
        "first_nonfinite": -1,
    }
    with library.unwatched():
        return {
            name: _words(run.seed, library, device)
            if name == "seed"
            else library.from_numpy(np.array(values.get(name, 0), spec.dtype), device)
            for name, spec in RUN_SPECS.items()
        }


def _words(seed: Any, library: Library, device: Any) -> Array:
    """The lower and the upper half of a seed's 64 bits."""
    if isinstance(seed, int):
        words = np.array([seed & 0xFFFFFFFF, seed >> 32], np.uint32).view(np.int32)
        return library.from_numpy(words, device)
    if library_of(seed, "seed") is not library:
        raise TypeError(f"seed is traced, but params are arrays of {library.name}. Convert them.")
    upper = seed >> 32 if seed.dtype.itemsize == 8 else seed * 0
    return library.xp.stack([library.convert(x, "int32") for x in (seed, upper)])


@functools.lru_cache(maxsize=1024)
def leaf_slots(recipe: Recipe, flags: StepFlags, dtype: str) -> Mapping[str, tuple[str, Extent]]:
    """The dtype and extent of each slot of a leaf's state, from the graph of a `fitted` recipe."""
    slots: dict[str, tuple[str, Extent]] = dict.fromkeys(
        ("step", "identity"), ("int32", Level.LEAF)
    )
    update = update_of(recipe, flags, dtype, dtype)
    for output in update.kernel.outputs:
        if output.slot != "weight":
            slots[output.slot] = output.node.dtype, update.leaf.slots.get(output.slot, output.level)
    if flags.accumulate > 1:
        slots["grad_sum"] = dtypes.compute_dtype(dtype), Level.ELEMENT
        slots["grad_count"] = "int32", Level.LEAF
    return slots


def moment_names(recipe: Recipe, flags: StepFlags) -> list[str]:
    """The moments that the rule of a `fitted` recipe keeps."""
    slots = leaf_slots(recipe.plain(), flags, "float32")
    return [slot for slot in slots if slot not in BOOKKEEPING]


def buffer_spec(weight: Spec, dtype: str, level: Extent = Level.ELEMENT) -> Spec:
    """The array that holds a slot of the given dtype and extent for a weight."""
    if isinstance(level, tuple):
        return Spec(dtype, level)
    if level is Level.GROUP:
        row = weight.row_size
        if row % BLOCK == 0:  # Then the blocks can be sharded by rows, as the weight is.
            return Spec(dtype, (weight.shape[0], row // BLOCK))
        return Spec(dtype, (-(-weight.size // BLOCK),))
    if level is not Level.ELEMENT:
        return Spec(dtype, ())
    if weight.dtype not in dtypes.COMPONENTS:
        return Spec(dtype, weight.shape)
    return weight if dtype == dtypes.real(weight.dtype) else Spec(dtype, (*weight.shape, 2))


def leaf_specs(recipe: Recipe, flags: StepFlags, weight: Spec, label: str) -> dict[str, Spec]:
    """The arrays in the state of a weight."""
    slots = leaf_slots(fitted(recipe, flags, weight, label), flags, dtypes.real(weight.dtype))
    return {slot: buffer_spec(weight, *kind) for slot, kind in slots.items()}


def spec_of(array: Array) -> Spec:
    """The dtype and shape of an array."""
    return Spec(dtypes.name_of(array.dtype), tuple(array.shape))


def initial_leaf_state(recipe: Recipe, flags: StepFlags, weight: Array, name: str) -> LeafState:
    """The state of a weight that has taken no step. Its bare name keys its rounding noise."""
    label = f"The parameter {name!r}"
    library = library_of(weight, label)
    library.require(weight, label)
    weight = library.plain(weight)
    specs = leaf_specs(recipe, flags, spec_of(weight), label)
    with library.unwatched():  # A graph that made the state would reset it whenever it ran.
        state = {slot: library.zeros(x.shape, x.dtype, weight) for slot, x in specs.items()}
        name_hash = np.array(identity(name), np.int32)
        state["identity"] = library.from_numpy(name_hash, library.device(weight))
    return state
