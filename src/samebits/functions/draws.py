"""Random arrays. An element depends on the key and on its row-major position, and on nothing else.

Every function takes, after its own arrays, the four that `counters` makes.
"""

from __future__ import annotations

import math
from typing import Any

from samebits import ops
from samebits.arrays.library import Array, Shape
from samebits.autodiff.function import function
from samebits.graph.threefry import Source
from samebits.graph.value import Value


def counters(xp: Any, shape: Shape, key: Array) -> list[Array]:
    """Each row's first position, each column's offset, and the two int32 words of the key."""
    if math.prod(shape) >= 2**31:
        raise ValueError(f"{shape} are too many draws for one call. Draw fewer than 2^31 at once.")
    count, length = math.prod(shape[:-1]), math.prod(shape[-1:])
    rows, columns = (xp.arange(n, dtype=xp.int32, device=key.device) for n in (count, length))
    rows = xp.reshape(rows * length, (*shape[:-1], 1)[: len(shape)])
    return [rows, xp.reshape(columns, shape[-1:]), key[0], key[1]]


def _source(like: Value, row: Value, column: Value, *key: Value) -> Source:
    return Source((key[0], key[1]), row + column, like.dtype)


@function
def uniform(low: Value, high: Value, i: Value, j: Value, k: Value, m: Value, *, of: str) -> Value:
    """A draw that would round to `high` in the dtype `of` becomes `low`."""
    x = ops.round_to(low + (high - low) * _source(low, i, j, k, m).uniform(), of)
    return ops.where(x == ops.round_to(high, of), low, x)


@function
def normal(mean: Value, deviation: Value, i: Value, j: Value, k: Value, m: Value) -> Value:
    """The normal distribution."""
    return mean + deviation * _source(mean, i, j, k, m).normal()


@function
def log_normal(mean: Value, deviation: Value, i: Value, j: Value, k: Value, m: Value) -> Value:
    """The distribution whose logarithm is normal."""
    return ops.exp(normal(mean, deviation, i, j, k, m))


@function
def cauchy(median: Value, width: Value, i: Value, j: Value, k: Value, m: Value) -> Value:
    """Cauchy's distribution."""
    angle = math.pi * (_source(median, i, j, k, m).uniform() - 0.5)
    return median + width * (ops.sin(angle) / ops.cos(angle))


@function
def exponential(rate: Value, i: Value, j: Value, k: Value, m: Value) -> Value:
    """The exponential distribution."""
    return _source(rate, i, j, k, m).exponential() / rate


@function
def waiting_time(chance: Value, i: Value, j: Value, k: Value, m: Value) -> Value:
    """A draw whose ceiling is geometric: the number of trials up to the first success."""
    return ops.maximum(exponential(-ops.log1p(-chance), i, j, k, m), 1)


@function
def bernoulli(chance: Value, i: Value, j: Value, k: Value, m: Value) -> Value:
    """1 with this chance, and otherwise 0."""
    return ops.where(_source(chance, i, j, k, m).uniform() < chance, 1, 0)


@function
def dropout(x: Value, i: Value, j: Value, k: Value, m: Value, *, kept: Any) -> Value:
    """Keeps each element with the chance `kept`. The gradient redraws the mask from the key."""
    return x * ops.where(_source(x, i, j, k, m).uniform() < kept, 1 / kept, 0)


@function
def gamma(shape: Value, i: Value, j: Value, k: Value, m: Value) -> Value:
    """One trial of Marsaglia and Tsang's method, or -1 for the 5% at most that it rejects."""
    source = _source(shape, i, j, k, m)
    d = ops.where(shape < 1, shape + 1, shape) - 1 / 3
    x = source.normal()
    root = 1 + x / ops.sqrt(9 * d)
    v = root * root * root
    rejected = (v <= 0) | (-source.exponential(2) >= x * x / 2 + d - d * v + d * ops.log(v))
    boost = ops.where(shape < 1, ops.exp(-source.exponential(3) / shape), 1)
    return ops.where(rejected, -1, d * v * boost)
