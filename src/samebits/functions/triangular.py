"""Triangular systems and Cholesky's factor, for `reproducible`. Each sum is a chain."""

from __future__ import annotations

from samebits import ops
from samebits.arrays.finding import library_of
from samebits.arrays.library import Array
from samebits.autodiff.function import function
from samebits.functions.products import matmul
from samebits.graph.rows import position
from samebits.graph.value import Value


@function
def _unknown(given: Value, known: Value, diagonal: Value | None = None) -> Value:
    return given - known if diagonal is None else (given - known) / diagonal


def solve_lower(a: Array, b: Array, *, has_unit_diagonal: bool) -> Array:
    """x with a @ x = b, from the first row down. `b` has all the batch axes."""
    x = library_of(b, "b").xp.asarray(b, copy=True)
    for i in range(a.shape[-1]):
        row = a[..., i : i + 1, :]
        diagonal = None if has_unit_diagonal else row[..., i : i + 1]
        known = matmul(row[..., :i], x[..., :i, :])
        x[..., i : i + 1, :] = _unknown(x[..., i : i + 1, :], known, diagonal)
    return x


@function
def _column(given: Value, known: Value) -> Value:
    rest, is_first = given - known, position() == 0
    root = ops.sqrt(ops.sum(ops.where(is_first, rest, 0)))
    return ops.where(is_first, root, rest / root)


def cholesky(a: Array) -> Array:
    """The lower Cholesky factor. Its diagonal is 0 or NaN from the first non-positive pivot on."""
    x = library_of(a, "a").xp.tril(a)
    for j in range(a.shape[-1]):
        x[..., j:, j] = _column(x[..., j:, j], matmul(x[..., j:, :j], x[..., j, :j, None])[..., 0])
    return x
