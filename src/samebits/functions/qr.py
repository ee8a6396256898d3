"""The QR decomposition, on which orthogonal initialisation rests."""

from __future__ import annotations

from typing import Any

from samebits import ops
from samebits.arrays.finding import library_of
from samebits.arrays.library import Array
from samebits.autodiff.function import function
from samebits.functions.pointwise import subtract
from samebits.functions.products import matmul
from samebits.graph.rows import position
from samebits.graph.value import Value, apply


@function
def _reflector(x: Value) -> Any:
    """v and tau v, such that 1 - tau v v' turns `x` onto its first axis. The signs are LAPACK's."""
    is_first, largest = position() == 0, ops.max(abs(x))
    x = x / ops.where(largest == 0, 1, largest)  # No square overflows, and not all underflow.
    first, rest = ops.sum(ops.where(is_first, x, 0)), ops.sum(ops.where(is_first, 0, x * x))
    beta = -apply("copysign", ops.sqrt(first * first + rest), first)
    v = ops.where(is_first, 1, ops.where(rest == 0, 0, x / (first - beta)))
    return v, ops.where(rest == 0, 0, (beta - first) / beta) * v


def _reflect(x: Array, v: Array, scaled: Array) -> None:
    x[...] = subtract(x, matmul(v[..., None, :], x), scaled[..., None])


def qr(a: Array, columns: int) -> tuple[Array, Array]:
    """The first `columns` of Q, and as many rows of R, by Householder's reflections."""
    xp, (*batch, m, n) = library_of(a, "a").xp, a.shape
    r, reflectors = xp.asarray(a, copy=True), []
    for k in range(min(m, n)):
        reflectors.append(_reflector(r[..., k:, k]))
        _reflect(r[..., k:, k:], *reflectors[k])
    identity = xp.eye(m, columns, dtype=a.dtype, device=a.device)
    q = xp.asarray(xp.broadcast_to(identity, (*batch, m, columns)), copy=True)
    for k in reversed(range(min(m, n))):
        _reflect(q[..., k:, k:], *reflectors[k])
    return q, xp.triu(r[..., :columns, :])
