"""Products of matrices, and convolutions."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from samebits.arrays.library import Array
from samebits.functions.convolution import conv
from samebits.functions.products import contract
from samebits.jax.refusals import Unsupported
from samebits.jax.tables import composed


def _alike(a: Array, b: Array, preferred: Any) -> tuple[Array, Array, Any]:
    """Both factors in one floating dtype that holds them, and the dtype of the result."""
    dtype = jnp.result_type(a.dtype, b.dtype)
    if not jnp.issubdtype(dtype if preferred is None else preferred, jnp.floating):
        raise Unsupported("from floats to integers")
    if a.dtype != b.dtype or not jnp.issubdtype(dtype, jnp.floating):
        dtype = jnp.result_type(dtype, preferred or dtype, jnp.float32)
    return jnp.asarray(a).astype(dtype), jnp.asarray(b).astype(dtype), preferred or dtype


@composed("dot_general")
def _dot(a: Array, b: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    letters = string.ascii_letters
    (summed, others_summed), (batch, others_batch) = dimension_numbers
    shared = dict(zip((*others_summed, *others_batch), (*summed, *batch), strict=True))
    left, right = letters[: a.ndim], [letters[shared.get(i, a.ndim + i)] for i in range(b.ndim)]
    free = [x for x in (*left, *right) if (x in left) != (x in right)]
    a, b, dtype = _alike(a, b, params["preferred_element_type"])
    return contract(a, b, (left, right, [*(left[i] for i in batch), *free]), dtype)


@composed("conv_general_dilated")
def _conv(
    x: Array,
    weight: Array,
    *,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    **params: Any,
) -> Array:
    if x.ndim > 5:
        raise Unsupported("along more than 3 axes")
    of_x, of_weight, of_result = dimension_numbers
    x, weight, dtype = _alike(x, weight, params["preferred_element_type"])
    x, weight = x.transpose(of_x), weight.transpose(of_weight)
    if (count := batch_group_count) > 1:  # Turn each batch group into a feature group.
        samples, channels, *spatial = x.shape
        x = x.reshape(count, samples // count, channels, *spatial).swapaxes(0, 1)
        x = x.reshape(samples // count, count * channels, *spatial)
    margins = [(*ends, step - 1) for ends, step in zip(padding, lhs_dilation, strict=True)]
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *margins])
    spans = zip(x.shape[2:], weight.shape[2:], rhs_dilation, window_strides, strict=True)
    lengths = [max(0, (n - (k - 1) * d - 1) // s + 1) for n, k, d, s in spans]
    if 0 in (*lengths, *weight.shape):
        y = jnp.zeros((x.shape[0], weight.shape[0], *lengths), dtype)
    elif not lengths:
        y = conv(x[..., None], weight[..., None], groups=feature_group_count * count, dtype=dtype)
        y = y[..., 0]
    else:
        steps: Any = {"stride": window_strides, "dilation": rhs_dilation}
        y = conv(x, weight, **steps, groups=feature_group_count * count, dtype=dtype)
    return y.transpose(np.argsort(of_result))
