"""The training step of a Flax transformer under `reproducible`, against stock JAX's."""

import time
from functools import partial

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from harness import Race

from samebits.jax import reproducible

WORDS, LENGTH, WIDTH, HEADS, DEPTH, BATCH = 4096, 128, 256, 4, 4, 8


class Block(nnx.Module):
    def __init__(self, **common):
        self.first, self.second = (nnx.LayerNorm(WIDTH, **common) for _ in range(2))
        self.attend = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, **common)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, **common)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, **common)
        self.dropout = nnx.Dropout(0.1, rngs=common["rngs"])

    def __call__(self, x, mask):
        x += self.dropout(self.attend(self.first(x), mask=mask))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.second(x)))))


class Transformer(nnx.Module):
    def __init__(self, **common):
        self.words, self.places = (nnx.Embed(n, WIDTH, **common) for n in (WORDS, LENGTH))
        self.blocks = nnx.List([Block(**common) for _ in range(DEPTH)])
        self.norm = nnx.LayerNorm(WIDTH, **common)

    def __call__(self, tokens):
        x = self.words(tokens) + self.places(jnp.arange(LENGTH))
        for block in self.blocks:
            x = block(x, nnx.make_causal_mask(tokens))
        return self.words.attend(self.norm(x))


def compiled(is_ours, dtype="float32", devices=1):
    """What takes a step, and the seconds from tracing it to the end of its compilation."""
    model = Transformer(dtype=jnp.dtype(dtype), rngs=nnx.Rngs(0))
    graph, state = nnx.split((model, nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)))
    mesh = jax.sharding.Mesh(jax.devices()[:devices], "batch")
    tokens = jax.random.randint(jax.random.key(0), (BATCH, LENGTH + 1), 0, WORDS)
    tokens = jax.device_put(tokens, jax.NamedSharding(mesh, jax.P("batch")))
    whole = jax.NamedSharding(mesh, jax.P())
    carry = [jax.device_put(state, whole)]

    def loss_of(model, tokens):
        logits = model(tokens[:, :-1]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def train(state, tokens):
        model, optimizer = nnx.merge(graph, state, copy=True)
        optimizer.update(model, nnx.grad(loss_of)(model, tokens))
        return nnx.state((model, optimizer))

    train = reproducible(train) if is_ours else train
    start = time.perf_counter()
    step = jax.jit(train, out_shardings=whole, donate_argnums=0).lower(carry[0], tokens).compile()
    seconds = time.perf_counter() - start

    def run():
        carry[0] = jax.block_until_ready(step(carry[0], tokens))

    return run, seconds


def race(work, target=None, **how):
    ours, stock = (compiled(is_ours, **how)[0] for is_ours in (True, False))
    return Race(f"Flax transformer, {work}", ours, {"JAX": stock}, target, turns=9)


def races():
    yield partial(race, "float32", 0.6)
    yield partial(race, "bfloat16", dtype="bfloat16")
    yield partial(race, "the batch split over 2 devices", devices=2)
