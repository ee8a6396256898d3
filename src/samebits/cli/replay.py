"""Takes a run's first steps again, on each library and number of threads."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import samebits as sb
from samebits.arrays.library import cores
from samebits.cli import training
from samebits.cli.backends import Backend
from samebits.cli.text import Text

_THREADS = "OMP_NUM_THREADS"


class Replay(NamedTuple):
    """A backend and a number of threads on which to repeat the steps."""

    backend: Backend
    threads: int | None
    """None where there is no choice: the operations of NumPy and XLA follow no setting."""

    @property
    def cells(self) -> tuple[str, str, str]:
        """The library, the mode and the threads, in words."""
        library = f"{self.backend.library} {self.backend.version}"
        mode = "compiled" if self.backend.compiled else "eager"
        return library, mode, str(self.threads or "its own")

    def digest(
        self, run: training.Run, text: Text, steps: int, advance: Callable[[], object]
    ) -> str:
        """The digest of the weights and the optimizer's state after `steps` steps."""
        backend = self.backend
        with _using(self.threads, backend.library) if self.threads else contextlib.nullcontext():
            take_step = backend.transform(run.stepper(backend.compiled))
            now = backend.put(run.start(training.SIZES))
            for step in range(1, steps + 1):
                now = take_step(now | {"batch": backend.put(run.batch(text, step))})
                advance()
            return sb.digest(now)


def replays(found: Iterable[Backend]) -> Iterator[Replay]:
    """Each library, eager and compiled, on one thread and on as many as there are cores.

    One thread comes first, since the thread count of our calls from JAX can rise but never fall.
    """
    for backend in found:
        if backend.target == "eager" and backend.library != "torch":
            yield Replay(backend, None)
        elif backend.target in ("eager", "llvm"):
            yield from (Replay(backend, threads) for threads in sorted({1, cores()}))


@contextlib.contextmanager
def _using(threads: int, library: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if library == "torch":
            import torch

            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        else:
            if _THREADS in os.environ:
                stack.callback(os.environ.update, {_THREADS: os.environ[_THREADS]})
            else:
                stack.callback(os.environ.pop, _THREADS)
            os.environ[_THREADS] = str(threads)
        yield
