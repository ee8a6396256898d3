"""Lets the processes of one test run share native code, so that LLVM compiles each module once."""

import fcntl
import hashlib
import os
import pathlib
from unittest import mock

import llvmlite.binding as llvm

from samebits.targets import machine

VARIABLE = "SAMEBITS_TEST_KERNELS"
"""Names the folder, which lasts for one run."""
PRELUDE = f"import runpy; runpy.run_path({__file__!r})['install']()"
"""The line with which a script takes part."""

_compile, _create = machine.Machine.compile, llvm.create_mcjit_compiler


def install():
    """From now on, a machine compiles only source that it has not been given in any process."""
    folder = pathlib.Path(os.environ[VARIABLE])

    def compile_once(self, source):
        path = folder / hashlib.sha256(f"{self}{source}".encode()).hexdigest()
        with machine._lock, open(path.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return _load(self, path) if path.exists() else _compile_into(self, source, path)

    machine.Machine.compile = compile_once


def _compile_into(cpu, source, path):
    objects = []

    def create(*arguments):
        engine = _create(*arguments)
        engine.set_object_cache(lambda module, code: objects.append(code))
        return engine

    with mock.patch.object(llvm, "create_mcjit_compiler", create):
        code = _compile(cpu, source)
    partial = path.with_suffix(".partial")
    partial.write_bytes(objects.pop())
    partial.replace(path)
    return code


def _load(cpu, path):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(cpu.triple).create_target_machine(jit=True)
    engine = _create(llvm.parse_assembly(""), target)
    engine.add_object_file(str(path))
    engine.finalize_object()
    return machine.Code(engine)
