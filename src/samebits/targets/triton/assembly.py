"""Shows what a call compiles to for a given GPU, on a machine that need not have one."""

from __future__ import annotations

import contextlib
import functools
import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from triton.compiler import make_backend

from samebits.targets import dispatch
from samebits.targets.triton.compiler import compile_for
from samebits.targets.triton.driver import Driver
from samebits.targets.triton.source import Source
from samebits.targets.triton.target import Triton

CAPABILITIES = (80, 90, 100, 120)
"""Ampere, Hopper, and Blackwell for data centres and for desktops."""


class _Recorder(Driver):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self.launched: list[Source] = []

    def current(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def launcher(self, source: Source, programs: int) -> Callable[..., None]:
        return lambda *words: self.launched.append(source)


def launches_of(call: Callable[[], object]) -> list[Source]:
    """The kernels that a call on CPU tensors would launch on a GPU.

    None of them is run, so the call's new arrays hold garbage.
    """
    recorder = _Recorder()
    with dispatch.diverted(Triton(recorder)):
        call()
    return recorder.launched


class Assembly(NamedTuple):
    """A kernel as compiled for one GPU."""

    ptx: list[str]
    """The opcode of each PTX instruction, with its modifiers."""
    machine: list[tuple[int, str]]
    """The address and text of each machine instruction."""
    fused: int
    """How many multiply-adds the machine code has, apart from those of quotients and roots."""
    registers: int
    """How many registers each thread uses."""
    spilled: int
    """Bytes of stack and local memory for each thread."""
    shared: int
    """Bytes of shared memory for each program."""

    def vector_loop(self) -> list[str]:
        """The machine instructions of the innermost loop that has a 128-bit load."""
        loops = [
            [text for at, text in self.machine if int(jump[1], 16) <= at <= end]
            for end, last in self.machine
            if (jump := re.search(r"\bBRA\b.*\b0x([0-9a-f]+)", last))
        ]
        return min((x for x in loops if any(re.search(r"LDG\S*\.128", i) for i in x)), key=len)


@functools.lru_cache(maxsize=64)
def assemble(source: Source, capability: int) -> Assembly:
    """Compile a kernel, and read the result back with the tools that Triton ships."""
    compiled = compile_for(source, capability)
    asm = compiled.asm
    usage = _dump(asm["cubin"], "-res-usage")
    used = {name: int(count) for name, count in re.findall(r"\b([A-Z]+):(\d+)", usage)}
    return Assembly(
        re.findall(r"^\s+(?:@!?%\w+\s+)?([a-z][\w.:]*)\b.*;", asm["ptx"], re.MULTILINE),
        _machine(asm["cubin"]),
        _fused(compiled),
        used["REG"],
        used["STACK"] + used["LOCAL"],
        compiled.metadata.shared,
    )


def _fused(compiled: Any) -> int:
    """Count multiply-adds. Exact quotients and roots are made of them, so replace those first."""
    ptx = re.sub(r"\bdiv\.rn\.", "max.", compiled.asm["ptx"])
    ptx = re.sub(r"\b(sqrt|rcp)\.rn\.", "abs.", ptx)
    target = compiled.metadata.target
    cubin = make_backend(target).make_cubin(ptx, {}, compiled.metadata, target.arch)
    return sum(bool(re.search(r"\b[FD]FMA", text)) for _, text in _machine(cubin))


def _machine(cubin: bytes) -> list[tuple[int, str]]:
    lines = re.findall(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", _dump(cubin, "-sass"), re.MULTILINE)
    return [(int(address, 16), text) for address, text in lines]


def _dump(cubin: bytes, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, option, file.name
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout
