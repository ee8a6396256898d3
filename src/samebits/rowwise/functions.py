"""The public functions of rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from samebits.arrays import dtypes
from samebits.arrays.library import Array
from samebits.autodiff.calling import call
from samebits.rowwise.entropy_tasks import CrossEntropy, CrossEntropyAndGrad
from samebits.rowwise.softmax_tasks import Softmax, SoftmaxBackward


def _differs(number: Any, default: float) -> bool:
    """Whether a kernel must take this number. With the default it gives the same bits, sooner."""
    if type(number) is float and number == default:  # noqa: SIM103 (Dynamo must branch here.)
        return False
    return True


def _softmax(
    function: str,
    arrays: list[Array],
    axis: int,
    temperature: Any,
    dtype: Any,
    mask: Any,
    length: Any,
    compiled: bool,
) -> Array:
    kind = Softmax if len(arrays) == 1 else SoftmaxBackward
    name, tempered = None if dtype is None else dtypes.name_of(dtype), _differs(temperature, 1.0)
    if not isinstance(axis, int):
        axis = _one_axis(axis)
    plain = (
        kind.__name__,
        compiled,
        function,
        axis,
        name,
        tempered,
        mask is not None,
        length is not None,
    )
    if mask is not None:
        arrays.append(mask)
    if length is not None:
        arrays.append(length)
    return call(plain, arrays, [temperature] if tempered else [])[0]


def _one_axis(axis: Any) -> int:
    if not hasattr(axis, "__index__"):
        raise TypeError(f"axis must be one integer, got {axis!r}. For several axes, merge them.")
    return int(axis)


def softmax(
    x: Array,
    axis: int = -1,
    *,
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

    A masked position, like one that holds -inf, gives 0 and gets no gradient, and so does a row
    that has no other. A NaN or +inf at any other position makes its row NaN.

    Args:
        x: Floating-point numbers, with any strides.
        axis: The axis of the rows.
        temperature: A positive number. It may be traced, but gets no gradient.
        dtype: That of the result. By default, that of `x`.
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
    return _softmax("softmax", [x], axis, temperature, dtype, mask, length, compiled)


def log_softmax(
    x: Array,
    axis: int = -1,
    *,
    temperature: Any = 1.0,
    dtype: Any = None,
    mask: Any = None,
    length: Any = None,
    compiled: bool = True,
) -> Array:
    """The logarithm of `softmax`, accurate near zero too. Masked positions give -inf."""
    return _softmax("log_softmax", [x], axis, temperature, dtype, mask, length, compiled)


def softmin(
    x: Array,
    axis: int = -1,
    *,
    temperature: Any = 1.0,
    dtype: Any = None,
    mask: Any = None,
    length: Any = None,
    compiled: bool = True,
) -> Array:
    """`softmax` of -x."""
    return _softmax("softmin", [x], axis, temperature, dtype, mask, length, compiled)


def logsumexp(
    x: Array,
    axis: int = -1,
    *,
    temperature: Any = 1.0,
    dtype: Any = None,
    mask: Any = None,
    length: Any = None,
    compiled: bool = True,
) -> Array:
    """log(sum(exp(x / temperature))), without the axis. The arguments are those of `softmax`.

    A fully masked row gives -inf.
    """
    return _softmax("logsumexp", [x], axis, temperature, dtype, mask, length, compiled)


def softmax_backward(
    y: Array,
    grad: Array,
    axis: int = -1,
    *,
    temperature: Any = 1.0,
    dtype: Any = None,
    compiled: bool = True,
) -> Array:
    """The gradient of `x` from that of `y = softmax(x)`, to the bits that autodiff gives.

    It is y * (grad - sum(grad * y)) / temperature. Where `y` is 0 it is 0 and `grad` is ignored,
    so no mask is needed. `dtype` is that of `x`, by default that of `y`.
    """
    return _softmax("softmax_backward", [grad, y], axis, temperature, dtype, None, None, compiled)


def log_softmax_backward(
    y: Array,
    grad: Array,
    axis: int = -1,
    *,
    temperature: Any = 1.0,
    dtype: Any = None,
    compiled: bool = True,
) -> Array:
    """As `softmax_backward`, for `log_softmax`: (grad - exp(y) * sum(grad)) / temperature."""
    arrays = [grad, y]
    return _softmax("log_softmax_backward", arrays, axis, temperature, dtype, None, None, compiled)


def softmin_backward(
    y: Array,
    grad: Array,
    axis: int = -1,
    *,
    temperature: Any = 1.0,
    dtype: Any = None,
    compiled: bool = True,
) -> Array:
    """As `softmax_backward`, for `y = softmin(x)`."""
    return _softmax("softmin_backward", [grad, y], axis, temperature, dtype, None, None, compiled)


def logsumexp_backward(
    x: Array,
    grad: Array,
    axis: int = -1,
    *,
    temperature: Any = 1.0,
    dtype: Any = None,
    mask: Any = None,
    length: Any = None,
    compiled: bool = True,
) -> Array:
    """The gradient of `x` from that of `logsumexp(x)`. It takes the input, not the output."""
    arrays = [grad, x]
    return _softmax("logsumexp_backward", arrays, axis, temperature, dtype, mask, length, compiled)


def _cross_entropy(
    kind: type[CrossEntropy],
    arrays: list[Array],
    ignore_index: int,
    smoothing: Any,
    z_loss: Any,
    reduction: str,
    denominator: Any,
    compiled: bool,
) -> Sequence[Array]:
    flags = _differs(smoothing, 0.0), _differs(z_loss, 0.0), denominator is not None
    numbers = [smoothing, z_loss, 1.0 if denominator is None else denominator] if any(flags) else []
    return call((kind.__name__, compiled, ignore_index, reduction, *flags), arrays, numbers)


def cross_entropy(
    logits: Array,
    labels: Any,
    *,
    ignore_index: int = -100,
    label_smoothing: Any = 0.0,
    z_loss: Any = 0.0,
    reduction: str = "mean",
    denominator: Any = None,
    compiled: bool = True,
) -> Array:
    """The cross-entropy of integer labels, as a float32 (a float64 for float64 logits).

    With s for `label_smoothing`, the loss of a row is::

        -(1 - s) * log_softmax(logits)[label] - s * mean(log_softmax(logits))
        + z_loss * logsumexp(logits)^2

    Forward and backward together allocate the gradient, in the dtype of the logits, and nothing
    else of their size. A row whose logits are all -inf has an infinite loss and no gradient.

    Args:
        logits: Floating-point numbers, with the classes on the last axis.
        labels: The class of each row. One out of range is an error, or gives NaN if traced.
        ignore_index: The label of rows that have no loss and no gradient, whatever they hold.
        label_smoothing: The share of the target that is spread over all classes.
        z_loss: The weight of a penalty that keeps the logits near their log-probabilities.
        reduction: "mean" over the rows that are not ignored (0 if all are), "sum" or "none".
        denominator: What the mean divides by, if not that count. When accumulating gradients,
            pass the count of the whole window.
        compiled: False computes one operation at a time, to the same bits.

    Example:
        >>> import numpy as np, samebits as sb
        >>> round(float(sb.cross_entropy(np.zeros((2, 128_256), np.float16), [7, -100])), 5)
        11.76178
    """
    options = ignore_index, label_smoothing, z_loss, reduction, denominator, compiled
    return _cross_entropy(CrossEntropy, [logits, labels], *options)[0]


def cross_entropy_and_grad(
    logits: Array,
    labels: Any,
    *,
    ignore_index: int = -100,
    label_smoothing: Any = 0.0,
    z_loss: Any = 0.0,
    reduction: str = "mean",
    denominator: Any = None,
    compiled: bool = True,
) -> tuple[Array, Array]:
    """`cross_entropy` and its gradient, to the bits that autodiff gives, in one kernel.

    With `reduction="none"` it is the gradient of the sum.
    """
    options = ignore_index, label_smoothing, z_loss, reduction, denominator, compiled
    loss, gradient = _cross_entropy(CrossEntropyAndGrad, [logits, labels], *options)
    return loss, gradient
