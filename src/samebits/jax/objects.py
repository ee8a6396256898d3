"""Objects of Flax NNX, which a function may change."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

import jax


def _is_object(x: Any) -> bool:
    nnx = sys.modules["flax.nnx"]
    return isinstance(x, nnx.Pytree | nnx.Variable)


def objects_in(tree: Any) -> list[Any]:
    """The outermost objects of Flax NNX in a tree."""
    if "flax.nnx" not in sys.modules:
        return []
    return list(filter(_is_object, jax.tree.leaves(tree, _is_object)))


def lifted(call: Callable[[Any, Any], Any], function: Callable[[Any], Any], given: Any) -> Any:
    """`call(function, given)`, after which the objects in `given` have the function's changes.

    An object that has not changed is not written, since it may belong to an outer trace.
    """
    from flax import nnx
    from flax.nnx.transforms.general import merge_inputs, split_inputs

    changed: list[int] = []

    @merge_inputs(ctxtag=__name__)
    def inner(written: list[Any]) -> Any:
        objects = objects_in(written)
        before = list(map(_contents, objects))
        result = function(written[0])
        changed.extend(i for i, x in enumerate(objects) if not _is_same(before[i], _contents(x)))
        written[:] = [objects[i] for i in changed]
        return result

    @split_inputs(ctxtag=__name__)
    def outer(pure: list[Any]) -> Any:
        result, objects = call(inner, pure), objects_in(given)
        for i in changed:  # Flax refuses a forbidden write here, before it empties the object.
            if isinstance(objects[i], nnx.Pytree):
                nnx.update(objects[i], nnx.state(objects[i]))
        return result

    return outer([given])


def _contents(x: Any) -> tuple[list[Any], Any]:
    """An object's arrays and parts, to compare by identity, and its structure, by value."""
    from flax import nnx

    arrays, structure = jax.tree.flatten(nnx.split(x))
    return [*arrays, *(y for _, y in nnx.iter_graph(x) if _is_object(y))], structure


def _is_same(before: tuple[list[Any], Any], after: tuple[list[Any], Any]) -> bool:
    return before[1] == after[1] and all(map(operator.is_, before[0], after[0]))
