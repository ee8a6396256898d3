"""Products of matrices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from samebits.arrays.library import Array, Shape, differ, surely
from samebits.autodiff.bilinear import Bilinear
from samebits.targets.program import Spec


def _matmul(a: Spec, b: Spec) -> dict[str, str]:
    for name in (name for name, x in (("a", a), ("b", b)) if not x.shape):
        raise ValueError(f"{name} has no axes. Pass a vector, a matrix or a batch of matrices.")
    m, n = "m" * (len(a.shape) > 1), "n" * (len(b.shape) > 1)
    return {"a": f"{m}k", "b": f"k{n}", "result": m + n}


class _Matmul(Bilinear):
    def result_lengths(self, shapes: Mapping[str, Shape], options: Mapping[str, Any]) -> Shape:
        (a, b), (left, right, _) = shapes.values(), options["axes"].split(" ")
        if surely(a[-1] != b[-len(right)]):
            raise ValueError(
                f"a has shape {a} and b has shape {b}, so a row of a has {a[-1]} elements, but a "
                f"column of b has {b[-len(right)]}. Give them one length, or transpose one."
            )
        return a[len(a) - len(left) : -1] + (b[-1:] if "n" in right else ())


def _linear(x: Spec, weight: Spec, bias: Any = None) -> dict[str, str]:
    if not x.shape:
        raise ValueError("x has no axes. Give it its inputs along a last axis.")
    if len(weight.shape) != 2:
        raise ValueError(f"weight has shape {weight.shape}. Give it the shape [outputs, inputs].")
    require_bias_vector(bias)
    return {"x": "k", "weight": "nk", "bias": "n", "result": "n"}


class _Linear(Bilinear):
    def result_lengths(self, shapes: Mapping[str, Shape], options: Mapping[str, Any]) -> Shape:
        require_inputs(shapes["x"], shapes["weight"])
        require_outputs(shapes, shapes["weight"][-2])
        return shapes["weight"][-2:-1]


def _contract(a: Spec, b: Spec, *, letters: str) -> dict[str, str]:
    return dict(zip(("a", "b", "result"), letters.split(" "), strict=True))


class _Contract(Bilinear):
    def result_lengths(self, shapes: Mapping[str, Shape], options: Mapping[str, Any]) -> Shape:
        left, right, result = options["axes"].split(" ")
        lengths = dict(zip(left + right, shapes["a"] + shapes["b"], strict=True))
        return tuple(lengths[letter] for letter in result)


def require_inputs(x: Shape, weight: Shape) -> None:
    """Raise ValueError unless a weight takes the rows of `x`."""
    if surely(x[-1] != weight[-1]):
        raise ValueError(
            f"x has {x[-1]} inputs along its last axis, but weight has shape {weight}. Give "
            f"weight the shape [outputs, {x[-1]}]."
        )


def require_bias_vector(bias: Spec | None) -> None:
    """Raise ValueError for a bias that has not exactly one axis."""
    if bias and len(bias.shape) != 1:
        raise ValueError(f"bias has shape {bias.shape}. Give it one number for each output.")


def require_outputs(shapes: Mapping[str, Shape], count: int) -> None:
    """Raise ValueError unless any bias has `count` numbers."""
    if differ(shapes.get("bias", (count,))[-1:], (count,)):
        raise ValueError(
            f"bias has shape {shapes['bias']}, but weight has {count} outputs. Give it one number "
            "for each output."
        )


_MATMUL, _LINEAR, _CONTRACT = _Matmul(_matmul), _Linear(_linear), _Contract(_contract)


def contract(a: Array, b: Array, letters: Sequence[Sequence[str]], dtype: Any) -> Array:
    """For `reproducible`: a product with a letter for each axis of `a`, of `b` and of the result.

    Each chain goes through the axes that the result lacks, in the order in which `a` has them.
    """
    return _CONTRACT.along(None, [a, b], {"letters": " ".join(map("".join, letters))}, dtype)


def matmul(a: Array, b: Array, *, dtype: Any = None, compiled: bool = True) -> Array:
    """The product of matrices, with NumPy's rules for batches and vectors.

    Each element is one chain of fused multiply-adds, in the order of the terms, in float32 (in
    float64 if the arrays or `dtype` are), and is rounded once to `dtype`. So it does not depend on
    the other rows, on zeros that pad the terms, or on the arrays' strides.

    Example:
        >>> import numpy as np, samebits as sb
        >>> sb.matmul(np.ones((2, 4097), np.float16), np.ones(4097, np.float16), dtype="float32")
        array([4097., 4097.], dtype=float32)
    """
    return _MATMUL.along(None, [a, b], {}, dtype, compiled)


def linear(
    x: Array, weight: Array, bias: Array | None = None, *, dtype: Any = None, compiled: bool = True
) -> Array:
    """`matmul(x, weight.T)` plus a bias, which is added before the sum is rounded to `dtype`.

    The weight has the shape [outputs, inputs]. Its gradient is one chain over all rows of `x`.

    Example:
        >>> import numpy as np, samebits as sb
        >>> sb.linear(np.float32([1, 2]), np.float32([[1, 0], [1, 1]]), np.float32([0.5, 0]))
        array([1.5, 3. ], dtype=float32)
    """
    return _LINEAR.along(None, [x, weight, bias], {}, dtype, compiled)
