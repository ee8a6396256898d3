"""Activations. Each runs in float32, or in float64 for such an array, and is rounded once."""

from __future__ import annotations

from samebits import ops
from samebits.autodiff.function import function
from samebits.graph import activations
from samebits.graph.value import Value


@function
def gelu(x: Value, *, approximate: bool = False) -> Value:
    """x * Phi(x), where Phi is the normal distribution.

    With `approximate` it is x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2, as in GPT-2.

    Example:
        >>> import numpy as np, samebits as sb
        >>> print(*(f"{y:.4g}" for y in sb.gelu(np.float32([-10, 1]))))
        -7.62e-23 0.8413
    """
    return activations.gelu_tanh(x) if approximate else activations.gelu(x)


@function
def silu(x: Value) -> Value:
    """x * sigmoid(x)."""
    return activations.silu(x)


@function
def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x)). The gradient comes from `x`, and stays accurate where this rounds to 1."""
    return ops.sigmoid(x)


@function
def tanh(x: Value) -> Value:
    """The hyperbolic tangent. Its gradient comes from `x`, as that of `sigmoid` does."""
    return ops.tanh(x)
