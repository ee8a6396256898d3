"""Matrix factorizations, triangular solves and Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from samebits.arrays.library import Array
from samebits.functions import fourier, triangular
from samebits.functions.qr import qr
from samebits.jax.moves import bits, from_bits, integer
from samebits.jax.reductions import widened
from samebits.jax.refusals import Unsupported
from samebits.jax.tables import Handler, always, composed, stock


def _on_host(function: Handler, shapes: Sequence[Any], *arrays: Array) -> Sequence[Array]:
    """Call `function` on NumPy arrays, by a callback. XLA would be slow to compile its many steps.

    `function` returns arrays of these shapes, in the compute dtype. Operands and results are passed
    as bytes, since the callback's thread may have x64 off.
    """
    dtype = widened(arrays[0]).dtype
    if any(0 in shape for shape in shapes):
        return [jnp.zeros(shape, dtype) for shape in shapes]

    def call(*arrays: Array) -> list[Array]:
        results = function(*(np.asarray(x).view(dtype)[..., 0] for x in arrays))
        return [np.ascontiguousarray(x[..., None]).view(np.uint8) for x in results]

    @stock  # Without a `jit` around all of it, JAX cannot put the results back on a mesh.
    def travel(*arrays: Array) -> list[Array]:
        types = [jax.ShapeDtypeStruct((*shape, dtype.itemsize), np.uint8) for shape in shapes]
        found = jax.pure_callback(
            call, types, *(lax.bitcast_convert_type(x, "uint8") for x in arrays)
        )
        return [lax.bitcast_convert_type(x, integer(dtype)) for x in found]

    return [from_bits(x, dtype) for x in travel(*(bits(widened(x)) for x in arrays))]


@composed("qr")
def _qr(a: Array, *, pivoting: bool, full_matrices: bool, **_: Any) -> Sequence[Array]:
    if pivoting:
        raise Unsupported("with pivoting")
    *batch, m, n = a.shape
    k = m if full_matrices else min(m, n)
    return _on_host(lambda a: qr(a, k), [(*batch, m, k), (*batch, k, n)], a)


@composed("cholesky")
def _cholesky(a: Array) -> Array:
    (factor,) = _on_host(lambda a: [triangular.cholesky(a)], [a.shape], a)
    is_definite = (jnp.diagonal(factor, 0, -2, -1) > 0).all(-1)
    return jnp.where(is_definite[..., None, None], factor, math.nan)


@composed("triangular_solve")
def _solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, **params: Any
) -> Array:
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    b = b if left_side else b.mT
    a, b = (a, b) if lower else (jnp.flip(a, (-2, -1)), jnp.flip(b, -2))

    def solve(a: Array, b: Array) -> list[Array]:
        return [triangular.solve_lower(a, b, has_unit_diagonal=params["unit_diagonal"])]

    (x,) = _on_host(solve, [b.shape], a, b)
    x = x if lower else jnp.flip(x, -2)
    return x if left_side else x.mT


@composed("fft", when=always)
def _fourier(x: Array, *, fft_type: Any, fft_lengths: Sequence[int]) -> Array:
    axes, n = range(-len(fft_lengths), 0), fft_lengths[-1]
    if fft_type == lax.FftType.IRFFT:
        half = _transform(x, axes[:-1], -1)
        mirrored = jnp.flip(half[..., 1 : (n + 1) // 2], -1).conj()
        y = _transform(jnp.concatenate([half[..., : n // 2 + 1], mirrored], -1), [-1], -1)
        return y.real
    y = _transform(x, axes, -1 if fft_type == lax.FftType.IFFT else 1)
    return y[..., : n // 2 + 1] if fft_type == lax.FftType.RFFT else y


def _transform(x: Array, axes: Sequence[int], direction: int) -> Array:
    parts = [jnp.real(x), jnp.imag(x)][::direction]
    for axis in axes:
        try:
            found = fourier.transform(*(jnp.moveaxis(part, axis, -1) for part in parts))
        except fourier.LengthError:
            raise Unsupported(f"of length {x.shape[axis]}, with its large prime factor,") from None
        parts = [jnp.moveaxis(part, -1, axis) for part in found]
    count = math.prod(x.shape[axis] for axis in axes) if direction < 0 else 1
    return lax.complex(*(part / count for part in parts[::direction]))
