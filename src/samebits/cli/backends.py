"""The array libraries and devices at hand, and the ways in which each can run our functions."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import optree

from samebits.arrays.library import NUMPY, Array
from samebits.arrays.trees import Tree
from samebits.targets import dispatch
from samebits.targets.eager import Eager
from samebits.targets.machine import host


@dataclasses.dataclass(frozen=True)
class Backend:
    """A library, a device and a target."""

    library: str
    version: str
    device: str
    hardware: str
    target: str
    from_numpy: Callable[[Any], Array]
    transform: Callable[[Callable[[Tree], Tree]], Callable[[Tree], Tree]] = lambda function: (
        function
    )
    """Wraps a function so that it runs on the target, as `jax.jit` does."""
    with_float64: Callable[[], contextlib.AbstractContextManager[Any]] | None = (
        contextlib.nullcontext
    )
    """A context in which float64 works. None if the device has none."""

    @property
    def compiled(self) -> bool:
        """The value of `compiled=` that selects this target."""
        return self.target != "eager"

    def put(self, tree: Tree) -> Tree:
        """A copy of a tree of NumPy arrays on this device."""
        return optree.tree_map(self.from_numpy, tree)

    def __str__(self) -> str:
        return f"{self.library} {self.device} {self.target}"


def installed(*, accelerators: bool = True) -> Iterator[Backend]:
    """NumPy, and each optional library that is there, on the CPU and then on each accelerator.

    A library that cannot start gives one backend, whose every use raises the reason.
    """
    for target in ("eager", "llvm"):
        yield Backend("NumPy", np.__version__, "cpu", host().cpu, target, NUMPY.from_numpy)
    for library, find in (("torch", _torch), ("JAX", _jax)):
        if importlib.util.find_spec(library.lower()):
            try:
                yield from find(accelerators)
            except Exception as error:
                yield _broken(library, error)


def _broken(library: str, error: Exception) -> Backend:
    def refuse(array: Any) -> Array:
        raise RuntimeError(f"{library} cannot start: {error}") from error

    return Backend(library, "", "none", "cannot start", "none", refuse)


def _torch(accelerators: bool) -> Iterator[Backend]:
    import torch

    from samebits.arrays.torch import TORCH

    def on(device: str, hardware: str, target: str, **rest: Any) -> Backend:
        put = functools.partial(TORCH.from_numpy, device=device)
        return Backend("torch", str(torch.__version__), device, hardware, target, put, **rest)

    yield from (on("cpu", host().cpu, target) for target in ("eager", "llvm"))
    if not accelerators:
        return
    for i in range(torch.cuda.device_count()):
        device, hardware = f"cuda:{i}", torch.cuda.get_device_name(i)
        yield on(device, hardware, "eager")
        # Where compiled calls fall back, this warns with the reason.
        if not isinstance(dispatch._target(TORCH, True, torch.device(device)), Eager):
            yield on(device, hardware, "triton")
    if torch.backends.mps.is_available():
        yield on("mps", "Metal", "eager", with_float64=None)


def _jax(accelerators: bool) -> Iterator[Backend]:
    import jax

    from samebits.targets.xla import ffi

    def without_native_call(function: Callable[[Tree], Tree]) -> Callable[[Tree], Tree]:
        """Run through `jax.export`, which makes even a CPU take the xla target."""
        programs: dict[Any, Callable[[Tree], Tree]] = {}

        def run(x: Tree) -> Tree:
            if (structure := jax.tree.structure(x)) not in programs:
                programs[structure] = jax.export.export(jax.jit(function))(x).call
            return programs[structure](x)

        return run

    def on(device: Any, target: str, transform: Any) -> Backend:
        name, hardware = f"{device.platform}:{device.id}", device.device_kind
        if device.platform == "cpu":
            name, hardware = "cpu", host().cpu
        put = functools.partial(jax.device_put, device=device)
        return Backend(
            "JAX", jax.__version__, name, hardware, target, put, transform, jax.enable_x64
        )

    try:
        devices = jax.local_devices()
    except AssertionError:  # All that JAX says when it is told to use a GPU and sees none.
        platforms = jax.config.values["jax_platforms"]
        raise RuntimeError(f"there is no device for JAX_PLATFORMS={platforms}") from None
    try:
        cpus = jax.local_devices(backend="cpu")
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        cpus = []
    for cpu in cpus[:1]:
        yield on(cpu, "eager", lambda function: function)
        if ffi.works():
            yield on(cpu, "llvm", jax.jit)
        yield on(cpu, "xla", without_native_call)
    for device in devices:
        if accelerators and device.platform != "cpu":
            yield from (on(device, "eager", lambda function: function), on(device, "xla", jax.jit))
