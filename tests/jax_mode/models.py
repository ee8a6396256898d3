"""Small models of Flax and Equinox, written as usual.

Run as a script, it prints the digests of one: under `reproducible`, and with stock JAX.
"""

import functools
import sys

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState

import samebits as sb
from samebits.jax import reproducible

RNG = np.random.default_rng(0)
TOKENS, LABELS = RNG.integers(0, 50, (8, 12)), RNG.integers(0, 5, 8)
IMAGES = RNG.integers(-64, 65, (8, 10, 10, 3)).astype(np.float32) / 32
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Transformer(nnx.Module):
    def __init__(self, key, dtype=None):
        rngs = nnx.Rngs(key)
        common = {"dtype": dtype, "rngs": rngs}
        self.words, self.places = nnx.Embed(50, 32, **common), nnx.Embed(12, 32, **common)
        self.first, self.second = nnx.LayerNorm(32, **common), nnx.RMSNorm(32, **common)
        self.attend = nnx.MultiHeadAttention(4, 32, dropout_rate=0.1, decode=False, **common)
        self.attend.deterministic = False
        self.up, self.down = nnx.Linear(32, 64, **common), nnx.Linear(64, 32, **common)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, tokens):
        x = self.words(tokens) + self.places(jnp.arange(tokens.shape[1]))
        x += self.attend(self.first(x), mask=nnx.make_causal_mask(tokens))
        x += self.dropout(self.down(nnx.gelu(self.up(self.second(x)))))
        return self.words.attend(x)


def transformer(wrap, compile, place, dtype=None):
    schedule = optax.warmup_cosine_decay_schedule(1e-3, 1e-2, 2, 9)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))

    def start(key):
        model = Transformer(key, dtype)
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    def step(model, optimizer, tokens):
        def loss_of(model):
            return cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]).mean()

        loss, grads = nnx.value_and_grad(loss_of)(model)
        optimizer.update(model, grads)
        return loss

    lift = nnx.jit if compile else lambda function: function
    (model, optimizer), step = lift(wrap(start))(jax.random.key(0)), lift(wrap(step))
    losses = [step(model, optimizer, place(TOKENS)) for _ in range(3)]
    return losses, nnx.state(model, nnx.Param)


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(8, (3, 3), use_bias=False)(x)
        x = nn.max_pool(nn.relu(nn.BatchNorm(not train)(x)), (3, 3), (2, 2), "SAME")
        x = nn.silu(nn.GroupNorm(2)(nn.Conv(8, (2, 2), 2, feature_group_count=2)(x)))
        x = nn.avg_pool(x, (2, 2)).mean((1, 2))
        return nn.Dense(5)(nn.Dropout(0.2, deterministic=not train)(x))


def convolutional(wrap, compile, place):
    model, tx = Convolutional(), optax.sgd(0.05, momentum=0.9)

    def step(state, statistics, images, labels, key):
        def loss_of(params):
            variables, rngs = {"params": params, **statistics}, {"dropout": key}
            logits, new = model.apply(variables, images, True, rngs=rngs, mutable=["batch_stats"])
            return cross_entropy(logits, labels).mean(), new

        (loss, new), grads = jax.value_and_grad(loss_of, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads), new, loss

    lift = jax.jit if compile else lambda function: function
    start = lift(wrap(functools.partial(model.init, train=False)))
    statistics, step, losses = start(jax.random.key(0), IMAGES), lift(wrap(step)), []
    state = TrainState.create(apply_fn=None, params=statistics.pop("params"), tx=tx)
    for key in jax.random.split(jax.random.key(1), 3):
        state, statistics, loss = step(state, statistics, place(IMAGES), place(LABELS), key)
        losses.append(loss)
    return losses, (state.params, statistics)


class Recurrent(eqx.Module):
    words: eqx.nn.Embedding
    cell: eqx.nn.GRUCell
    dropout: eqx.nn.Dropout
    head: eqx.nn.MLP

    def __init__(self, key):
        keys, single = jax.random.split(key, 3), {"dtype": jnp.float32}
        self.words = eqx.nn.Embedding(50, 16, key=keys[0], **single)
        self.cell = eqx.nn.GRUCell(16, 24, key=keys[1], **single)
        self.dropout = eqx.nn.Dropout(0.2)
        self.head = eqx.nn.MLP(24, 5, 32, 1, jax.nn.gelu, key=keys[2], **single)

    def __call__(self, tokens, key):
        words = jax.vmap(self.words)(tokens)
        start = jnp.zeros(24, words.dtype)
        state, _ = jax.lax.scan(lambda state, x: (self.cell(x, state), None), start, words)
        return self.head(self.dropout(state, key=key))


def recurrent(wrap, compile, place):
    tx = optax.adam(1e-2)

    def step(model, state, tokens, labels, key):
        def loss_of(model):
            logits = jax.vmap(model)(tokens, jax.random.split(key, len(tokens)))
            return cross_entropy(logits, labels).mean()

        loss, grads = eqx.filter_value_and_grad(loss_of)(model)
        updates, state = tx.update(grads, state)
        return eqx.apply_updates(model, updates), state, loss

    lift = eqx.filter_jit if compile else lambda function: function
    model, step, losses = lift(wrap(Recurrent))(jax.random.key(0)), lift(wrap(step)), []
    state = tx.init(eqx.filter(model, eqx.is_array))
    for key in jax.random.split(jax.random.key(1), 3):
        model, state, loss = step(model, state, place(TOKENS), place(LABELS), key)
        losses.append(loss)
    return losses, eqx.filter(model, eqx.is_array)


MODELS = {
    "transformer": transformer,
    "transformer in bfloat16": functools.partial(transformer, dtype=jnp.bfloat16),
    "convolutional": convolutional,
    "recurrent": recurrent,
}


def train(name, *, stock=False, compile=True, devices=1, x64=False):
    """The losses of three steps, and the weights after them. The batch is split."""
    mesh = jax.sharding.Mesh(jax.devices()[:devices], "batch")

    def place(x):
        return jax.device_put(x, jax.NamedSharding(mesh, jax.P("batch")))

    with jax.enable_x64(x64):
        wrap = (lambda function: function) if stock else reproducible
        return jax.tree.leaves(MODELS[name](wrap, compile, place))


def digest(arrays):
    return sb.digest([np.asarray(x) for x in arrays])


if __name__ == "__main__":
    print(*(digest(train(sys.argv[1], stock=stock)) for stock in (False, True)))
