"""The discrete Fourier transform, for `reproducible`: Cooley-Tukey, as matrix products."""

from __future__ import annotations

import itertools
import math
from typing import Any

from samebits import ops
from samebits.arrays import dtypes
from samebits.arrays.finding import library_of
from samebits.arrays.library import Array
from samebits.autodiff.function import function
from samebits.functions.pointwise import complex_product
from samebits.functions.products import matmul
from samebits.graph.value import Value

LARGEST_PRIME = 2048
"""A prime factor p of the length takes a matrix of 2p by 2p."""
_RADIX = 32


class LengthError(ValueError):
    """A length has too large a prime factor."""


@function
def _root(turns: Value, *, of: Any) -> Any:
    """The real and imaginary parts of exp(-2 pi i turns / of), exact at each quarter turn."""
    quarters = 4 * turns / of
    real, imaginary = ops.cos(math.pi / 2 * quarters), -ops.sin(math.pi / 2 * quarters)
    is_real, is_imaginary = (quarters == 0) | (quarters == 2), (quarters == 1) | (quarters == 3)
    return ops.where(is_imaginary, 0, real), ops.where(is_real, 0, imaginary)


def _roots(like: Array, rows: int, columns: int, n: int) -> Any:
    library = library_of(like, "x")
    xp, device = library.xp, library.device(like)
    i, j = (xp.arange(k, dtype=xp.int64, device=device) for k in (rows, columns))
    return _root(xp.astype(i[:, None] * j % n, xp.float64), of=n, dtype=dtypes.name_of(like.dtype))


def _factor(n: int) -> int:
    """The largest factor of `n` from 2 to `_RADIX`, or else its smallest prime factor."""
    for k in itertools.chain(range(_RADIX, 1, -1), range(_RADIX + 1, LARGEST_PRIME)):
        if n % k == 0:
            return k
    raise LengthError(
        f"The length of a Fourier transform has a prime factor above {LARGEST_PRIME}. Pad it."
    )


def transform(real: Array, imaginary: Array) -> tuple[Array, Array]:
    """The unscaled DFT along the last axis. Swap the parts, in and out, for the inverse."""
    xp, (*batch, n) = library_of(real, "real").xp, real.shape
    if n == 1:
        return real, imaginary
    first = _factor(n)
    rest, (c, s) = n // first, _roots(real, first, first, first)
    matrix = xp.concat([xp.concat([c, s], axis=1), xp.concat([-s, c], axis=1)])
    both = xp.concat([xp.reshape(x, (*batch, first, rest)) for x in (real, imaginary)], axis=-2)
    both = matmul(both.mT, matrix).mT
    parts = both[..., :first, :], both[..., first:, :]
    if rest > 1:
        parts = transform(*complex_product(*parts, *_roots(real, first, rest, n)))
    return xp.reshape(parts[0].mT, real.shape), xp.reshape(parts[1].mT, real.shape)
