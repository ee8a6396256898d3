"""Flax's annotations, which name a mesh axis for each axis of a parameter.

They are part of a tree's structure, so a state's trees inherit them. But they must be cut to fit:
a count has no axes, and int8 scales or a per-row moment share at most the parameter's first axis.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import optree

from samebits.arrays.library import Array
from samebits.arrays.modules import imported
from samebits.arrays.trees import Structure, Tree

_NNX_KEYS = ("out_sharding", "optimizer_sharding", "sharding_names")


def are_possible(structure: Structure) -> bool:
    """Whether a tree of this structure may have annotations. Only JAX flattens Flax's nodes."""
    return imported("flax") is not None and not isinstance(structure.definition, optree.PyTreeSpec)


def copied(source: Tree, tree: Tree) -> Tree:
    """`tree` with the annotations of `source`, which is otherwise of the same structure."""
    return _map(_holding, source, tree)


def fitted(params: Tree, tree: Tree) -> Tree:
    """A tree of the state, with each parameter's annotation cut to fit that tree's array."""
    return _map(_fitted, params, tree)


def _is_box(node: object) -> bool:
    nnx, meta = imported("flax.nnx"), imported("flax.core.meta")
    return isinstance(node, (meta.Partitioned, nnx.Variable) if nnx else meta.Partitioned)


def _map(function: Callable[[Any, Any], Any], source: Tree, tree: Tree) -> Tree:
    jax = imported("jax")
    boxes = list(filter(_is_box, jax.tree.leaves(source, is_leaf=_is_box)))
    nodes, definition = jax.tree.flatten(tree, is_leaf=_is_box)
    if len(boxes) != sum(map(_is_box, nodes)):
        return tree  # Whoever reads it will say how the structures differ.
    supply = iter(boxes)
    return definition.unflatten(function(next(supply), x) if _is_box(x) else x for x in nodes)


def _holding(box: Any, other: Any) -> Any:
    """A new box with the annotation of `box` and the content of `other`."""
    flatten = imported("jax").tree.flatten
    content = flatten(other, is_leaf=lambda node: node is not other)[0]
    return flatten(box, is_leaf=lambda node: node is not box)[1].unflatten(content)


def _fitted(param: Any, other: Any) -> Any:
    box, leaves = _holding(param, other), imported("jax").tree.leaves
    for weight, array in zip(leaves(param)[:1], leaves(box), strict=False):
        if array.shape[: weight.ndim] == weight.shape:
            continue
        if not hasattr(box, "set_metadata"):
            return box.replace(names=_cut(box.names, array, weight))
        for key, annotation in dict(box.get_metadata()).items():
            if key in _NNX_KEYS and annotation:
                box.set_metadata(key, _cut(annotation, array, weight))
    return box


def _cut(annotation: Any, array: Array, weight: Array) -> Any:
    """An array with its weight's rows shards them as the weight does. Other axes are replicated."""
    annotation = getattr(annotation, "sharding", annotation)  # A Format's layout cannot fit.
    if hasattr(annotation, "spec"):
        return annotation.update(spec=imported("jax").P(*_cut(annotation.spec, array, weight)))
    has_rows = array.ndim > 1 and array.shape[:1] == weight.shape[:1]
    rows: Sequence[Any] = annotation[:1] if has_rows else ()
    return (*rows, *[None] * (array.ndim - len(rows)))
