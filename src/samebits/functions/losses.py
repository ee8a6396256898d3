"""Cross-entropy: a function of each row, and then one of all rows' losses."""

from __future__ import annotations

import math
from typing import Any

from samebits.arrays import arguments, dtypes
from samebits.arrays.finding import library_of
from samebits.arrays.library import Array, differ
from samebits.autodiff import checks, tape
from samebits.functions import linear_loss
from samebits.functions import loss_formulas as formulas


def _options(
    ignore_index: int, smoothing: Any, z_loss: Any, reduction: str, denominator: Any
) -> dict[str, Any]:
    arguments.choice("reduction", reduction, ("mean", "sum", "none"))
    if denominator is not None and reduction != "mean":
        raise ValueError(
            f"denominator replaces the count of a mean, but reduction is {reduction!r}. "
            "Leave out one of them."
        )
    return {
        "ignore_index": ignore_index,
        "label_smoothing": checks.unless("label_smoothing", smoothing, 0.0),
        "z_loss": checks.unless("z_loss", z_loss, 0.0),
    }


def _wide(x: Array, name: str = "logits") -> str:
    if not hasattr(x, "dtype"):
        library_of(x, name)
    return dtypes.compute_dtype(dtypes.name_of(x.dtype))


def _reduced(
    losses: Array, labels: Any, ignore_index: int, reduction: str, denominator: Any, compiled: bool
) -> Array:
    if reduction == "none":
        return losses
    options = {"ignore_index": ignore_index, "denominator": denominator}
    arrays = [losses, labels if reduction == "mean" else None]
    return formulas.total.along(tuple(range(losses.ndim)), arrays, options, None, compiled)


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
    options = _options(ignore_index, label_smoothing, z_loss, reduction, denominator)
    losses = formulas.losses.along((-1,), [logits, labels], options, _wide(logits), compiled)
    return _reduced(losses, labels, ignore_index, reduction, denominator, compiled)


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
    options = _options(ignore_index, label_smoothing, z_loss, reduction, denominator)
    wide, share = _wide(logits), None
    if reduction == "mean":
        given = {"ignore_index": options["ignore_index"], "denominator": denominator}
        labels = checks.beside(logits, "labels", labels)
        axes = tuple(range(labels.ndim))
        share = formulas.share.along(axes, [labels], given, wide, compiled)
    both = wide, dtypes.name_of(logits.dtype)
    losses, gradient = formulas.losses_and_gradient.along(
        (-1,), [logits, labels, share], options, both, compiled
    )
    return _reduced(losses, labels, ignore_index, reduction, denominator, compiled), gradient


def linear_cross_entropy(
    x: Array,
    weight: Array,
    labels: Any,
    *,
    ignore_index: int = -100,
    label_smoothing: Any = 0.0,
    z_loss: Any = 0.0,
    reduction: str = "mean",
    denominator: Any = None,
    compiled: bool = True,
) -> Array:
    """`cross_entropy(linear(x, weight), labels, ...)`, to the bit, without holding all the logits.

    The gradients have the same bits too. They compute the logits a second time, so forward and
    backward together take four products, and not three.

    Example:
        >>> import numpy as np, samebits as sb
        >>> x, weight = np.ones((2, 8), np.float16), np.zeros((128_256, 8), np.float16)
        >>> round(float(sb.linear_cross_entropy(x, weight, [7, -100])), 5)
        11.76178
    """
    options = _options(ignore_index, label_smoothing, z_loss, reduction, denominator)
    wide, labels = _wide(x, "x"), checks.beside(x, "labels", labels)
    tokens = tuple(labels.shape)
    if not x.ndim or differ(tuple(x.shape[:-1]), tokens):
        raise ValueError(
            f"labels has shape {tokens}, but x has shape {tuple(x.shape)}. Give one label for "
            "each row of x."
        )
    count = math.prod(tokens)
    rows = [tape.reshape(x, (count, x.shape[-1])), weight, tape.reshape(labels, (count,))]
    losses = tape.reshape(linear_loss.losses.along(None, rows, options, wide, compiled), tokens)
    return _reduced(losses, labels, ignore_index, reduction, denominator, compiled)
