"""Our functions under JAX's transformations."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from samebits.arrays import dtypes
from samebits.arrays.jax import JAX
from samebits.arrays.library import Array, Library
from samebits.autodiff.function import CONSTANT_NUMBERS, Function
from samebits.targets.program import Spec


def run(
    library: Library, task: Function, arrays: list[Array], numbers: list[Any]
) -> Sequence[Array]:
    """The task's results. Its gradient is its backward task, which JAX can differentiate again."""
    arrays, numbers = task.admitted(library, arrays, numbers)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in arrays + numbers)
    if not (is_traced and task.has_backward):
        return task.run(arrays, numbers)
    return [_linear(task, *arrays)] if task.is_linear else _with_backward(task, arrays, numbers)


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


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _linear(task: Function, x: Array) -> Array:
    return _apply(x, task=task)


@_linear.defjvp
def _linear_jvp(task: Function, primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
    return _linear(task, *primals), _tangent_p.bind(*tangents, task=task)


# A linear task is its own derivative, and its backward task is its transpose.
_tangent_p = Primitive("samebits_tangent")


def _apply(x: Any, *, task: Function) -> Array:
    return task.run([jax.numpy.asarray(x)], [])[0]  # JAX's rules may pass on a Python number.


@_tangent_p.def_abstract_eval
def _tangent_type(x: Any, *, task: Function) -> Any:
    (result,) = task.results([Spec(dtypes.name_of(x.dtype), x.shape)])
    return x.update(dtype=JAX.dtype(result.dtype), weak_type=False)


def _transpose(grad: Array, x: Any, *, task: Function) -> list[Array]:
    if type(grad) is ad.Zero:
        return [None]
    return [_tangent_p.bind(grad, task=task.backward([x.aval], []).task)]


_tangent_p.def_impl(_apply)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_apply, multiple_results=False))
ad.deflinear2(_tangent_p, _transpose)
batching.defvectorized(_tangent_p)
