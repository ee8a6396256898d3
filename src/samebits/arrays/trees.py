"""Trees of arrays: their leaves, and the dotted name of each leaf."""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
from collections.abc import Iterable
from typing import Any, TypeAlias

import optree

from samebits.arrays.library import find_library

Tree: TypeAlias = Any
"""Nested dicts, lists and tuples, or any node that JAX knows, with arrays for leaves."""


@dataclasses.dataclass(frozen=True)
class Structure:
    """The shape of a tree. A `None` in the tree is an empty node, not a leaf."""

    definition: Any
    """The tree definition of optree or of JAX, which offer the same methods."""
    names: tuple[str, ...]
    """The path of each leaf joined with dots, as in "block.0.w"; "0" for a bare array."""

    def unflatten(self, leaves: Iterable[Any]) -> Tree:
        """A tree of this shape with the given leaves."""
        return self.definition.unflatten(leaves)

    def leaves_of(self, tree: Tree, label: str, remedy: str) -> list[Any]:
        """Whatever `tree` holds at each leaf of this shape, `None` included."""
        try:
            return list(self.definition.flatten_up_to(tree))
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
    jax = sys.modules.get("jax")
    if jax is not None and not all(map(find_library, leaves)):
        # The tree may hold nodes that are registered with JAX alone, such as Flax's.
        pairs, definition = jax.tree_util.tree_flatten_with_path(tree)
        paths = ([jax.tree_util.keystr([key], simple=True) for key in path] for path, _ in pairs)
        return [leaf for _, leaf in pairs], Structure(definition, _names(paths))
    return leaves, Structure(definition, _optree_names(definition))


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
