"""A transformer of one block, written once for every library.

No array goes into two functions, so no library adds gradients in an order of its own.
`samebits check` ships a digest of this model and its training, so their bits must never change.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple, TypeAlias

import samebits as sb
from samebits.arrays import dtypes
from samebits.arrays.library import Array
from samebits.cli import draws
from samebits.graph.value import Value

Params: TypeAlias = dict[str, Array]

HEADS = 4


class Sizes(NamedTuple):
    """The dimensions of a model."""

    width: int
    hidden: int
    context: int
    vocabulary: int


def initial_params(sizes: Sizes, dtype: str, seed: int) -> Params:
    """Random weights. Each is exact in any dtype, so that all recipes start alike."""
    width, hidden, context, vocabulary = sizes
    shapes = {
        "tokens": (vocabulary, width),
        "positions": (context, width),
        **dict.fromkeys(["query", "key", "value", "mix"], (width, width)),
        "up": (hidden, width),
        "down": (width, hidden),
        "output": (vocabulary, width),
    }
    params = {}
    for name, shape in shapes.items():
        digits = draws.integers(f"{name}, seed {seed}", math.prod(shape), 255) - 127
        root = 1 << shape[1].bit_length() // 2  # A power of two near the root of a row's length.
        params[name] = (digits / (128 * root)).reshape(shape).astype(dtypes.NUMPY[dtype])
    return params


@sb.function(static=["copies"])
def _add_and_norm(stream: Value, branch: Value, *, copies: int = 1) -> Any:
    """The residual sum, and a copy of its norm for each use."""
    stream = stream + branch
    return stream, *[sb.rms_norm(stream)] * copies


def logits(params: Params, tokens: Array, compiled: bool = True) -> Array:
    """For each of [batch, context] tokens, the scores of the next."""
    add_and_norm = functools.partial(_add_and_norm, compiled=compiled)

    def linear(x: Array, name: str) -> Array:
        return sb.linear(x, params[name], compiled=compiled)

    def heads(x: Array, name: str) -> Array:
        return linear(x, name).reshape(*tokens.shape, HEADS, -1).swapaxes(1, 2)

    stream = sb.embedding(params["tokens"], tokens, compiled=compiled)
    stream, *copies = add_and_norm(stream, params["positions"], copies=3)
    x = sb.attention(*map(heads, copies, ["query", "key", "value"]), causal=True, compiled=compiled)
    stream, x = add_and_norm(stream, linear(x.swapaxes(1, 2).reshape(stream.shape), "mix"))
    _, x = add_and_norm(stream, linear(sb.silu(linear(x, "up"), compiled=compiled), "down"))
    return linear(x, "output")


def loss(params: Params, tokens: Array, labels: Array, compiled: bool = True) -> Array:
    """The mean loss, in nats per token."""
    return sb.cross_entropy(logits(params, tokens, compiled), labels, compiled=compiled)
