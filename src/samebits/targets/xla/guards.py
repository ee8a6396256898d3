"""Graphs as JAX operations, guarded against the rewrites by which XLA would change their bits."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from samebits.arrays import dtypes
from samebits.arrays.jax import JAX, most_explicit
from samebits.arrays.library import Array
from samebits.graph.kernel import Kernel
from samebits.graph.lowering import LOOSE, lower
from samebits.graph.node import Level, Node, rewrite
from samebits.graph.value import Value, where
from samebits.targets.eager import Interpreter
from samebits.targets.kinds import Product
from samebits.targets.program import Program
from samebits.targets.views import Name, View
from samebits.targets.xla import exact

_ARITHMETIC = ("add", "sub", "mul", "div", "sqrt")


def _is_exact_arithmetic(node: Node) -> bool:
    return node.op in _ARITHMETIC and node.dtype in dtypes.WIDE and node.attr != LOOSE


def _fence(node: Node) -> Node:
    """A select that changes no number, but that no rewrite of arithmetic sees through.

    XLA on the CPU fuses multiply-adds across `optimization_barrier` and `reduce_precision`.
    """
    source = node
    while source.op in ("neg", "abs"):
        source = source.args[0]
    if node.dtype not in dtypes.WIDE or source.op in ("where", "const"):
        return node
    x = Value(node)
    return where(x == x, x, math.nan).node


def _invites_rewrite(node: Node, arg: Node) -> bool:
    """Whether `arg` needs a fence. A sum does only within another, if both have a constant."""
    if arg.op not in ("add", "sub"):
        return True
    return node.op in ("add", "sub") and all(
        any(a.op == "const" for a in n.args) for n in (node, arg)
    )


def _guard(node: Node) -> Node:
    if not _is_exact_arithmetic(node):
        return node
    args = [_fence(arg) if _invites_rewrite(node, arg) else arg for arg in node.args]
    if node.op == "div":  # XLA would multiply by the reciprocal of a broadcast divisor.
        dividend = Value(args[0])
        args[1] = where(dividend == dividend, Value(args[1]), dividend).node
    return node.with_args(args)


@functools.lru_cache(maxsize=512)
def _guarded(kernel: Kernel, compiled: bool) -> Kernel:
    return lower(kernel, compiled=compiled).transformed(
        lambda roots: map(_fence, rewrite(roots, _guard))
    )


def _split_like(new: Array, streams: list[Array]) -> Array:
    """A new array starts replicated. On an explicit mesh, shard it as an input of its shape."""
    layouts = [jax.typeof(x).sharding for x in streams if x.shape == new.shape]
    return next((jax.sharding.reshard(new, x) for x in layouts if any(x.spec)), new)


class _JaxInterpreter(Interpreter):
    """The base of the interpreters for JAX. It keeps no tracer in a cache, and uses no int64."""

    def __init__(self) -> None:
        super().__init__(JAX)

    def array(self, values: object, dtype: str) -> Array:
        return jnp.asarray(self._host(values, dtype))

    def _host(self, values: object, dtype: str) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(values, JAX.dtype(dtype))

    def operation(self, node: Node) -> Callable[..., Array]:
        if node.op == "const":
            constant = self._host(node.attr, node.dtype)
            if node.dtype in dtypes.WIDE and node.attr == 0:  # XLA would simplify x + 0 to x.
                return lambda: jax.lax.optimization_barrier(jnp.asarray(constant))
            return lambda: jnp.asarray(constant)
        if node.op == "shr":
            return lambda x, count: jax.lax.shift_right_logical(x, jnp.broadcast_to(count, x.shape))
        return super().operation(node)

    def total(self, values: Array) -> Array:
        """Sums a few bits at a time: so few that no sum can wrap."""
        width = 32 - values.size.bit_length()
        if width < 1:
            raise ValueError("JAX cannot take the norm of 2^31 elements in one array. Split it.")
        unsigned, total = values.astype(jnp.uint32), jnp.zeros(2, jnp.int32)
        for shift in range(0, 24, width):
            part = jnp.sum((unsigned >> shift) & np.uint32((1 << width) - 1), dtype=jnp.uint32)
            words = jnp.stack([part << shift, (part >> 1) >> (31 - shift)])
            total = self.add_words(total, JAX.bitcast(words, "int32"))
        return total

    def over_devices(self, kernel: Kernel, op: str, share: Array, streams: list[Array]) -> Array:
        varying = [axis for x in streams for axis in JAX.varying_axes(x) or ()]
        if not (axes := tuple(sorted(kernel.split_axes.intersection(varying), key=str))):
            return share
        if op == "peak":
            return jax.lax.pmax(share, axes)
        low, high = JAX.bitcast(share, "uint32")  # In halves of a word, no sum can wrap.
        least, middle, top = jax.lax.psum(jnp.stack([low & 0xFFFF, low >> 16, high]), axes)
        parts = (
            jnp.stack([least, jnp.zeros_like(top)]),
            jnp.stack([middle << 16, (middle >> 16) + top]),
        )
        return self.add_words(*(JAX.bitcast(part, "int32") for part in parts))


class Guarded(_JaxInterpreter):
    """Gives the promised bits, under `jit` or one operation at a time."""

    def __init__(self, compiled: bool) -> None:
        super().__init__()
        self._compiled = compiled
        # These use `scan`, which JAX compiles in any case. Under `jit` it does so only once.
        self.chains = jax.jit(self.chains, static_argnums=0)  # type: ignore[method-assign]
        self.scatter = jax.jit(self.scatter, static_argnums=0)  # type: ignore[method-assign]
        if compiled:  # Leaves of one shape then share one trace.
            self.elements = jax.jit(self.elements, static_argnums=0)  # type: ignore[method-assign]
            self.rows = jax.jit(self.rows, static_argnums=(0, 1))  # type: ignore[method-assign]

    def lower(self, kernel: Kernel) -> Kernel:
        return _guarded(kernel, self._compiled)

    def operation(self, node: Node) -> Callable[..., Array]:
        if node.op in ("div", "sqrt") and node.dtype == "float32":
            return exact.portable_divide if node.op == "div" else exact.portable_sqrt
        return super().operation(node)

    def elements(
        self, kernel: Kernel, carried: list[Array], streams: list[Array], old: list[Array]
    ) -> list[Array]:
        compute = functools.partial(super().elements, kernel)
        old = [
            x if output.slot in (n.attr for n in kernel.streams) else _split_like(x, streams)
            for output, x in zip(kernel.element_outputs, old, strict=True)
        ]
        layouts = [jax.typeof(x).sharding for x in old]
        mesh = most_explicit(layout.mesh for layout in layouts)
        if mesh.explicit_axes and any(node.level is Level.GROUP for node in kernel.nodes):
            with jax.sharding.use_abstract_mesh(mesh):  # Blocks may cross shards; XLA places them.
                specs = [layout.spec for layout in layouts]
                return jax.sharding.auto_axes(compute, out_sharding=specs)(carried, streams, old)  # type: ignore[no-any-return]
        return compute(carried, streams, old)

    def scan(
        self,
        step: Callable[..., Any],
        state: Sequence[Array],
        items: Sequence[Array],
        sources: Sequence[Array],
    ) -> Any:
        state = JAX.varying_alike([*state, *items, *sources])[: len(state)]
        return jax.lax.scan(lambda x, item: step(x, *item), state, items)

    def fold(self, add: Callable[[Array, Array], Array], terms: Array) -> Array:
        if not self._compiled:
            return super().fold(add, terms)
        # Unrolled, XLA would compile all that leads to the terms once for each of them.
        return jax.lax.scan(lambda total, term: (add(total, term), None), terms[0], terms[1:])[0]


class Smooth(_JaxInterpreter):
    """Runs kernels without lowering them, so that JAX can differentiate a step or a schedule."""

    def lower(self, kernel: Kernel) -> Kernel:
        return kernel

    def product(self, product: Product, program: Program, registers: Any) -> None:
        """Run a product by `einsum`. In a step, a product's views are whole registers."""

        def array(view: View, spans: Mapping[Name, range] = {}) -> tuple[Array, list[int]]:
            own = sorted(view.axes, key=lambda name: view.axes[name].source)
            x = registers[view.register].astype(JAX.dtype(product.dtype))
            cut = [slice(spans[k].start, spans[k].stop) if k in spans else slice(None) for k in own]
            return x.reshape(list(map(view.length, own)))[*cut], list(map(names.index, own))

        names = list(dict.fromkeys(name for x in product.views if x for name in x.axes))
        out, (dtype, shape) = array(product.out)[1], program.specs[product.out.register]
        terms = [array(view) for view in (product.start, product.addend) if view]
        if product.a and product.b:
            span = dict.fromkeys(product.summed, product.terms)
            a, b = array(product.a, span), array(product.b, span)
            terms.append((jnp.einsum(*a, *b, out, precision="highest"), out))
        total = sum(jnp.einsum(*term, out) for term in terms) if terms else jnp.zeros(shape)
        registers[product.out.register] = jnp.reshape(total, shape).astype(JAX.dtype(dtype))
