"""The leaves that a checkpoint can hold, on their way to NumPy and back."""

from __future__ import annotations

from typing import Any

import numpy as np

from samebits.arrays import dtypes, trees
from samebits.arrays.finding import find_library
from samebits.arrays.library import Library
from samebits.arrays.modules import imported
from samebits.arrays.trees import Structure, Tree
from samebits.checkpoint import elements
from samebits.checkpoint.elements import Form, Host
from samebits.checkpoint.leaf import Leaf

_NUMBERS = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}


class _NumberLeaf(Leaf):
    def __init__(self, number: complex) -> None:
        self._number, self.form = number, Form(_NUMBERS[type(number)], ())

    def flaw(self) -> str | None:
        if type(self._number) is int and not -(2**63) <= self._number < 2**63:
            return "does not fit in int64; split it into an array of words"
        return None

    def to_host(self) -> Host:
        return np.array(self._number, self.form.dtype)

    def accepts(self, form: Form) -> bool:
        # A count that starts as 0, as in Flax's TrainState, is an int32 after one jitted step.
        return not form.shape and _python_type(form.dtype) is type(self._number)

    def like(self, host: Host) -> Any:
        return host.item()


def _python_type(dtype: str) -> type:
    return type(np.zeros((), dtypes.NUMPY[dtype]).item())


class _ArrayLeaf(Leaf):
    def __init__(self, array: Any, library: Library) -> None:
        self._array, self._library = array, library
        self.form = Form(dtypes.name_of(array.dtype), tuple(array.shape))

    def to_host(self) -> Host:
        if self.form.dtype in elements.EIGHT_BITS:  # torch hands NumPy no float8.
            data = self._library.to_numpy(self._library.bitcast(self._array, "uint8"))
            return data.view(dtypes.NUMPY[self.form.dtype])
        return self._library.to_numpy(self._array)

    def like(self, host: Host) -> Any:
        if isinstance(self._array, np.ndarray | np.generic):
            return host if isinstance(self._array, np.ndarray) else host[()]
        device = self._library.device(self._array)
        if self.form.dtype in elements.EIGHT_BITS:
            return self._library.from_numpy(host.view(np.uint8), device).view(self._array.dtype)
        return self._library.from_numpy(host, device)


def named_leaves(tree: Tree) -> tuple[dict[str, Leaf], Structure]:
    """The leaves of a tree by name, in its order. Raises for a leaf that a file cannot hold."""
    values, structure = trees.flatten(tree)
    trees.require_distinct(structure.names)
    pairs = zip(structure.names, values, strict=True)
    return {name: _leaf(value, f"The leaf {name!r}") for name, value in pairs}, structure


def readable_leaves(tree: Tree) -> dict[str, Leaf]:
    """As `named_leaves`, for a tree whose values are wanted."""
    leaves = named_leaves(tree)[0]
    for name, leaf in leaves.items():
        if flaw := leaf.flaw():
            raise ValueError(f"The leaf {name!r} {flaw}.")
    return leaves


def _leaf(value: Any, label: str) -> Leaf:
    jax, distributed = imported("jax"), imported("torch.distributed.tensor")
    leaf: Leaf
    if type(value) in _NUMBERS:
        leaf = _NumberLeaf(value)
    elif jax and isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        from samebits.checkpoint.jax import JaxLeaf

        leaf = JaxLeaf(value, label)
    elif distributed and isinstance(value, distributed.DTensor):
        raise TypeError(
            f"{label} is a DTensor, of which this process holds only a part. Gather it with "
            "full_tensor(), or use torch.distributed.checkpoint."
        )
    elif library := find_library(value):
        library.require(value, label)
        leaf = _ArrayLeaf(value, library)
    else:
        raise TypeError(
            f"{label} is a {type(value).__name__}, not an array or a number. Leave it out of the "
            "tree. For a torch model, pass its state_dict(), and for a torch optimizer of ours, "
            "see samebits.torch.to_functional."
        )
    if leaf.form.dtype not in (*dtypes.NAMES, *elements.EIGHT_BITS):
        raise TypeError(f"{label} has dtype {value.dtype}. Convert it to a plain numeric dtype.")
    return leaf
