"""Trees of arrays: their leaves, and the dotted name of each leaf."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeAlias

import optree

from samebits.arrays.finding import find_library
from samebits.arrays.modules import imported

Tree: TypeAlias = Any
"""Nested dicts, lists and tuples, or any node that JAX knows, with arrays for leaves."""


class Box:
    """A tree node that wraps one array and adds no component to that leaf's name."""

    array: Any

    def like(self, array: Any) -> Self:
        """A copy of this box that holds `array` instead."""
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__, array=array)
        return other


def _is_box(leaf: object) -> bool:
    return isinstance(leaf, Box)


def _unboxed(leaves: list[Any]) -> list[Any]:
    """The leaves without their boxes: the same list if there are none."""
    if not any(issubclass(kind, Box) for kind in set(map(type, leaves))):
        return leaves
    return [leaf.array if isinstance(leaf, Box) else leaf for leaf in leaves]


@dataclasses.dataclass(frozen=True)
class Structure:
    """The shape of a tree. A `None` in the tree is an empty node, not a leaf."""

    definition: Any
    """The tree definition of optree or of JAX, which offer the same methods."""
    names: tuple[str, ...]
    """The path of each leaf joined with dots, as in "block.0.w"; "0" for a bare array."""
    boxes: Sequence[Any] = ()
    """The leaves as the tree held them, if any is a `Box`."""

    def unflatten(self, leaves: Iterable[Any]) -> Tree:
        """A tree of this shape with the given leaves."""
        if self.boxes:
            pairs = zip(self.boxes, leaves, strict=True)
            leaves = [box.like(x) if _is_box(box) and x is not None else x for box, x in pairs]
        return self.definition.unflatten(leaves)

    def leaves_of(self, tree: Tree, label: str, remedy: str) -> list[Any]:
        """Whatever `tree` holds at each leaf of this shape, `None` included."""
        try:
            return _unboxed(list(self.definition.flatten_up_to(tree)))
        except (ValueError, TypeError) as error:
            ours, theirs = set(self.names), set(flatten(tree)[1].names)
            differences = [
                f"it {verb} {', '.join(map(repr, sorted(names)[:5]))}"
                for verb, names in (("lacks", ours - theirs), ("adds", theirs - ours))
                if names
            ]
            detail = " and ".join(differences) or str(error)[:200].rstrip(".")
            raise ValueError(
                f"{label} does not have the structure of params: {detail}. {remedy}"
            ) from None


def flatten(tree: Tree) -> tuple[list[Any], Structure]:
    """The leaves of a tree, with the keys of dicts in sorted order, and its structure."""
    leaves, definition = optree.tree_flatten(tree)
    arrays, jax = _unboxed(leaves), imported("jax")
    if jax is None or all(map(find_library, arrays)):
        names = _optree_names(definition)
    else:  # The tree may hold nodes that are registered with JAX alone, such as Flax's.
        pairs, definition = jax.tree_util.tree_flatten_with_path(tree, is_leaf=_is_box)
        paths = _without_variables(jax, tree, [path for path, _ in pairs])
        names = _names([jax.tree_util.keystr([k], simple=True) for k in path] for path in paths)
        arrays = _unboxed(leaves := [leaf for _, leaf in pairs])
    return arrays, Structure(definition, names, () if arrays is leaves else leaves)


def _without_variables(jax: Any, tree: Tree, paths: list[Any]) -> list[Any]:
    """The paths without the key inside each `nnx.Variable`, which Flax shows to `init` only."""
    nnx = imported("flax.nnx")
    if nnx is None:
        return paths
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, nnx.Variable))
    held = {path for path, node in nodes if isinstance(node, nnx.Variable)}
    return [[key for i, key in enumerate(path) if path[:i] not in held] for path in paths]


@functools.lru_cache(maxsize=64)
def _optree_names(definition: Any) -> tuple[str, ...]:
    return _names(
        [getattr(entry, "field", entry.entry) for entry in accessor]
        for accessor in definition.accessors()
    )


def _names(paths: Iterable[list[Any]]) -> tuple[str, ...]:
    return tuple(".".join(map(str, path)) if path else "0" for path in paths)


def require_distinct(names: Iterable[str]) -> None:
    """Raise ValueError if two leaves have the same name."""
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} leaves are named {name!r}. Give each leaf its own name.")


def by_name(tree: Tree) -> dict[str, Any]:
    """The leaves of a tree by their names."""
    leaves, structure = flatten(tree)
    require_distinct(structure.names)
    return dict(zip(structure.names, leaves, strict=True))
