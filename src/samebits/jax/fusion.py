"""The second pass. It runs a flat jaxpr, with each run of pointwise primitives as one kernel.

A pointwise result is deferred until an equation that is not pointwise needs it. Its kernel then
also computes the deferred results of the same shape that lead to it, and stores those that have
other readers, so nothing is computed twice. Every primitive rounds its own result, so no bit
depends on what is fused.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal

from samebits.arrays import dtypes
from samebits.arrays.library import Array, Shape
from samebits.autodiff import graphs
from samebits.autodiff.jax import run
from samebits.graph.choices import computing_in
from samebits.graph.rounding import cast, round_to
from samebits.graph.rows import Rows, in_turn
from samebits.graph.value import Value
from samebits.jax.jaxprs import Equation, literal
from samebits.jax.moves import laid_out, let_through
from samebits.jax.tables import POINTWISE, REDUCTIONS, is_fused

_LONGEST = 48
"""The longest run of primitives in one kernel. Compile time grows faster than a run's length."""


@dataclasses.dataclass(eq=False)
class _Cell:
    """An array, or how to compute it."""

    shape: Shape
    dtype: Any
    array: Array = None
    formula: Callable[..., Value] | None = None
    operands: Sequence[_View] = ()
    rows: Rows | None = None
    """For a reduction, the rows of its operand."""
    readers: int = 0
    depth: int = 0


class _View(NamedTuple):
    """A jaxpr's variable: a cell's elements, in order, in a shape that broadcasts to its type's."""

    cell: _Cell
    shape: Shape


def evaluate(jaxpr: Jaxpr, operands: Sequence[Array]) -> list[Array]:
    """The results of a jaxpr that has been through the first pass."""
    steps, results = _Planner(jaxpr, operands).plan()
    while steps:  # Dropping each step frees the arrays that it was the last to read.
        steps.popleft()()
    for view in sorted(results, key=lambda view: -view.cell.depth):  # Deepest first, to fuse most.
        _compute(view.cell)
    return [_whole(view, x.aval) for view, x in zip(results, jaxpr.outvars, strict=True)]


class _Planner:
    """Counts the readers of each cell, and lists what must run in the jaxpr's order."""

    def __init__(self, jaxpr: Any, operands: Sequence[Array]) -> None:
        self._jaxpr, self._steps = jaxpr, collections.deque[Callable[[], None]]()
        self._views = {x: _given(x, y) for x, y in zip(jaxpr.invars, operands, strict=True)}

    def plan(self) -> tuple[collections.deque[Callable[[], None]], list[_View]]:
        for eqn in self._jaxpr.eqns:
            if (axes := _kept_axes(eqn)) is not None:
                cell, own = self._view(eqn.invars[0])
                shape = [own[axes[i]] if i in axes else 1 for i in range(eqn.outvars[0].aval.ndim)]
                results = [_View(cell, tuple(shape))]
            elif is_fused(eqn):
                results = [self._fused(eqn)]
            else:
                results = [_given(x, None) for x in eqn.outvars]
                self._steps.append(functools.partial(_bind, eqn, self._read(eqn.invars), results))
            self._views.update(zip(eqn.outvars, results, strict=True))
        return self._steps, self._read(self._jaxpr.outvars)

    def _view(self, x: Any) -> _View:
        return _given(x, literal(x)) if isinstance(x, Literal) else self._views[x]

    def _read(self, variables: Sequence[Any]) -> list[_View]:
        views = list(map(self._view, variables))
        for view in views:
            view.cell.readers += 1
        return views

    def _fused(self, eqn: Equation) -> _View:
        name, operands = eqn.primitive.name, self._read(eqn.invars)
        shape, dtype = eqn.outvars[0].aval.shape, eqn.outvars[0].aval.dtype
        if name in POINTWISE:
            formula = functools.partial(POINTWISE[name], **eqn.params)
            cell = _Cell(shape, dtype, None, formula, operands)
            cell.depth = 1 + max(view.cell.depth for view in operands)
            if cell.depth % _LONGEST == 0:
                self._steps.append(functools.partial(_compute, cell))
                cell.depth = 0
            return _View(cell, shape)
        steps = in_turn(Rows(eqn.invars[0].aval.shape, tuple(sorted(map(int, eqn.params["axes"])))))
        for rows in steps:
            stored = dtype if rows is steps[-1] else jnp.dtype(dtypes.compute_dtype(dtype.name))
            cell = _Cell(rows.without_axes, stored, None, REDUCTIONS[name], operands, rows)
            self._steps.append(functools.partial(_compute, cell))
            operands = [_View(cell, cell.shape)]
        return operands[0]


