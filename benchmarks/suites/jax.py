"""Our step against optax's, with donation, and our softmax against JAX's, all under jax.jit."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import optax
from harness import Race

import samebits as sb
import samebits.optax
from suites.adamw import EIGHT_BYTES, LARGE
from suites.softmax import SHAPES


def arrays(shapes, dtype, scale):
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return [
        (scale * jax.random.normal(k, s)).astype(dtype) for k, s in zip(keys, shapes, strict=True)
    ]


def step_of(opt):
    if isinstance(opt, sb.Optimizer):
        return lambda *arguments: opt.step(*arguments)

    def step(params, grads, state):
        updates, state = opt.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def runner(opt, dtype, inside, shapes=LARGE):
    """With `inside`, the gradients are computed in the jitted function, as in training."""
    params, grads = arrays(shapes, dtype, 0.02), arrays(shapes, dtype, 0.01)

    def train(params, grads, state):
        if inside:
            grads = [x[:, :8] @ x[:8] for x in grads]
        return step_of(opt)(params, grads, state)

    step, carry = jax.jit(train, donate_argnums=(0, 2)), [params, opt.init(params)]

    def run():
        carry[:] = jax.block_until_ready(step(carry[0], grads, carry[1]))

    return run


def stepping(work, ours, dtype, target=None, inside=False):
    peer = runner(optax.adamw(1e-3), dtype, inside)
    return Race(work, runner(ours, dtype, inside), {"optax, jit": peer}, target)


def compiler(opt):
    """Traces and compiles for shapes that no cache has seen."""
    sizes = itertools.count(8)

    def run():
        size = next(sizes)
        params = [jax.ShapeDtypeStruct((size, 1 + i % 10), jnp.float32) for i in range(300)]
        state = jax.eval_shape(opt.init, params)
        jax.jit(step_of(opt), donate_argnums=(0, 2)).lower(params, params, state).compile()

    return run


def compiling():
    peers = {"optax, jit": compiler(optax.adamw(1e-3))}
    return Race("Trace and compile, 300 leaves", compiler(sb.adamw()), peers, 0.5, turns=3)


def softmax(dtype, shape):
    x = (2 * jax.random.normal(jax.random.key(0), shape)).astype(jnp.dtype(dtype))
    ours, peer = (
        lambda f=f: f(x).block_until_ready() for f in map(jax.jit, (sb.softmax, jax.nn.softmax))
    )
    work = f"JAX softmax {dtype}, {shape[0]}x{shape[1]}"
    return Race(work, ours, {"jax.nn, jit": peer}, 1.0, turns=9)


def races():
    race = partial(partial, stepping)
    yield race("JAX step float32, 32M", sb.adamw(), jnp.float32, 1.3)
    yield race("JAX step bf16, 8 bytes, 32M", sb.adamw(**EIGHT_BYTES), jnp.bfloat16, 1.8)
    yield race("samebits.optax float32, 32M", samebits.optax.adamw(1e-3), jnp.float32, 0.8)
    yield race(
        "samebits.optax bf16, 8 bytes, 32M",
        samebits.optax.adamw(1e-3, **EIGHT_BYTES),
        jnp.bfloat16,
        None,
    )
    yield race(
        "samebits.optax float32, gradients from products",
        samebits.optax.adamw(1e-3),
        jnp.float32,
        1.0,
        inside=True,
    )
    yield compiling
    for dtype, shape in itertools.product(("bfloat16", "float32"), SHAPES):
        yield partial(softmax, dtype, shape)
