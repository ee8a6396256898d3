"""What runs generated kernels on a device."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from samebits.targets.triton.source import Source
from samebits.targets.triton.stages import word_writer

_FEW, _MANY = 16, 128
"""How many words the small and the large upload kernel take, by value, in one launch."""
_KERNELS = 512
"""How many kernels a device keeps for later. Triton may unload one that nothing refers to."""
_captured: set[Any] = set()
"""The kernels that a CUDA graph may launch. Nothing tells when a graph is gone, so they stay."""


class Driver(abc.ABC):
    """Queues work on a device, and never waits for it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abc.abstractmethod
    def current(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which the other methods, and the launchers, are called."""

    @abc.abstractmethod
    def launcher(self, source: Source, programs: int) -> Callable[..., None]:
        """A function that takes a kernel's parameters and launches it."""

    @functools.cached_property
    def _writers(self) -> dict[int, Callable[..., None]]:
        return {width: self.launcher(word_writer(width), 1) for width in (_FEW, _MANY)}

    def room(self, words: int) -> int:
        """How many words `upload` may write when it is given so many."""
        return -words % _width(words) + words

    def upload(self, words: np.ndarray[Any, Any], memory: torch.Tensor) -> None:
        """Write words to the start of some memory, as the parameters of kernels.

        A CUDA graph keeps parameters by value, so its replays read nothing from the host.
        """
        width, address = _width(len(words)), memory.data_ptr()
        write = self._writers[width]
        padded = words.tolist() + [0] * (-len(words) % width)
        for first in range(0, len(words), width):
            write(address + 8 * first, *padded[first : first + width])


def _width(words: int) -> int:
    return _FEW if words <= _FEW else _MANY


class Cuda(Driver):
    """Launches on torch's current stream of a GPU."""

    def __init__(self, device: torch.device) -> None:
        from samebits.targets.triton.compiler import compile_for

        super().__init__(device)
        major, minor = torch.cuda.get_device_capability(device)
        self._compile = functools.lru_cache(_KERNELS)(lambda x: compile_for(x, 10 * major + minor))

    def current(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    def launcher(self, source: Source, programs: int) -> Callable[..., None]:
        kernel = self._compile(source)
        run = kernel[programs, 1, 1]

        def launch(*words: int) -> None:
            if torch.cuda.is_current_stream_capturing():
                _captured.add(kernel)
            run(*words)

        return launch

    def upload(self, words: np.ndarray[Any, Any], memory: torch.Tensor) -> None:
        if len(words) <= _MANY or torch.cuda.is_current_stream_capturing():
            super().upload(words, memory)
        else:  # torch does not reuse the pinned block before the copy has run.
            memory[: len(words)].copy_(torch.from_numpy(words).pin_memory(), non_blocking=True)

    def warm_up(self) -> None:
        """Load the upload kernels now, as their first use may be in a CUDA graph's capture."""
        with self.current():
            _ = self._writers
