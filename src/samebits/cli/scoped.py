"""What `samebits check` runs under `reproducible`: programs of plain torch and of plain JAX.

Each draws its own weights and trains for two steps. Their digests ship, so they must never change.
"""

from __future__ import annotations

import threading
from typing import Any

from samebits.arrays.trees import Tree

_STEPS = 2
_drawing = threading.Lock()
"""Held while a program uses torch's generator, which all threads share."""


def torch_run(x: dict[str, Tree], compiled: bool) -> dict[str, Tree]:
    """A convolution and a transformer layer on `x["images"]`, which has two micro-batches."""
    import torch
    from torch import nn

    from samebits.torch import micro_batches, reproducible

    images, labels = x["images"], x["labels"].long()
    with _drawing, torch.random.fork_rng(devices=[]), reproducible():
        torch.default_generator.manual_seed(0)
        model = nn.Sequential(
            nn.Conv1d(4, 4, 3),
            nn.BatchNorm1d(4),
            nn.MaxPool1d(2),
            nn.TransformerEncoderLayer(8, 2, 8, activation="gelu", batch_first=True),
            nn.Flatten(),
        ).to(images.device)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(_STEPS):
            for i in micro_batches(model, 2):
                noisy = images[i] + torch.randn_like(images[i])
                nn.functional.cross_entropy(model(noisy), labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    return {"model": dict(model.state_dict())}


def jax_run(x: dict[str, Tree], compiled: bool) -> dict[str, Tree]:
    """Attention with dropout on `x["images"]`, trained by gradient descent."""
    import jax
    import jax.numpy as jnp

    from samebits.jax import reproducible

    def loss(weight: Any, key: Any, tokens: Any) -> Any:
        y = jax.nn.standardize(tokens @ weight)
        y = jax.nn.gelu(jax.nn.softmax(y @ y.mT) @ y) * jax.random.bernoulli(key, 0.75, y.shape)
        return jnp.mean(y * y)

    def train(tokens: Any) -> Any:
        keys = jax.random.split(jax.random.key(0, impl="threefry2x32"), 1 + _STEPS)
        weight = jax.random.normal(keys[0], (tokens.shape[-1], 8), tokens.dtype)
        return jax.lax.scan(lambda w, k: (w - jax.grad(loss)(w, k, tokens), w), weight, keys[1:])

    with jax.threefry_partitionable(True):
        return {"weights": reproducible(train)(x["images"][0])}
