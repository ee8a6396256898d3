"""JAX as a `Library`. Imported only once a JAX array has been seen."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from samebits.arrays import dtypes
from samebits.arrays.library import Array, Library, Shape


class Jax(Library):
    """JAX, with concrete arrays and tracers alike."""

    mutable = False

    def dtype(self, name: str) -> Any:
        dtype = dtypes.NUMPY[name]
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise ValueError(
                f"JAX has no {name} while x64 is off. "
                'Use a 32-bit dtype, or call jax.config.update("jax_enable_x64", True).'
            )
        return dtype

    def widest_float(self, like: Array) -> str:
        return "float64" if jax.enable_x64.value else "float32"

    def device(self, array: Array) -> Any:
        return None

    def flaw(self, array: Array) -> str | None:
        if not self.is_traced(array) and array.is_deleted():
            return "has been donated or deleted; pass what the last step returned"
        return None

    def is_traced(self, array: Array) -> bool:
        return isinstance(array, jax.core.Tracer)

    def is_followed(self, value: Any) -> bool:
        return bool(jax.export.is_symbolic_dim(value))

    def is_mapped(self) -> bool:
        mesh = jax.sharding.get_abstract_mesh()
        return any(mesh.shape[axis] > 1 for axis in mesh.manual_axes)

    def varying_axes(self, array: Array) -> frozenset[Hashable] | None:
        is_tracked = jax.config.check_vma  # type: ignore[attr-defined]
        return jax.typeof(array).manual_axis_type.varying if is_tracked else None

    def varying_alike(self, arrays: Sequence[Array]) -> list[Array]:
        """The arrays, each cast to vary along every `shard_map` axis that any of them does."""
        each = [self.varying_axes(x) or frozenset() for x in arrays]
        missing = [tuple(sorted(frozenset().union(*each) - own, key=str)) for own in each]
        pairs = zip(arrays, missing, strict=True)
        return [jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in pairs]

    def is_readable(self, array: Array) -> bool:
        if self.is_traced(array) or array.is_deleted():
            return False
        return array.is_fully_addressable and all(d.platform == "cpu" for d in array.devices())

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        with jax.debug_nans(False), jax.debug_infs(False), jax.numpy_rank_promotion("allow"):
            yield

    def traps(self, number: float) -> bool:
        return bool(jax.debug_nans.value if np.isnan(number) else jax.debug_infs.value)

    def from_numpy(self, host: np.ndarray[Any, Any], device: Any = None) -> Array:
        return jnp.array(host, dtype=self.dtype(dtypes.name_of(host.dtype)))

    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        return np.asarray(array)

    def zeros(self, shape: Shape, dtype: str, like: Array) -> Array:
        if shape[: like.ndim] == like.shape and len(shape) > like.ndim:
            like = self.split_complex(like)  # Takes the weight's sharding to the longer shape.
        return super().zeros(shape, dtype, like)

    def bitcast(self, array: Array, dtype: str) -> Array:
        return jax.lax.bitcast_convert_type(array, self.dtype(dtype))

    def with_part(self, array: Array, slices: tuple[slice, ...], values: Array) -> Array:
        return array.at[slices].set(values)

    def join_complex(self, parts: Array, dtype: str) -> Array:
        return jax.lax.complex(parts[..., 0], parts[..., 1])

    stop_gradient = staticmethod(jax.lax.stop_gradient)

    def finish(self, array: Array) -> Array:
        return array

    def layout(self, array: Array) -> Hashable:
        return array.dtype, array.weak_type, array.sharding if array.committed else None

    def blank(self, layout: Any, like: Array) -> Array:
        dtype, is_weak, sharding = layout
        zero, sharding = np.zeros((), dtype), sharding and like.sharding
        return jax.device_put(jnp.full(like.shape, zero.item() if is_weak else zero), sharding)

    def writer(self, target: Array, source: Array) -> Callable[[], object]:
        """A function that rebinds `target`, which must be donated, to the buffer of `source`."""
        return functools.partial(target._replace_with, source)


def most_explicit(meshes: Iterable[Any]) -> Any:
    """The mesh with the most explicit axes, or the first of those."""
    return max(meshes, key=lambda mesh: len(mesh.explicit_axes))


JAX = Jax("JAX", jnp)
