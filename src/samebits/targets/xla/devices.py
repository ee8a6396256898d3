"""What the context of a lowering rule tells of where the result will run."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from typing import Any

import jax


def is_export(context: Any) -> bool:
    """Whether the code is lowered for export, and so may run in another process."""
    return bool(context.module_context.lowering_parameters.for_export)


def is_mapped(context: Any) -> bool:
    """Whether the code lies within a `shard_map`."""
    return hasattr(context.module_context.axis_context, "manual_axes")


def is_one(context: Any) -> bool:
    """Whether one device holds all of each array, so that XLA has nothing to partition."""
    axes = context.module_context.axis_context
    if is_mapped(context):  # In nested maps, JAX 0.10.0 lists only the axes of the innermost.
        manual = {*axes.manual_axes, *jax.sharding.get_abstract_mesh().manual_axes}
        return manual == set(axes.mesh.axis_names)
    return getattr(axes, "num_devices", None) == 1


@functools.cache
def warn_of_emulation() -> None:
    """Warn, once, that a product is being lowered for an accelerator."""
    warnings.warn(
        "samebits has no native products for JAX on an accelerator, so it emulates each fused "
        "multiply-add with XLA's operations. That gives the same bits, but is hundreds of times "
        "slower. Put the arrays on a CPU device, or use torch on a GPU. To keep the emulation "
        "without this warning, pass compiled=False.",
        RuntimeWarning,
        stacklevel=1,
    )


def with_stand_ins(context: Any) -> Any:
    """The context with a list of CPU devices, which `custom_partitioning` requires.

    JAX gives one only if it has seen that function while tracing. Any devices will do, since the
    shardings that XLA passes know them only by their positions.
    """
    module, axes = context.module_context, context.module_context.axis_context
    devices = tuple(jax.devices("cpu")[: axes.num_devices])
    if len(devices) < axes.num_devices:
        raise ValueError(
            f"A product is being lowered for {axes.num_devices} CPU devices, but JAX has "
            f"{len(devices)}. Set jax_num_cpu_devices, or use jax.export."
        )
    axes = dataclasses.replace(axes, device_assignment=devices)
    return context.replace(module_context=module.replace(axis_context=axes))
