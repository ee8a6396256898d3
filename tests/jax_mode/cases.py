"""Small functions that between them hold every primitive that `reproducible` takes.

Each takes two arrays of the shape [4, 8, 12], with normal draws.
"""

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import linalg, special

import samebits as sb

KEY = jax.random.key(7)
INDICES = np.int32([3, 0, 3, 7, 3, 1, 0, 3])
WILD = np.int32([3, -1, 99, 3, -99, 8, 7, 3])


def each(*functions):
    return lambda x, y: [function(x) for function in functions]


def pool(init, combine, window, strides, padding, **more):
    return lambda x, y: lax.reduce_window(x, init, combine, window, strides, padding, **more)


def conv(numbers, kernel, strides, padding, **more):
    def function(x, y):
        x = x.reshape(4, 4, 6, 4) if len(strides) == 2 else x
        weight = y.ravel()[: np.prod(kernel)].reshape(kernel)
        return lax.conv_general_dilated(
            x, weight, strides, padding, dimension_numbers=numbers, **more
        )

    return function


def definite(x):
    return x @ x.mT + 4 * jnp.eye(8, dtype=x.dtype)


def places(x):
    return (abs(x) * 2).astype(jnp.int32)


@jax.custom_vjp
def clipped_gradient(x):
    return jnp.tanh(x)


clipped_gradient.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (g * jnp.exp(-x * x) + g.mean(),))


def rotated(x, y):
    z = lax.complex(x, y) * jnp.exp(1j * y)
    return abs(z.sum(1)), (z / (z.conj() + 3)).imag, (z[:, INDICES] - 1).real, z == z.conj()


def recurrence(x, y):
    def step(state, item):
        state = jnp.tanh(state @ y[0, :, :8] * 0.3 + item)
        return state, state.sum(-1)

    return lax.scan(step, x[..., 0], jnp.moveaxis(x, -1, 0), reverse=True)


def branches(x, y):
    def row(x, y):
        return lax.cond(x.sum() > 0, lambda: jnp.exp(x) * y + x, lambda: x / 3)

    return jax.vmap(row)(x, y), lax.switch(1, [jnp.sin, jnp.cos, jnp.tan], x * y + x), row(x, y)


def halved(x):
    return lax.while_loop(lambda x: (x * x).sum() > 1, lambda x: x * 0.7 + 1e-3, x)


def stored(x, y):
    """Diffrax and Optimistix loop in this way."""

    def step(state):
        i, x, rows = state
        return i + 1, jnp.sin(x) * y + x, rows.at[i].set(x[0])

    options = {"max_steps": 4, "kind": "checkpointed", "buffers": lambda state: state[2]}
    return eqxi.while_loop(lambda state: state[0] < 3, step, (0, x, y), **options)[1:]


