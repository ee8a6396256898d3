"""One step of a recurrent layer. The caller computes the matrix products that feed the gates."""

from __future__ import annotations

from typing import Any

from samebits import ops
from samebits.autodiff.function import function
from samebits.graph.value import Value


@function
def lstm(entry: Value, forget: Value, new: Value, out: Value, cell: Value) -> Any:
    """The hidden state and the cell, from the four gates."""
    cell = ops.sigmoid(forget) * cell + ops.sigmoid(entry) * ops.tanh(new)
    return ops.sigmoid(out) * ops.tanh(cell), cell


@function
def gru(reset: Value, update: Value, of_input: Value, of_state: Value, state: Value) -> Value:
    """The hidden state. `of_input` and `of_state` are the two terms of the candidate state."""
    new = ops.tanh(of_input + ops.sigmoid(reset) * of_state)
    return new + ops.sigmoid(update) * (state - new)
