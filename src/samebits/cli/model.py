"""A small language model in NumPy: the last few bytes, through one hidden layer, to the next."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

import samebits as sb
from samebits.arrays import dtypes

Tensor: TypeAlias = np.ndarray[Any, Any]
Params: TypeAlias = dict[str, Tensor]

CONTEXT, EMBEDDING, HIDDEN, VOCABULARY = 8, 16, 256, 256


def initial_params(rng: np.random.Generator, dtype: str) -> Params:
    """Random weights. They are bfloat16 numbers in any dtype, so that all recipes start alike."""
    width = CONTEXT * EMBEDDING
    params = {
        "embedding": rng.normal(size=(VOCABULARY, EMBEDDING)),
        "hidden.weight": rng.normal(size=(width, HIDDEN)) / width**0.5,
        "hidden.bias": np.zeros(HIDDEN),
        "output.weight": rng.normal(size=(HIDDEN, VOCABULARY)) / HIDDEN**0.5,
        "output.bias": np.zeros(VOCABULARY),
    }
    half = dtypes.NUMPY["bfloat16"]
    return {name: x.astype(half).astype(dtypes.NUMPY[dtype]) for name, x in params.items()}


def loss_and_grads(
    params: Params, contexts: Tensor, labels: Tensor, scale: float = 1.0
) -> tuple[float, Params]:
    """The mean loss in nats a byte, and `scale` times its gradients in the weights' dtype.

    Matrix products run in float32 on the stored weights, as they do in mixed-precision hardware.
    """
    w = {name: x.astype(np.float32) for name, x in params.items()}
    inputs = w["embedding"][contexts].reshape(len(labels), -1)
    hidden = np.maximum(inputs @ w["hidden.weight"] + w["hidden.bias"], 0)
    logits = hidden @ w["output.weight"] + w["output.bias"]

    loss, d_logits = sb.cross_entropy_and_grad(logits, labels)
    d_logits *= scale

    d_hidden = (d_logits @ w["output.weight"].T) * (hidden > 0)
    d_inputs = d_hidden @ w["hidden.weight"].T
    cells = contexts.reshape(-1, 1).astype(np.intp) * EMBEDDING + np.arange(EMBEDDING)
    d_embedding = np.bincount(cells.ravel(), d_inputs.ravel(), VOCABULARY * EMBEDDING)
    grads = {
        "embedding": d_embedding.reshape(VOCABULARY, EMBEDDING),
        "hidden.weight": inputs.T @ d_hidden,
        "hidden.bias": d_hidden.sum(axis=0),
        "output.weight": hidden.T @ d_logits,
        "output.bias": d_logits.sum(axis=0),
    }
    with np.errstate(over="ignore"):  # A scaled gradient may overflow float16.
        return float(loss), {name: x.astype(params[name].dtype) for name, x in grads.items()}