DIFFERENTIABLE = {
    "arithmetic": lambda x, y: (x * y + x, x / 3 / y, (x * 0.1) * 0.3, (x + 0.1) + 0.3 - y),
    "roots": each(
        lambda x: 1 / jnp.sqrt(abs(x)), lambda x: lax.rsqrt(x * x + 1), jnp.cbrt, jnp.square
    ),
    "powers": lambda x, y: (x**3, x**-2, x**5, x**0, abs(x) ** y, abs(x) ** 0.5, x ** places(y)),
    "exponentials": each(
        jnp.exp, jnp.exp2, jnp.expm1, jnp.tanh, jax.nn.sigmoid, jnp.sinh, jnp.cosh
    ),
    "logarithms": lambda x, y: (jnp.log(abs(x)), jnp.log1p(x * x), jnp.logaddexp(x, y)),
    "angles": lambda x, y: (jnp.sin(x), jnp.cos(y), jnp.tan(x / 4), jnp.atan2(x, y), jnp.atan(x)),
    "inverses": lambda x, y: (
        *(f(x / 5) for f in (jnp.asin, jnp.acos, jnp.atanh, jnp.asinh, special.erfinv)),
        jnp.acosh(abs(x) + 1.5),
    ),
    "special": each(special.erf, special.erfc, lambda x: special.gammaln(x * x + 0.5)),
    "activations": each(jax.nn.relu, jax.nn.gelu, jax.nn.silu, jax.nn.softplus, jax.nn.elu),
    "choices": lambda x, y: (
        jnp.where((x > y) & ~(x < 0) | (y == 1), x, y[0]),
        lax.clamp(y - 1, x, y + 1),
        jnp.minimum(x, y) * (x >= 0) * jnp.sign(y),
        lax.select_n(places(x) % 3, x, y, x * y),
    ),
    "rounding": lambda x, y: (
        *(f(x * 3) + x for f in (jnp.floor, jnp.ceil, jnp.round, lax.round)),
        jnp.fmod(x * 9, y),
    ),
    "halves": lambda x, y: (x.astype(jnp.bfloat16) * 3).astype(x.dtype) + y.astype(jnp.float16),
    "moves": lambda x, y: (
        jnp.concatenate([x, y], 1)[::-1, 1::3].T.reshape(6, -1),
        jnp.pad(jnp.stack([x, y]), 1, constant_values=-0.0),
        jnp.tile(jnp.split(x, 2)[1], 2),
        jnp.unstack(y)[1],
        lax.dynamic_update_slice(x, lax.dynamic_slice_in_dim(y, places(x[0, 0, 0]), 2), (1, 0, 0)),
    ),
    "sums": lambda x, y: [(x * y).sum(axis) for axis in (None, 0, 1, 2, (0, 1), (0, 2), ())],
    "extremes": lambda x, y: (x.max(), (x * y).min(-1), x.max((0, 2)), x.min(0)),
    "moments": lambda x, y: (x.var(1), jax.nn.standardize(y) * x, jnp.linalg.norm(x), x.prod(1)),
    "softmax": lambda x, y: (jax.nn.softmax(x, 1), jax.nn.log_softmax(y), special.logsumexp(x)),
    "scans": lambda x, y: (
        x.cumsum(1),
        lax.cumsum(x, 0, reverse=True),
        y.cumprod(-1),
        lax.cummax(x, 2),
        lax.cummin(x, 1),
        lax.cumlogsumexp(y, 2),
    ),
    "products": lambda x, y: (
        x @ y.mT,
        jnp.einsum("abc,dbc->da", x, y),
        jnp.einsum("abc,abd->bdc", x, y),
        lax.dot_general(x, y, (((2, 0), (2, 0)), ((1,), (1,)))),
        jnp.vdot(x, y),
        jnp.tensordot(x[0, 0], y[1], 0),
    ),
    "conv": conv(("NHWC", "HWIO", "NHWC"), (3, 2, 4, 8), (2, 1), "SAME"),
    "conv in groups": conv(
        ("NCH", "OIH", "HNC"), (4, 2, 3), (2,), [(-1, 3)], feature_group_count=4, rhs_dilation=[2]
    ),
    "conv transposed": conv(("NHC", "HIO", "NHC"), (3, 12, 4), (1,), [(2, 1)], lhs_dilation=[2]),
    "attention": lambda x, y: jax.nn.dot_product_attention(
        x.reshape(4, 8, 4, 3), *jnp.split(y.reshape(4, 8, 4, 3), 2, 2), is_causal=True
    ),
    "average pool": pool(0.0, lax.add, (1, 3, 2), (1, 2, 1), "SAME"),
    "dilated pool": pool(
        0.0,
        lax.add,
        (2, 1, 3),
        (1, 2, 2),
        "VALID",
        base_dilation=(1, 1, 2),
        window_dilation=(2,) * 3,
    ),
    "max pool": pool(-np.inf, lax.max, (1, 3, 3), (1, 2, 1), "SAME"),
    "min pool": pool(np.inf, lax.min, (2, 1, 4), (1, 1, 3), "VALID"),
    "gathers": lambda x, y: (
        x[:, INDICES],
        x[INDICES % 4, :, INDICES],
        jnp.take_along_axis(x, places(y), 2),
        x.at[:, WILD].get(mode="fill", fill_value=2.5),
        jnp.take(x, WILD, 1, mode="clip"),
    ),
    "scatters": lambda x, y: (
        x.at[:, INDICES].add(y),
        x.at[:, WILD, 2:7].subtract(y[..., :5]),
        x.at[:, WILD].add(y, mode="clip"),
        jax.vmap(lambda x, y, i: x.at[i].add(y))(x, y, places(x[..., 0])),
        x.at[1].add(y[0]).at[2].multiply(y[1]).at[:, 3].set(y[:, 0]),
        jax.ops.segment_sum(y[0], INDICES, 9),
    ),
    "scatters that choose": lambda x, y: (
        x.at[:, WILD].set(y),
        x.at[:, INDICES].max(y),
        x.at[:, INDICES].min(y),
    ),
    "sorting": lambda x, y: (jnp.sort(x, 1), lax.top_k(x, 3), lax.sort([x.round(), y], 2)),
    "complex": rotated,
    "fourier": lambda x, y: (
        abs(jnp.fft.ifft(jnp.fft.fft2(x) * y)),
        jnp.fft.irfft2(jnp.fft.rfft2(y) * 2),
    ),
    "factors": lambda x, y: (
        *jnp.linalg.qr(x.mT),
        linalg.cho_solve((jnp.linalg.cholesky(definite(x)), True), y),
        lax.linalg.triangular_solve(definite(x), y.mT, left_side=False),
    ),
    "scan": recurrence,
    "cond": branches,
    "loop of Equinox": stored,
    "checkpoint": lambda x, y: jax.checkpoint(lambda x: jnp.sin(x @ y.mT).sum(0))(x),
    "custom derivatives": lambda x, y: clipped_gradient(jax.jit(jax.nn.relu6)(x * y + y)),
    "named axis": lambda x, y: jax.vmap(lambda x: x - lax.pmean(x, "i"), axis_name="i")(x),
    "ours": lambda x, y: sb.softmax(sb.linear(sb.layer_norm(x), y[0]) * 0.1),
}
OTHERS = {
    "while": lambda x, y: (halved(x), jax.vmap(halved)(y)),
    "integers": lambda x, y: (
        (x * 1e10).astype(jnp.int32),
        (places(x) * 3 // 2).cumsum(1).astype(x.dtype),
        x.astype(bool) ^ jnp.isfinite(y),
        jnp.arange(5, dtype=x.dtype) + lax.empty((5,), x.dtype) * 0,
    ),
    "broadcast that transposes": lambda x, y: lax.broadcast_in_dim(x[0], (12, 2, 8), (2, 0)) * 3,
    "searching": lambda x, y: (
        x.round().argmax(1),
        x.round().argmin(),
        jnp.argsort(x.round(), 2),
        jnp.searchsorted(jnp.sort(x[0, 0]), y),
    ),
    "any reduction": lambda x, y: (
        lax.reduce(x, x.dtype.type(1), lambda a, b: jnp.hypot(a, b), (0, 2)),
        lax.reduce_window(x, x.dtype.type(1), lax.mul, (1, 2, 2), (1, 1, 2), "SAME"),
    ),
    "forward mode": lambda x, y: jax.jvp(lambda x: DIFFERENTIABLE["max pool"](x, y), [x], [y]),
    "solver": lambda x, y: jax.scipy.sparse.linalg.cg(definite(x[0]), y[0, :, 0])[0],
    "draws": lambda x, y: (
        jax.random.normal(KEY, x.shape, x.dtype) * x,
        jax.random.truncated_normal(KEY, -2, 2, (9,), x.dtype),
        jax.random.uniform(jax.random.fold_in(KEY, 1), (9,), x.dtype, 0.3, 0.9),
        jax.random.categorical(jax.random.split(KEY)[1], x),
        jax.random.permutation(KEY, x, 1),
        jax.random.orthogonal(KEY, 5, dtype=x.dtype),
    ),
    "draws that reject": lambda x, y: (
        jax.random.gamma(KEY, abs(x[:, 0]) + 0.5, dtype=x.dtype),
        jax.random.poisson(KEY, abs(y[:, 0]) * 20),
    ),
}
ALL = DIFFERENTIABLE | OTHERS
