"""JAX's leaves: sharded arrays, abstract ones and random keys. Imported once one has been seen."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from samebits.arrays import dtypes
from samebits.arrays.jax import JAX
from samebits.checkpoint.elements import Form, Host
from samebits.checkpoint.leaf import Leaf


class JaxLeaf(Leaf):
    """A `jax.Array` or a `jax.ShapeDtypeStruct`. A random key is stored as its words."""

    is_immutable = True

    def __init__(self, array: Any, label: str) -> None:
        if isinstance(array, jax.core.Tracer):
            raise TypeError(f"{label} is traced and has no values yet. Call this outside jax.jit.")
        self._array = array
        self._is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
        stored = jax.eval_shape(jax.random.key_data, array) if self._is_key else array
        self.form = Form(dtypes.name_of(stored.dtype), tuple(stored.shape))

    def flaw(self) -> str | None:
        if isinstance(self._array, jax.ShapeDtypeStruct):
            return "is a ShapeDtypeStruct and has no values; pass the array itself"
        if self._array.is_deleted():
            return "has been donated or deleted; pass what the last step returned"
        if not (self._array.is_fully_addressable or self._array.is_fully_replicated):
            return "spans several processes; gather it with process_allgather, or use Orbax"
        return None

    def to_host(self) -> Host:
        array = jax.random.key_data(self._array) if self._is_key else self._array
        if array.is_fully_replicated:
            array = array.addressable_data(0)
        # An array keeps its host copy for as long as it lives, so read a short-lived one.
        in_place = JAX.is_readable(array) and len(array.devices()) == 1
        return np.asarray(array if in_place else jax.device_put(array, may_alias=False))

    def like(self, host: Host) -> Any:
        if self.form.dtype in dtypes.NAMES:
            JAX.dtype(self.form.dtype)  # Raises where JAX would narrow 64 bits quietly.
        # An uncommitted array must stay so, or jit could no longer move it to the others' device.
        sharding = self._array.sharding if getattr(self._array, "committed", True) else None
        if self._is_key:
            keys = jax.random.wrap_key_data(jax.device_put(host), dtype=self._array.dtype)
            return jax.device_put(keys, sharding)
        if sharding is None:
            return jax.device_put(host)
        return jax.make_array_from_callback(host.shape, sharding, lambda at: np.asarray(host[at]))
