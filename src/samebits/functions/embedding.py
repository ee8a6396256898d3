"""Rows of a table, by their indices."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from samebits.arrays import dtypes
from samebits.arrays.finding import library_of
from samebits.arrays.library import Array, Shape
from samebits.autodiff import checks
from samebits.autodiff.bilinear import Bilinear
from samebits.autodiff.call import Call
from samebits.autodiff.launches import widened
from samebits.autodiff.operation import Work
from samebits.autodiff.trace import Trace
from samebits.graph.rows import position
from samebits.graph.value import convert, where
from samebits.targets.building import Sweep, copy
from samebits.targets.kinds import Gather, Scatter
from samebits.targets.program import Spec
from samebits.targets.views import View


def _embedding(table: Spec, indices: Spec) -> dict[str, str]:
    if len(table.shape) != 2:
        raise ValueError(f"table has shape {table.shape}. Give it the shape [rows, width].")
    checks.require_integer("indices", indices, "Pass the number of each row that you want.")
    return {"table": "vd", "indices": "", "result": "d"}


class _Embedding(Bilinear):
    """A product of the table with a one-hot factor, given by the indices, that has no gradient."""

    indices = ("indices",)

    def result_lengths(self, shapes: Mapping[str, Shape], options: Mapping[str, Any]) -> Shape:
        return shapes["table"][-1:]

    def check_positions(self, positions: Any, call: Call) -> None:
        count = (call.operands[0] or ())[-2]
        if (wrong := (positions < 0) | (positions >= count)).any():
            raise ValueError(
                f"indices holds {positions[wrong].flat[0]}, but table has {count} rows. An index "
                "must be below that, and not negative."
            )

    def separable(self, trace: Trace) -> str:
        return "d"

    def multiply(
        self, work: Work, role: str, views: Mapping[str, View], addend: View | None
    ) -> None:
        program, (table, indices, rows) = work.program, views.values()
        for view in (table, rows):
            del program.viewed[view.register]
        (stored, shape), flat = program.specs[table.register], program.scratch("int32", work.batch)
        if max(math.prod(shape[:-1]), program.specs[flat.register].size) > checks.MOST_POSITIONS:
            raise ValueError("embedding takes fewer than 2^31 rows and indices. Split them.")
        tables = [name for name in work.batch if name in table.axes]
        with Sweep(program, work.batch, tables) as sweep:  # One row index across all tables.
            index = sweep.read(indices)
            index = widened(index, "int64" if "int64" in index.dtype else "int32")
            row = convert(index, "int32") + (position() * shape[-2] if tables else 0)
            sweep.write(flat, where((index >= 0) & (index < shape[-2]), row, -1))
        lengths, dtype = {**work.batch, "d": shape[-1]}, program.specs[rows.register].dtype
        if role == "table":
            if any(rows.length(name) != n for name, n in lengths.items()):  # Only under vmap.
                shared, rows = rows, program.scratch(dtype, lengths)
                copy(program, shared, rows)
            program.move_rows(Scatter(table.register, flat.register, rows.register, work.wide))
            return
        found = rows if dtype == stored else program.scratch(stored, lengths)
        program.move_rows(Gather(table.register, flat.register, found.register))
        if found is not rows:
            with Sweep(program, lengths) as sweep:
                sweep.write(rows, sweep.read(found))


_EMBEDDING = _Embedding(_embedding, per_row=["indices"])


def summed_rows(rows: Array, indices: Array, count: int, dtype: Any) -> Array:
    """`embedding`'s gradient: a table whose row i sums the `rows` that have the index i."""
    library = library_of(rows, "rows")
    zero = library.xp.zeros((), dtype=dtype, device=library.device(rows))
    table = library.xp.broadcast_to(zero, (count, rows.shape[-1]))
    return _EMBEDDING.gradients(rows, [table, indices], [0])[0]


def embedding(table: Array, indices: Any, *, dtype: Any = None, compiled: bool = True) -> Array:
    """`table[indices]`: the rows of a table, in the shape [*indices.shape, width].

    The gradients of a repeated index are added in the order of `indices`, in float32 (float64 for a
    float64 table), and rounded once. An index out of range is an error. If the indices cannot be
    read, as under `jit` or on a GPU, it gives a row of NaN instead, and no gradient.

    Example:
        >>> import numpy as np, samebits as sb
        >>> sb.embedding(np.float32([[0, 1], [2, 3]]), [1, 1, 0])[:, 0]
        array([2., 2., 0.], dtype=float32)
    """
    if hasattr(table, "dtype") and dtypes.name_of(table.dtype) in dtypes.INTEGERS:
        raise TypeError("table holds integers. Pass a table of floats first, and then the indices.")
    return _EMBEDDING.along(None, [table, indices], {}, dtype, compiled)
