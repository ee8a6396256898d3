"""Loads the native runtime, and keeps its pool of worker threads."""

from __future__ import annotations

import ctypes
import functools
import os
import threading

import numpy as np

from samebits.targets.machine import Code, Machine, expose_python, shipped

MAX_THREADS = 256

# MXCSR 0x9FC0: round to nearest, mask every exception, flush results and read subnormals as zero.
_X86_FLOAT_MODE = """
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
define internal void @leave_float_mode(i32 %mode) #0 {
  %slot = alloca i32
  store i32 %mode, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  ret void
}
define internal i32 @enter_float_mode() #0 {
  %slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %mode = load i32, ptr %slot
  call void @leave_float_mode(i32 u0x9FC0)
  ret i32 %mode
}
"""
_ANY_FLOAT_MODE = """
define internal void @leave_float_mode(i32 %mode) #0 { ret void }
define internal i32 @enter_float_mode() #0 { ret i32 0 }
"""


def runtime_source(machine: Machine) -> str:
    """The runtime's module for a machine."""
    mode = _X86_FLOAT_MODE if machine.hardware_flush else _ANY_FLOAT_MODE
    return shipped("llvm/runtime.ll") + mode


_POINTER = ctypes.c_void_p
_allocate_lock = ctypes.PYFUNCTYPE(_POINTER)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_long, _POINTER, _POINTER)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)
_keep_forever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


class Runtime:
    """The native function that runs plans, and the threads that help it.

    Workers are native threads that never enter Python. They outlive the interpreter's shutdown,
    so neither their code nor their tables are ever freed.
    """

    def __init__(self, machine: Machine) -> None:
        expose_python("PyThread_acquire_lock", "PyThread_release_lock")
        self.code: Code = machine.compile(runtime_source(machine))
        signature = ctypes.CFUNCTYPE(ctypes.c_bool, *[_POINTER] * 6, ctypes.c_int64, _POINTER)
        self.run = signature(self.code.address("run"))
        """Takes a plan, its functions, inputs, results, two lists of numbers, threads and `pool`.
        It releases the GIL."""
        self._workers = np.zeros((MAX_THREADS - 1, 4), np.uint64)
        self._pool = np.zeros(4, np.uint64)
        self.pool: int = self._pool.ctypes.data
        self._reset()
        _keep_forever(self)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Start with no workers, as a forked child does."""
        self._pool[:] = _allocate_lock(), 0, self._workers.ctypes.data, 0
        self._growing = threading.Lock()
        self._started = 0

    def reserve(self, threads: int) -> int:
        """Start workers until `threads` can work at once, with the caller. Returns how many can."""
        threads = min(threads, MAX_THREADS)
        if threads > self._started + 1:
            with self._growing:
                while threads > self._started + 1:
                    self._start_worker(self._started)
                    self._pool[1] = self._started = self._started + 1
        return threads

    def _start_worker(self, index: int) -> None:
        wake, finished = _allocate_lock(), _allocate_lock()
        for lock in (wake, finished):
            _acquire_lock(lock, 0)
        self._workers[index] = wake, finished, 0, index + 1
        if _start_thread(self.code.address("serve"), self._workers[index].ctypes.data) == -1:
            raise RuntimeError("The system refused another thread. Lower the number of threads.")


@functools.cache
def team_pool(parallel: int) -> ctypes.Array[ctypes.c_uint64]:
    """What `Runtime.run` takes as a pool, to borrow the threads of this `GOMP_parallel`."""
    return (ctypes.c_uint64 * 4)(0, 0, 0, parallel)


runtime_for = functools.cache(Runtime)