def _given(x: Any, array: Array) -> _View:
    shape = getattr(x.aval, "shape", ())
    return _View(_Cell(shape, getattr(x.aval, "dtype", None), array), shape)


def _long(shape: Shape) -> list[int]:
    """The axes whose length is not 1."""
    return [i for i, n in enumerate(shape) if n != 1]


def _squeezed(shape: Shape) -> Shape:
    return tuple(n for n in shape if n != 1)


def _kept_axes(eqn: Equation) -> dict[int, int] | None:
    """For a reshape, broadcast or transpose that reorders no element: each axis's old position.

    The keys are the new positions, and axes of length 1 are left out. Any other equation gives
    None.
    """
    name, params = eqn.primitive.name, eqn.params
    if name not in ("broadcast_in_dim", "reshape", "squeeze", "transpose") or eqn.invars[1:]:
        return None
    old, new = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    if name == "broadcast_in_dim":
        places = [int(params["broadcast_dimensions"][i]) for i in _long(old)]
    elif name == "transpose":
        places = [params["permutation"].index(i) for i in _long(old)]
    elif _squeezed(old) == _squeezed(new) and (name == "squeeze" or not params["dimensions"]):
        places = _long(new)
    else:
        return None
    return dict(zip(places, _long(old), strict=True)) if places == sorted(places) else None


def _whole(view: _View, like: Any) -> Array:
    _compute(view.cell)
    x = view.cell.array
    return laid_out(x, view.shape, like.shape) if hasattr(like, "shape") else x


def _bind(eqn: Equation, operands: Sequence[_View], results: Sequence[_View]) -> None:
    arrays = [_whole(view, x.aval) for view, x in zip(operands, eqn.invars, strict=True)]
    for view, array in zip(results, let_through(eqn, arrays), strict=True):
        view.cell.array = array


def _compute(root: _Cell) -> None:
    """Run the kernel that yields a cell, unless it has its array."""
    if root.array is not None:
        return
    whole = root.rows.shape if root.rows else root.shape
    shape = _squeezed(whole)
    axes = tuple(k for k, i in enumerate(_long(whole)) if root.rows and i in root.rows.axes)
    # On a mesh a reduction gathers its rows, but the work that leads to it should stay sharded.
    # So only a reduction over the last axis is fused with that work.
    group = _group(root, shape) if axes in ((), (len(shape) - 1,)) else [root]
    for cell in group:
        for view in cell.operands:
            if view.cell not in group:
                _compute(view.cell)
    group = [cell for cell in group if cell.array is None]
    leaves: dict[_View, Value] = {}
    values: dict[_Cell, Value] = {}
    reads = collections.Counter(view.cell for cell in group for view in cell.operands)

    def read(view: _View, reader: _Cell) -> Value:
        if view.cell in values:
            return values[view.cell]
        kept = _long(reader.rows.shape if reader.rows else reader.shape)
        leaf = _View(view.cell, tuple(view.shape[i] for i in kept) if _long(view.shape) else ())
        return leaves.setdefault(leaf, graphs.operand(len(leaves), view.cell.dtype.name))

    for cell in group:
        values[cell] = _rounded(cell, [read(view, cell) for view in cell.operands])
    stored = [cell for cell in group if cell is root or cell.readers > reads[cell]]
    call = graphs.call_for(
        [(x, leaf.cell.dtype.name, leaf.shape) for leaf, x in leaves.items()],
        [(values[cell], cell.dtype.name) for cell in stored],
        shape,
        axes if root.rows else None,
    )
    arrays = run(call, [jnp.asarray(laid_out(x.cell.array, x.shape)) for x in leaves])
    for cell, array in zip(stored, arrays, strict=True):
        cell.array, cell.operands = laid_out(array, cell.shape), ()


def _group(root: _Cell, shape: Shape) -> list[_Cell]:
    """`root` and the deferred cells that share its kernel, each after its operands."""
    found: dict[_Cell, None] = {}

    def visit(cell: _Cell) -> None:
        for view in cell.operands:
            is_open = view.cell.array is None and view.cell not in found
            if is_open and _squeezed(view.shape) == shape:
                visit(view.cell)
        found[cell] = None

    visit(root)
    return list(found)


def _rounded(cell: _Cell, operands: list[Value]) -> Value:
    """A cell's value, as if it had been stored."""
    assert cell.formula
    name = cell.dtype.name
    with computing_in(dtypes.compute_dtype(name)):
        x = cell.formula(*operands)
    if name == "bool":
        return x
    x = cast(x, dtypes.compute_dtype(name))
    return round_to(x, name) if name in dtypes.HALVES else x
