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

from samebits.arrays.library import NUMPY
from samebits.targets import dispatch
from samebits.targets.eager_views import multiply_add
from samebits.targets.evaluator import Evaluator
from samebits.targets.triton.compiler import function_of
from samebits.targets.triton.driver import Driver
from samebits.targets.triton.source import Source
from samebits.targets.triton.target import Triton

_lock = threading.RLock()  # The interpreter patches `triton.language` while a kernel runs.
_EVALUATOR = Evaluator(NUMPY)


class Interpreted(Driver):
    """Runs the programs of a launch one after another, in NumPy."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with _lock, np.errstate(all="ignore"):
            yield

    def launcher(self, source: Source, programs: int) -> Callable[..., None]:
        function = function_of(source, times=operator.mul, fused=_fused, dot=_dot, range=_range)
        # Triton's `InterpretedFunction` would keep every function for good.
        run = GridExecutor(function, inspect.getfullargspec(function).args, (programs,))
        return lambda *words: run(*map(_int64, words))


def _fused(a: Any, b: Any, c: Any) -> Any:
    """A fused multiply-add, as the eager target builds it. Triton 3.6's would round the product."""
    sums = multiply_add(_EVALUATOR, *(x.handle.data for x in (a, b, c)))
    return tl.tensor(TensorHandle(sums, c.dtype), c.type)


def _dot(a: Any, b: Any, c: Any, *, input_precision: str) -> Any:
    """A GPU's dot of float32. The interpreter's own is NumPy's, which adds in any order.

    A product is exact in float64. Its sum is rounded to odd there, so float32 rounds it correctly.
    """
    sums = c.handle.data
    for term in a.handle.data.T[:, :, None].astype(np.float64) * b.handle.data[:, None, :]:
        near = term + sums
        share = near - term
        error = (term - (near - share)) + (sums - share)
        bits = near.view(np.int64)
        odd = (bits - (np.signbit(error) != np.signbit(near))) | 1
        sums = np.where(abs(error) > 0, odd, bits).view(np.float64).astype(np.float32)
    return tl.tensor(TensorHandle(sums, c.dtype), c.type)


def _range(*bounds: Any) -> range:
    """`range` for kernels. Triton 3.6's calls `int` on a 1-D array, which NumPy 2.4 refuses."""
    return range(*(x.handle.data.item() if isinstance(x, tl.tensor) else x for x in bounds))


def _int64(word: int) -> Any:
    """Left to itself, the interpreter would take a small number for an int32."""
    return tl.tensor(TensorHandle(np.array([word], np.int64), tl.int64), tl.int64)


_TARGET = Triton(Interpreted())


def interpreted() -> contextlib.AbstractContextManager[None]:
    """Within this context, compiled calls on torch's CPU tensors go through the triton target."""
    return dispatch.diverted(_TARGET)
