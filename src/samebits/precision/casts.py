"""Casts that give the same bits in every library, and have a gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import optree

from samebits.arrays import dtypes
from samebits.arrays.finding import find_library
from samebits.arrays.library import Array, under_dynamo
from samebits.arrays.modules import imported
from samebits.arrays.trees import Box, Tree
from samebits.autodiff.function import function
from samebits.graph.value import Value


@function
def _same(x: Value) -> Value:
    """The identity, which is a cast: a function widens its inputs and rounds its results."""
    return x


def is_array(x: object) -> bool:
    """Whether `x` is an array of any library."""
    if under_dynamo():
        return isinstance(x, imported("torch").Tensor)
    return find_library(x) is not None


def cast(x: Array, dtype: str) -> Array:
    """A floating array in a floating dtype. If either is not floating, the array itself."""
    source = dtypes.name_of(x.dtype)
    if source.startswith((">f", "<f")):
        raise TypeError(f"An array has dtype {source}. Convert it to the native byte order.")
    if source == dtype or source not in dtypes.FLOATS or dtype not in dtypes.FLOATS:
        return x
    return _same(x, dtype=dtype)


def cast_tree(tree: Tree, dtype: str, *, variables: bool) -> Tree:
    """`cast` on each array of a tree, and with `variables` on the array of each `Variable`."""
    return map_arrays(lambda x: cast(x, dtype), tree, variables=variables)


def map_arrays(function: Callable[[Array], Array], tree: Tree, *, variables: bool) -> Tree:
    """Map over the arrays of a tree, and with `variables` over the array of each `Variable`."""
    return _map_node(function, tree, variables)[0]


def _map_node(function: Callable[[Array], Array], tree: Tree, variables: bool) -> tuple[Tree, bool]:
    """The new tree, and whether anything changed: Dynamo cannot ask `is` of a container."""
    if is_array(tree):
        result = function(tree)
        return result, result is not tree
    if isinstance(tree, Box):
        return (tree.like(function(tree.array)), True) if variables else (tree, False)
    children, rebuild = _children(tree)
    pairs = [_map_node(function, child, variables) for child in children]
    if any(changed for _, changed in pairs):
        return rebuild([child for child, _ in pairs]), True
    return tree, False  # The same container, since the caller may expect to see writes to it.


def _children(tree: Tree) -> tuple[list[Any], Callable[[list[Any]], Tree]]:
    """One level of a tree, in a way that Dynamo can trace. Anything unknown has no children."""
    kind = type(tree)
    if kind is list or kind is tuple:
        return list(tree), kind
    if kind is dict:
        return list(tree.values()), lambda new: dict(zip(tree, new, strict=True))
    if tree is None or isinstance(tree, int | float | str):
        return [], kind
    torch = imported("torch")
    if torch is not None:  # It knows the outputs of Hugging Face's models, for one.
        pytree = torch.utils._pytree
        if not pytree.tree_is_leaf(tree):
            leaves, spec = pytree.tree_flatten(tree)
            return leaves, spec.unflatten
    if under_dynamo():
        return [], kind
    trees = jax.tree if (jax := imported("jax")) else optree.pytree
    leaves, structure = trees.flatten(tree, is_leaf=lambda node: node is not tree)
    return ([], kind) if len(leaves) == 1 and leaves[0] is tree else (leaves, structure.unflatten)
