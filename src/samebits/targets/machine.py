"""The CPU that code is generated for, and the step from LLVM's text to callable code."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import importlib.resources
import os
from typing import Any

import llvmlite.binding as llvm

# llvmlite takes this lock in every call, so a child must not inherit it from another thread.
_lock = llvm.ffi.lib._lock._lock
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@dataclasses.dataclass(frozen=True)
class Machine:
    """A CPU, as LLVM names it."""

    triple: str
    cpu: str
    features: str = ""
    hardware_flush: bool = False
    """Whether to use x86's flush-to-zero modes. Other CPUs' differ at the smallest normal."""

    def has(self, feature: str) -> bool:
        """Whether the CPU has a feature, such as "avx2"."""
        return f"+{feature}" in self.features.split(",")

    @property
    def lanes(self) -> int:
        """How many float32 values fill a vector register."""
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4

    @property
    def is_arm(self) -> bool:
        """Whether it is a 64-bit ARM."""
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 32 if self.has("avx512f") or self.is_arm else 16

    @property
    def native(self) -> tuple[str, ...]:
        """The composites for which the CPU has an instruction."""
        converts = self.has("f16c") or self.is_arm
        return ("from_float16", "to_float16") if converts else ()

    def assembly(self, source: str) -> str:
        """What `compile` would make of `source`, for reading."""
        with _lock:
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
            module, machine = self._optimize(source)
            return str(machine.emit_assembly(module))

    def compile(self, source: str) -> Code:
        """Compile a module of LLVM's text form."""
        with _lock:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            engine = llvm.create_mcjit_compiler(*self._optimize(source))
            engine.finalize_object()
        return Code(engine)

    def _optimize(self, source: str) -> tuple[Any, Any]:
        target = llvm.Target.from_triple(self.triple)
        machine = target.create_target_machine(self.cpu, self.features, opt=2, jit=True)
        width = 32 * self.lanes
        attributes = (
            f'attributes #0 = {{ nounwind "prefer-vector-width"="{width}" '
            f'"min-legal-vector-width"="{width}" }}'
        )
        # A context of its own lets the module's types and constants be freed with it.
        module = llvm.parse_assembly(f"{source}\n{attributes}", llvm.create_context())
        module.triple, module.data_layout = self.triple, str(machine.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        builder = llvm.create_pass_builder(machine, tuning)
        builder.getModulePassManager().run(module, builder)
        return module, machine


class Code:
    """Compiled functions. They can be called for as long as this object lives."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def address(self, name: str) -> int:
        """The address of a function."""
        return int(self._engine.get_function_address(name))


def shipped(path: str) -> str:
    """The text of a module that ships with the targets."""
    return importlib.resources.files(__package__).joinpath(path).read_text(encoding="utf-8")


def expose_python(*names: str) -> None:
    """Let compiled code call these functions of CPython's C interface."""
    for name in names:
        llvm.add_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)


@functools.cache
def host() -> Machine:
    """The CPU that this process runs on."""
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name implies them.
        features = ""
    return Machine(triple, llvm.get_host_cpu_name(), features, triple.startswith("x86_64"))
