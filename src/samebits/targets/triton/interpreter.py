"""Runs the triton target without a GPU: Triton's interpreter takes the kernels, on CPU tensors."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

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
        run = _interpreted(source)[(programs,)]
        return lambda *words: run(*map(_int64, words))


@functools.cache
def _interpreted(source: Source) -> Any:
    return InterpretedFunction(function_of(source))


def _int64(word: int) -> Any:
    """Left to itself, the interpreter would take a small number for an int32."""
    return tl.tensor(TensorHandle(np.array([word], np.int64), tl.int64), tl.int64)


_TARGET = Triton(Interpreted())


def interpreted() -> contextlib.AbstractContextManager[None]:
    """Within this context, compiled calls on torch's CPU tensors go through the triton target."""
    return dispatch.diverted(_TARGET)
