"""The filters of antialiased resizing. Each weighs a pixel by its distance from the centre."""

from __future__ import annotations

from samebits import ops
from samebits.autodiff.function import function
from samebits.graph.value import Value


@function
def triangle(distance: Value) -> Value:
    """The filter of linear interpolation."""
    return ops.maximum(1 - abs(distance), 0)


@function
def cubic(distance: Value) -> Value:
    """Keys's cubic filter, with a = -0.5."""
    x = abs(distance)
    far = ops.where(x < 2, (((x - 5) * x + 8) * x - 4) * -0.5, 0)
    return ops.where(x < 1, (1.5 * x - 2.5) * x * x + 1, far)
