"""The array libraries that are installed, and the ways in which each can run our functions."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Iterator
from typing import NamedTuple

import optree

from samebits.arrays.library import NUMPY, Library, library_of
from samebits.arrays.trees import Tree


class Backend(NamedTuple):
    """An array library with its version."""

    library: Library
    version: str

    def put(self, tree: Tree) -> Tree:
        """A copy of a tree of NumPy arrays in this library."""
        return optree.tree_map(self.library.from_numpy, tree)


def installed() -> Iterator[Backend]:
    """NumPy, and each optional library that is there."""
    yield Backend(NUMPY, NUMPY.xp.__version__)
    for package, namespace in (("torch", "torch"), ("jax", "jax.numpy")):
        if importlib.util.find_spec(package):
            sample = importlib.import_module(namespace).zeros(1)
            yield Backend(library_of(sample, package), importlib.import_module(package).__version__)
