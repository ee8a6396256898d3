"""Runs the triton target without a GPU: Triton's interpreter takes the kernels, on CPU tensors."""

from __future__ import annotations

import contextlib
import inspect
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import GridExecutor, TensorHandle

from samebits.targets import dispatch
from samebits.targets.triton.compiler import function_of
from samebits.targets.triton.driver import Driver
from samebits.targets.triton.source import Source
from samebits.targets.triton.target import Triton

_lock = threading.RLock()  # The interpreter patches `triton.language` while a kernel runs.


class Interpreted(Driver):
    """Runs the programs of a launch one after another, in NumPy."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with _lock, np.errstate(all="ignore"):
            yield

    def launcher(self, source: Source, programs: int) -> Callable[..., None]:
        function = function_of(source, times=operator.mul, range=_range)
        # Triton's `InterpretedFunction` would keep every function for good.
        run = GridExecutor(function, inspect.getfullargspec(function).args, (programs,))
        return lambda *words: run(*map(_int64, words))


def _range(*bounds: Any) -> range:
    """Triton 3.6 would call `int` on an array of one element, which NumPy 2.4 refuses."""
    return range(*(x.handle.data.item() if isinstance(x, tl.tensor) else x for x in bounds))


def _int64(word: int) -> Any:
    """Left to itself, the interpreter would take a small number for an int32."""
    return tl.tensor(TensorHandle(np.array([word], np.int64), tl.int64), tl.int64)


_TARGET = Triton(Interpreted())


def interpreted() -> contextlib.AbstractContextManager[None]:
    """Within this context, compiled calls on torch's CPU tensors go through the triton target."""
    return dispatch.diverted(_TARGET)
