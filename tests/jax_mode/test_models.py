"""Whole models of Flax and Equinox, unedited, under `reproducible`."""

import functools
import os
import platform
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from samebits.jax import reproducible

from jax_mode import models
from kernel_cache import PRELUDE
from support import assert_same_bits, in_turns, some

GOLDEN = {
    "transformer": "e6e45a4470f0d142",
    "convolutional": "9fb1f77b83f5a993",
    "recurrent": "64ac7b4e01b4d882",
    "transformer in bfloat16": "d37f0fbb31d19fe3",
}
"""With JAX 0.10, Flax 0.12, Equinox 0.13 and optax 0.2."""
WAYS = {
    "4 devices, x64": {"devices": 4, "x64": True},
    "2 devices, eager": {"devices": 2, "compile": False},
    "eager, x64": {"compile": False, "x64": True},
    "2 devices": {"devices": 2},
    "4 devices": {"devices": 4},
    "eager": {"compile": False},
    "x64": {"x64": True},
}
IN_FLOAT32 = list(GOLDEN)[:3]
train = functools.cache(models.train)


@pytest.mark.parametrize("name", GOLDEN)
def test_released_digests(name):
    assert models.digest(train(name))[:16] == GOLDEN[name]


@pytest.mark.parametrize(
    "case", in_turns(GOLDEN, WAYS, slow=["convolutional", "transformer in bfloat16"]), ids=": ".join
)
def test_one_digest_however_it_is_run(case):
    name, way = case
    assert_same_bits(train(name, **WAYS[way]), train(name))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="SSE is of x86")
@pytest.mark.parametrize("name", some(GOLDEN, ["recurrent"]))
def test_one_digest_without_avx_where_stock_jax_has_several(name):
    script = f"{PRELUDE}; runpy.run_path({models.__file__!r}, run_name='__main__')"
    flags = {"XLA_FLAGS": "--xla_cpu_max_isa=SSE4_2"}
    found = subprocess.check_output([sys.executable, "-c", script, name], env=os.environ | flags)
    ours, stock = found.decode().split()
    assert ours == models.digest(train(name))
    others = train(name, stock=True), train(name, stock=True, devices=2)
    assert len({stock, *map(models.digest, others)}) == 3


@pytest.mark.parametrize("name", some(IN_FLOAT32, ["convolutional", "recurrent"]))
def test_losses_and_weights_are_those_of_stock_jax(name):
    """Adam makes a whole step of a gradient that is only rounding, as that of the keys' bias."""
    ours, stock = train(name), train(name, stock=True)
    np.testing.assert_allclose(ours[:3], stock[:3], rtol=1e-5)
    ours, stock = (np.concatenate([np.ravel(x) for x in run[3:]]) for run in (ours, stock))
    assert np.quantile(abs(ours - stock), 0.99) < 1e-6


def transformer():
    model = models.Transformer(jax.random.key(0))
    model.eval()
    return nnx.jit(reproducible(models.Transformer.__call__)), model, models.TOKENS


def convolutional():
    model = models.Convolutional()
    variables = model.init(jax.random.key(0), models.IMAGES, False)
    return (
        jax.jit(reproducible(functools.partial(model.apply, train=False))),
        variables,
        models.IMAGES,
    )


def recurrent():
    def apply(model, tokens):
        return jax.vmap(model, (0, None))(tokens, None)

    model = eqx.nn.inference_mode(models.Recurrent(jax.random.key(0)))
    return eqx.filter_jit(reproducible(apply)), model, models.TOKENS


@pytest.mark.parametrize("make", some([transformer, convolutional, recurrent], [transformer]))
def test_a_row_does_not_depend_on_its_batch(make):
    apply, model, batch = make()
    assert_same_bits(apply(model, batch[5:6]), apply(model, batch)[5:6])


def test_a_token_does_not_depend_on_those_after_it():
    apply, model, tokens = transformer()
    assert_same_bits(apply(model, tokens[:, :5]), apply(model, tokens)[:, :5])


def test_decoding_with_a_cache_has_the_bits_of_one_pass():
    layer = nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(1), (2, 9, 16))
    whole = reproducible(layer)(x, mask=nnx.make_causal_mask(x[..., 0]))
    layer.init_cache(x.shape)
    decode = nnx.jit(reproducible(lambda layer, x: layer(x, decode=True)))
    assert_same_bits(jnp.hstack([decode(layer, x[:, [i]]) for i in range(9)]), whole)
