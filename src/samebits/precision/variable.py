"""Variables: arrays that are stored wide and read in the dtype of the scope."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from samebits.arrays import arguments, dtypes
from samebits.arrays.finding import find_library, library_of
from samebits.arrays.library import Array, Shape, under_dynamo
from samebits.arrays.modules import imported
from samebits.arrays.trees import Box
from samebits.autodiff.vjp import add
from samebits.precision import scope
from samebits.precision.casts import cast, is_array


@dataclasses.dataclass(eq=False)
class Variable(Box):
    """An array that reads in the dtype of the `autocast` scope, while its storage stays wide.

    It is a tree node, so `jax.grad`, `torch.func` and our optimizers take trees of variables.
    Import JAX or torch before making one that they are to see.

    Attributes:
        array: What is stored, whatever the scope.
        autocast: If False, it always reads as it is stored, as a norm's weight may want to.
    """

    array: Array
    autocast: bool = True

    def __post_init__(self) -> None:
        if not under_dynamo():
            library_of(self.array, "A variable's array")
            self.autocast = arguments.flag("autocast", self.autocast)
            for library in filter(imported, ("jax", "torch")):
                _register(library)

    def _reads_as(self) -> str:
        stored, wanted = dtypes.name_of(self.array.dtype), scope.current()
        casts = self.autocast and stored in dtypes.FLOATS and wanted in dtypes.FLOATS
        return wanted if casts else stored

    @property
    def value(self) -> Array:
        """The array in the dtype of the scope. It is cast on every read, and so is never stale."""
        if not under_dynamo() and library_of(self.array, "The variable").name == "JAX":
            scope.require_known_to_jax()
        return cast(self.array, self._reads_as())

    @property
    def dtype(self) -> Any:
        """The dtype of `value`, as the array's library has it."""
        name = self._reads_as()
        if name == dtypes.name_of(self.array.dtype):
            return self.array.dtype
        if under_dynamo():
            return getattr(imported("torch"), name)
        return library_of(self.array, "The variable").dtype(name)

    @property
    def shape(self) -> Shape:
        """The shape of the array."""
        return tuple(self.array.shape)

    def assign(self, value: Any) -> None:
        """Store a number, or an array of this shape, in the stored dtype."""
        self._store(cast(self._operand(value), dtypes.name_of(self.array.dtype)))

    def assign_add(self, value: Any) -> None:
        """Add a number, or an array of this shape, to the stored value, and round once."""
        operand, dtype = self._operand(value), dtypes.name_of(self.array.dtype)
        if dtype in dtypes.FLOATS:
            self._store(add(self.array, operand))
        else:
            self._store(self.array + operand)

    def _operand(self, value: Any) -> Array:
        """A value as an array of our library, shape and kind of dtype."""
        dtype = dtypes.name_of(self.array.dtype)
        value = value.array if isinstance(value, Variable) else value
        if not is_array(value) or isinstance(value, np.generic):
            value = self._from_python(value, dtype)
        elif not under_dynamo() and find_library(value) is not find_library(self.array):
            raise TypeError("The value is of another library than the variable. Convert it.")
        if not under_dynamo() and not (library := library_of(value, "value")).is_traced(value):
            library.require(value, "The value")
        if tuple(value.shape) != self.shape:
            raise ValueError(f"The value has shape {tuple(value.shape)}. Give it {self.shape}.")
        given = dtypes.name_of(value.dtype)
        if given != dtype and not (given in dtypes.FLOATS and dtype in dtypes.FLOATS):
            raise TypeError(f"The value has dtype {given}. Convert it to {dtype}.")
        return value

    def _from_python(self, value: Any, dtype: str) -> Array:
        wide = dtypes.compute_dtype(dtype) if dtype in dtypes.FLOATS else dtype
        if under_dynamo():
            torch = imported("torch")
            array = torch.tensor(value, dtype=getattr(torch, wide), device=self.array.device)
            return array if array.ndim else array.expand(self.shape)
        host = np.asarray(value)
        if not np.can_cast(host.dtype, wide, "same_kind") and host.dtype.kind + wide[0] != "iu":
            raise TypeError(f"A {dtype} variable cannot take {value!r}. Convert it first.")
        host = np.array(np.broadcast_to(host, host.shape or self.shape).tolist(), wide)
        library = library_of(self.array, "The variable")
        return library.from_numpy(host, library.device(self.array))

    def _store(self, new: Array) -> None:
        if getattr(self.array, "requires_grad", False):  # Autograd and optimizers know this tensor.
            self.array.detach().copy_(new.detach())
        else:
            self.array = new


def _flatten(variable: Variable) -> tuple[list[Any], bool]:
    return [variable.array], variable.autocast


def _unflatten(autocast: bool, children: Any) -> Variable:
    """Without the checks, since transformations put anything in place of an array."""
    variable = object.__new__(Variable)
    (variable.array,), variable.autocast = children, autocast
    return variable


@functools.cache
def _register(library: str) -> None:
    module = imported(library)
    if library == "jax":
        module.tree_util.register_pytree_node(Variable, _flatten, _unflatten)
    else:
        module.utils._pytree.register_pytree_node(Variable, _flatten, lambda x, a: _unflatten(a, x))
