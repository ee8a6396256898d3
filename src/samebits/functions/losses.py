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


def _arrays(logits: Array, labels: Any, weight: Any, ignore_index: int) -> list[Any]:
    """[logits, labels, weight, soft_labels], as the formulas take them. Float labels are soft."""
    if not (hasattr(labels, "dtype") and dtypes.name_of(labels.dtype) in dtypes.FLOATS):
        return [logits, labels, weight, None]
    if arguments.integer("ignore_index", ignore_index, -(2**31)) >= 0:
        raise ValueError(
            f"ignore_index is {ignore_index}, but soft labels name no class. Leave it out, and "
            "give a row labels that are all 0."
        )
    return [logits, None, weight, labels]


def _divisor(
    arrays: list[Any], ignore_index: int, reduction: str, denominator: Any, compiled: bool
) -> tuple[Any, Any, dict[str, Any]]:
    """What a mean divides by: labels to count, the rows' weights, or a number among the options."""
    first, labels, weight, soft_labels = arrays
    options = {"ignore_index": ignore_index, "denominator": denominator}
    if reduction != "mean":
        return None, None, options
    if soft_labels is None and (weight is None or denominator is not None):
        return labels, None, options
    if denominator is not None:
        return None, None, options
    if soft_labels is not None:
        return None, None, options | {"denominator": math.prod(soft_labels.shape[:-1])}
    given = [weight, checks.beside(first, "labels", labels)], {"ignore_index": ignore_index}
    return None, formulas.label_weights.along((-1,), *given, _wide(first), compiled), options


def _reduced(
    losses: Array, reduction: str, divisor: tuple[Any, Any, dict[str, Any]], compiled: bool
) -> Array:
    if reduction == "none":
        return losses
    labels, weights, options = divisor
    axes = tuple(range(losses.ndim))
    return formulas.total.along(axes, [losses, labels, weights], options, None, compiled)


def cross_entropy(
    logits: Array,
    labels: Any,
    *,
    weight: Array | None = None,
    ignore_index: int = -100,
    label_smoothing: Any = 0.0,
    z_loss: Any = 0.0,
    reduction: str = "mean",
    denominator: Any = None,
    compiled: bool = True,
) -> Array:
    """The cross-entropy of integer or soft labels, as a float32 (a float64 for float64 logits).

    With s for `label_smoothing`, the loss of a row is::

        -(1 - s) * log_softmax(logits)[label] - s * mean(log_softmax(logits))
        + z_loss * logsumexp(logits)^2

    In general, with t for soft labels or one-hot ones and n for the number of classes, it is::

        sum(weight * ((1 - s) * t + s / n) * (z_loss * logsumexp(logits)^2 - log_softmax(logits)))

    Forward and backward together allocate the gradient, in the dtype of the logits, and nothing
    else of their size. A row whose logits are all -inf has an infinite loss and no gradient.

    Args:
        logits: Floating-point numbers, with the classes on the last axis.
        labels: The class of each row. One out of range is an error, or gives NaN if traced.
            Or soft labels: an array of probabilities in the shape of `logits`.
        weight: An array with a weight for each class. As in torch, a mean then divides by the sum
            of the labels' weights, but for soft labels still by the number of rows.
        ignore_index: Rows with this label have no loss and no gradient, whatever their logits.
        label_smoothing: The share of the target that is spread over all classes.
        z_loss: The weight of a penalty that keeps the logits near their log-probabilities.
        reduction: "mean" over the rows that are not ignored (0 if all are), "sum" or "none".
        denominator: What the mean divides by, in place of the count of rows. When accumulating
            gradients, pass the count over all micro-batches.
        compiled: False computes one operation at a time, to the same bits.

    Example:
        >>> import numpy as np, samebits as sb
        >>> round(float(sb.cross_entropy(np.zeros((2, 128_256), np.float16), [7, -100])), 5)
        11.76178
    """
    options = _options(ignore_index, label_smoothing, z_loss, reduction, denominator)
    arrays = _arrays(logits, labels, weight, ignore_index)
    losses = formulas.losses.along((-1,), arrays, options, _wide(logits), compiled)
    divisor = _divisor(arrays, ignore_index, reduction, denominator, compiled)
    return _reduced(losses, reduction, divisor, compiled)


def cross_entropy_and_grad(
    logits: Array,
    labels: Any,
    *,
    weight: Array | None = None,
    ignore_index: int = -100,
    label_smoothing: Any = 0.0,
    z_loss: Any = 0.0,
    reduction: str = "mean",
    denominator: Any = None,
    compiled: bool = True,
) -> tuple[Array, Array]:
    """`cross_entropy` and the logits' gradient, to the bits that autodiff gives, in one kernel.

    With `reduction="none"` it is the gradient of the sum.
    """
    options = _options(ignore_index, label_smoothing, z_loss, reduction, denominator)
    wide, arrays, share = _wide(logits), _arrays(logits, labels, weight, ignore_index), None
    divisor = _divisor(arrays, ignore_index, reduction, denominator, compiled)
    counted, weights, given = divisor
    if counted is not None:
        counted = checks.beside(logits, "labels", counted)
        share = formulas.share.along(tuple(range(counted.ndim)), [counted], given, wide, compiled)
    elif weights is not None:
        axes = tuple(range(weights.ndim))
        share = formulas.weighted_share.along(axes, [weights], {}, wide, compiled)
    else:
        options = options | given
    both = wide, dtypes.name_of(logits.dtype)
    losses, gradient = formulas.losses_and_gradient.along(
        (-1,), [*arrays, share], options, both, compiled
    )
    return _reduced(losses, reduction, divisor, compiled), gradient


def linear_cross_entropy(
    x: Array,
    weight: Array,
    labels: Any,
    *,
    class_weight: Array | None = None,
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

    `class_weight` is the `weight` of `cross_entropy`, but gets no gradient. Labels cannot be soft.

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
            "each row of x. For soft labels, call cross_entropy on the result of linear."
        )
    count = math.prod(tokens)
    rows = [
        tape.reshape(x, (count, x.shape[-1])),
        weight,
        tape.reshape(labels, (count,)),
        class_weight,
    ]
    losses = tape.reshape(linear_loss.losses.along(None, rows, options, wide, compiled), tokens)
    arrays = [x, labels, class_weight, None]
    divisor = _divisor(arrays, ignore_index, reduction, denominator, compiled)
    return _reduced(losses, reduction, divisor, compiled)
