"""An operation has the same bits under `reproducible` in JAX as under torch's scope."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax import lax
from jax.scipy import linalg, special

import samebits.jax
import samebits.torch
from samebits.arrays import dtypes

from support import Backend, as_dtype, assert_same_bits, in_turns, x64_for

INDICES = np.int64([3, 0, 3, 1, 3, 0])


def unary(names, within=lambda x: x, home=jnp):
    def form(module):
        return lambda x, y: [getattr(module, name)(within(x)) for name in names.split()]

    return form(home), form(torch)


def alike(function):
    """For a function that takes the module, and reads the same in both."""
    return (lambda x, y: function(jnp, x, y)), (lambda x, y: function(torch, x, y))


def gradients(*functions):
    def form(vjp):
        return lambda x, y: [vjp(f, x, y)[1](f(x, y)) for f in functions]

    return form(jax.vjp), form(torch.func.vjp)


def pool(x, start, combine):
    return lax.reduce_window(x, start, combine, (1, 3, 2), (1, 2, 1), "VALID")


ARITHMETIC = operator.add, operator.sub, operator.mul, operator.truediv
CASES = {
    "arithmetic": alike(lambda _, x, y: [f(x, z) for f in ARITHMETIC for z in (y, y[0], 3)]),
    "powers": alike(lambda _, x, y: [abs(x) ** z for z in (y, 2, 3, -1, -2, 0.5, -0.5, 1.75, 5)]),
    "of any number": unary("exp exp2 expm1 tanh sinh cosh asinh sin cos tan atan square"),
    "of positive numbers": unary("log log1p sqrt", abs),
    "inverses": unary("asin acos atanh", lambda x: x / 8),
    "whole numbers": unary("floor ceil round sign", lambda x: x * 4),
    "special": unary("erf erfc erfinv", lambda x: x / 8, special),
    "gammas": unary("lgamma digamma rsqrt", abs, lax),
    "of two": alike(lambda xp, x, y: [f(x, y) for f in (xp.atan2, xp.fmod, xp.maximum)]),
    "sigmoid": (lambda x, y: [jax.nn.sigmoid(x)], lambda x, y: [x.sigmoid()]),
    "sums": alike(lambda _, x, y: [x.sum(), *map(x.sum, (0, 1, 2, (0, 1), (0, 2), (1, 2)))]),
    "means": alike(lambda _, x, y: [x.mean(), *map(x.mean, (0, 2, (0, 2)))]),
    "scans": alike(lambda _, x, y: [x.cumsum(0), x.cumsum(2), x.cumprod(1), x.prod(1)]),
    "products": alike(lambda _, x, y: [x @ y.mT, x[0].T @ y[1], x @ y[0, 0], x[0, 0] @ y[0, 0]]),
    "conv": (
        lambda x, y: [lax.conv_general_dilated(x, y[:, :5, :3], [2], [(1, 1)], None, [2], None, 2)],
        lambda x, y: [F.conv1d(x, y[:, :5, :3], None, 2, 1, 2, 2)],
    ),
    "max pool": (
        lambda x, y: [pool(x, -np.inf, lax.max)],
        lambda x, y: [F.max_pool2d(x, (3, 2), (2, 1))],
    ),
    "gradients": gradients(lambda x, y: x @ y[0].T, lambda x, y: x[INDICES] * y),
    "scatters": (
        lambda x, y: [x.at[INDICES].add(y), x.at[INDICES].set(y)],
        lambda x, y: [x.index_put([torch.tensor(INDICES)], y, adds) for adds in (True, False)],
    ),
    "ties": (
        lambda x, y: [z.astype(x.dtype) for z in (x.round().argmax(1), x.round().argsort(2))],
        lambda x, y: [z.to(x.dtype) for z in (x.round().argmax(1), x.round().argsort(2))],
    ),
}
WIDE = {
    "average pool": (
        lambda x, y: [pool(x, 0.0, lax.add) / 6],
        lambda x, y: [F.avg_pool2d(x, (3, 2), (2, 1))],
    ),
    "fourier": alike(lambda xp, x, y: [xp.fft.rfft(x).imag, abs(xp.fft.fft(x))]),
    "factors": (
        lambda x, y: [*jnp.linalg.qr(x), linalg.solve_triangular(x[..., :10], y, lower=True)],
        lambda x, y: [
            *torch.linalg.qr(x),
            torch.linalg.solve_triangular(x[..., :10], y, upper=False),
        ],
    ),
}


def test_the_manuals_ports_of_python_numbers(rng):
    x = as_dtype(rng.normal(size=100), "bfloat16")
    with samebits.torch.reproducible():
        tensor = Backend("torch", True).put(x)
        expected = [tensor * 0.1, 3 / tensor]
    port = samebits.jax.reproducible(
        lambda x: [(x.astype("float32") * 0.1).astype(x.dtype), (1 / x) * 3]
    )
    assert_same_bits(port(x), expected)


def test_a_running_product_outlasts_a_part_that_overflows():
    x = np.float32([1, 1e-30, 1e30, 1e30])
    with samebits.torch.reproducible():
        expected = torch.tensor(x).cumprod(0)
    assert_same_bits(samebits.jax.reproducible(jnp.cumprod)(x), expected)
    assert expected.isfinite().all()


@pytest.mark.parametrize(
    "case", in_turns(CASES, dtypes.FLOATS) + in_turns(WIDE, dtypes.WIDE), ids=" ".join
)
def test_same_bits(case, rng):
    name, dtype = case
    in_jax, in_torch = (CASES | WIDE)[name]
    arrays = list(as_dtype(rng.normal(size=(2, 6, 10, 36)), dtype))
    with samebits.torch.reproducible():
        expected = in_torch(*Backend("torch", True).put(arrays))
    with x64_for(arrays):
        assert_same_bits(jax.jit(samebits.jax.reproducible(in_jax))(*arrays), expected)
