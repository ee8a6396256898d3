"""Our functions under JAX's transformations."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import custom_vjp_primal_tree_values

from samebits.arrays.library import Array, Library
from samebits.autodiff.function import CONSTANT_NUMBERS, Function


def run(
    library: Library, task: Function, arrays: list[Array], numbers: list[Any]
) -> Sequence[Array]:
    """The task's results. Its gradient is its backward task, which JAX can differentiate again."""
    arrays, numbers = task.checked(library, arrays, numbers)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in arrays + numbers)
    if is_traced and task.has_backward and not task.is_linear:
        return _with_backward(task, arrays, numbers)
    return task.run(arrays, numbers)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_backward(task: Function, arrays: list[Array], numbers: list[Any]) -> list[Array]:
    return list(task.run(arrays, numbers)[:1])


def _forward(task: Function, arrays: list[Any], numbers: list[Any]) -> Any:
    if any(number.perturbed for number in numbers):
        raise TypeError(f"{CONSTANT_NUMBERS} Or pass it through jax.lax.stop_gradient.")
    arrays, numbers = custom_vjp_primal_tree_values((arrays, numbers))
    results = task.run(arrays, numbers)
    backward, saved = task.backward(arrays, results)
    return list(results[:1]), (jax.tree_util.Partial(backward.run), saved, numbers)


def _backward(task: Function, kept: Any, grads: list[Array]) -> Any:
    run, saved, numbers = kept
    gradients = [None] * len(task.slots)
    if not isinstance(grads[0], jax.custom_derivatives.SymbolicZero):
        gradients[0] = run([grads[0], *saved], numbers)[0]
    return gradients, [None] * len(numbers)


_with_backward.defvjp(_forward, _backward, symbolic_zeros=True)
