"""Products as plain loops of exact fused multiply-adds. They share no code with the library."""

import ctypes
import ctypes.util

import numpy as np

_LIBM = ctypes.CDLL(ctypes.util.find_library("m"))
_C_TYPES = {
    np.dtype("float32"): ("fmaf", ctypes.c_float),
    np.dtype("float64"): ("fma", ctypes.c_double),
}


@np.errstate(all="ignore")
def fma_of_c(a, b, c):
    name, kind = _C_TYPES[c.dtype]
    function = ctypes.CFUNCTYPE(kind, kind, kind, kind)((name, _LIBM))
    return np.asarray(np.frompyfunc(function, 3, 1)(a, b, c), c.dtype)


@np.errstate(all="ignore")
def fma(a, b, c):
    """As C's. A float64 holds a float32 product, and its sum rounds twice only if it is a tie."""
    if c.dtype == np.float64:
        return fma_of_c(a, b, c)
    a, b, c = np.broadcast_arrays(a, b, c)
    wide = np.asarray(a.astype(np.float64) * b + c)
    result, may_tie = wide.astype(np.float32), (wide.view(np.int64) & 0xFFFFFFF == 0)
    may_tie &= result != wide
    result[may_tie] = fma_of_c(a[may_tie], b[may_tie], c[may_tie])
    return result


def dot(a, b):
    """One chain of float32."""
    fmaf, total = ctypes.CFUNCTYPE(*[ctypes.c_float] * 4)(("fmaf", _LIBM)), 0.0
    for pair in zip(a.tolist(), b.tolist(), strict=True):
        total = fmaf(*pair, total)
    return np.float32(total)


def wide(x):
    return x if x.dtype == np.float64 else x.astype(np.float32)


@np.errstate(all="ignore")
def finished(total, dtype):
    return np.where(abs(total) < np.finfo(total.dtype).tiny, 0, total).astype(dtype)


@np.errstate(all="ignore")
def chain(terms, zeros, length=65_536):
    """The sum of some (a, b), not yet finished."""
    total, running = zeros, zeros
    for i, (a, b) in enumerate(terms):
        if i % length == 0:
            total, running = total + running, zeros
        running = fma(wide(a), wide(b), running)
    return total + running


@np.errstate(all="ignore")
def product(a, b, bias=None, dtype=None, length=65_536):
    """Of two matrices, or batches of them."""
    shape = np.broadcast_shapes((*a.shape[:-1], 1), (*b.shape[:-2], 1, b.shape[-1]))
    terms = ((a[..., :, k, None], b[..., None, k, :]) for k in range(a.shape[-1]))
    total = chain(terms, np.zeros(shape, wide(a).dtype), length)
    return finished(total if bias is None else total + wide(bias), dtype or a.dtype)
