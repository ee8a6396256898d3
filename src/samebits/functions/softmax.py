"""Softmax and its relatives."""

from __future__ import annotations

import enum
from typing import Any

from samebits.arrays.library import Array
from samebits.autodiff import checks
from samebits.autodiff.function import Function
from samebits.functions.softmax_formulas import backward_from_input, backward_from_output, forward


class _Default(enum.Enum):
    """Tells an axis that is left out from one that is given."""

    LAST = -1

    def __repr__(self) -> str:
        return "-1"


_LAST: Any = _Default.LAST


def _call(
    function: Function,
    arrays: list[Any],
    axis: Any,
    dim: Any,
    temperature: Any,
    dtype: Any,
    compiled: bool,
    **name: str,
) -> Array:
    axis = checks.either("axis", axis, _LAST, "dim", dim)
    axis = -1 if axis is _LAST else axis
    if isinstance(axis, tuple | list) or axis is None:
        raise TypeError(f"axis must be one integer, got {axis!r}. For several axes, merge them.")
    options = {**name, "temperature": checks.unless("temperature", temperature, 1.0)}
    return function.along((checks.integer_axis(axis),), arrays, options, dtype, compiled)


def _for_rows(length: Any, x: Array) -> Any:
    """`length` as a scalar, if `x` is a vector and `length` is a list or array of one element."""
    if length is None or getattr(x, "ndim", None) != 1:
        return length
    if isinstance(length, list | tuple):
        return length[0] if len(length) == 1 else length
    return length[0, ...] if tuple(getattr(length, "shape", ())) == (1,) else length


def softmax(
    x: Array,
    axis: int = _LAST,
    *,
    dim: int | None = None,
    temperature: Any = 1.0,
    dtype: Any = None,
    mask: Any = None,
    length: Any = None,
    compiled: bool = True,
) -> Array:
    """exp(x / temperature), normalised to sum to 1 along an axis.

    Half inputs are read as they are. All maths runs in float32, or in float64 if `x` or `dtype`
    is, and the result is rounded once. Under `torch.autograd` and `jax.grad` the backward pass
    keeps only the result.

    A masked position, like one that holds -inf, gives 0 and gets no gradient, even if its whole
    row is masked. A NaN or +inf at an unmasked position makes its row NaN.

    Args:
        x: Floating-point numbers, with any strides.
        axis: The axis of the rows.
        dim: Torch's name for `axis`.
        temperature: A positive number. It may be traced, but gets no gradient.
        dtype: The result's dtype. By default, that of `x`.
        mask: Bools that broadcast to `x`. True keeps a position.
        length: How many positions each row keeps: integers that broadcast to the shape of `x`
            without the axis. One out of range is an error, or gives NaN where it is traced.
        compiled: False computes one operation at a time, to the same bits.

    Example:
        >>> import numpy as np, samebits as sb
        >>> sb.softmax(np.zeros((2, 4), np.float16), length=[4, 2])
        array([[0.25, 0.25, 0.25, 0.25],
               [0.5 , 0.5 , 0.  , 0.  ]], dtype=float16)
    """
    arrays = [x, mask, _for_rows(length, x)]
    return _call(forward, arrays, axis, dim, temperature, dtype, compiled, name="softmax")


def log_softmax(
    x: Array,
    axis: int = _LAST,
    *,
    dim: int | None = None,
    temperature: Any = 1.0,
    dtype: Any = None,
    mask: Any = None,
    length: Any = None,
    compiled: bool = True,
) -> Array:
    """The logarithm of `softmax`, accurate near zero too. Masked positions give -inf."""
    arrays = [x, mask, _for_rows(length, x)]
    return _call(forward, arrays, axis, dim, temperature, dtype, compiled, name="log_softmax")


def softmin(
    x: Array,
    axis: int = _LAST,
    *,
    dim: int | None = None,
    temperature: Any = 1.0,
    dtype: Any = None,
    mask: Any = None,
    length: Any = None,
    compiled: bool = True,
) -> Array:
    """`softmax` of -x."""
    arrays = [x, mask, _for_rows(length, x)]
    return _call(forward, arrays, axis, dim, temperature, dtype, compiled, name="softmin")


def logsumexp(
    x: Array,
    axis: int = _LAST,
    *,
    dim: int | None = None,
    temperature: Any = 1.0,
    dtype: Any = None,
    mask: Any = None,
    length: Any = None,
    compiled: bool = True,
) -> Array:
    """log(sum(exp(x / temperature))), without the axis. The arguments are those of `softmax`.

    A fully masked row gives -inf.
    """
    arrays = [x, mask, _for_rows(length, x)]
    return _call(forward, arrays, axis, dim, temperature, dtype, compiled, name="logsumexp")


def softmax_backward(
    y: Array,
    grad: Array,
    axis: int = _LAST,
    *,
    dim: int | None = None,
    temperature: Any = 1.0,
    dtype: Any = None,
    compiled: bool = True,
) -> Array:
    """The gradient of `x` from that of `y = softmax(x)`, to the bits that autodiff gives.

    It is y * (grad - sum(grad * y)) / temperature. Where `y` is 0 it is 0 and `grad` is ignored,
    so no mask is needed. `dtype` is that of `x`, by default that of `y`.
    """
    return _call(
        backward_from_output, [y, grad], axis, dim, temperature, dtype, compiled, name="softmax"
    )


def log_softmax_backward(
    y: Array,
    grad: Array,
    axis: int = _LAST,
    *,
    dim: int | None = None,
    temperature: Any = 1.0,
    dtype: Any = None,
    compiled: bool = True,
) -> Array:
    """As `softmax_backward`, for `log_softmax`: (grad - exp(y) * sum(grad)) / temperature."""
    return _call(
        backward_from_output, [y, grad], axis, dim, temperature, dtype, compiled, name="log_softmax"
    )


def softmin_backward(
    y: Array,
    grad: Array,
    axis: int = _LAST,
    *,
    dim: int | None = None,
    temperature: Any = 1.0,
    dtype: Any = None,
    compiled: bool = True,
) -> Array:
    """As `softmax_backward`, for `y = softmin(x)`."""
    return _call(
        backward_from_output, [y, grad], axis, dim, temperature, dtype, compiled, name="softmin"
    )


def logsumexp_backward(
    x: Array,
    grad: Array,
    axis: int = _LAST,
    *,
    dim: int | None = None,
    temperature: Any = 1.0,
    dtype: Any = None,
    mask: Any = None,
    length: Any = None,
    compiled: bool = True,
) -> Array:
    """The gradient of `x` from that of `logsumexp(x)`. It takes the input, not the output."""
    arrays = [x, grad, mask, _for_rows(length, x)]
    return _call(backward_from_input, arrays, axis, dim, temperature, dtype, compiled)
