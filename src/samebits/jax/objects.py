"""Objects of Flax NNX, which a function may change."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

import jax


def objects_in(tree: Any) -> list[Any]:
    """The outermost ones."""
    if not (nnx := sys.modules.get("flax.nnx")):
        return []

    def is_object(x: Any) -> bool:
        return isinstance(x, nnx.Pytree | nnx.Variable)

    return list(filter(is_object, jax.tree.leaves(tree, is_object)))


def lifted(call: Callable[[Any, Any], Any], function: Callable[[Any], Any], given: Any) -> Any:
    """`call(function, given)`, after which the objects in `given` have the function's changes.

    One that has not changed is not written, since it may belong to an outer trace.
    """
    from flax import nnx
    from flax.nnx.transforms.general import merge_inputs, split_inputs

    changed: list[int] = []

    @merge_inputs(ctxtag=__name__)
    def inner(written: list[Any]) -> Any:
        objects = objects_in(written)
        before = [jax.tree.flatten(nnx.split(x)) for x in objects]
        result = function(written[0])
        after = [jax.tree.flatten(nnx.split(x)) for x in objects]
        changed.extend(i for i in range(len(objects)) if not _is_same(before[i], after[i]))
        written[:] = [objects[i] for i in changed]
        return result

    @split_inputs(ctxtag=__name__)
    def outer(pure: list[Any]) -> Any:
        result, objects = call(inner, pure), objects_in(given)
        for i in changed:  # If it may not be written, Flax says so here, before it empties it.
            nnx.update(objects[i], nnx.state(objects[i]))
        return result

    return outer([given])


def _is_same(before: tuple[list[Any], Any], after: tuple[list[Any], Any]) -> bool:
    return before[1] == after[1] and all(map(operator.is_, before[0], after[0]))
