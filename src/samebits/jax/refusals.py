"""The error for a primitive whose bits we cannot vouch for."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import jax

import samebits
from samebits.arrays.refusals import cannot
from samebits.jax.jaxprs import Equation

_BETWEEN = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (jax, samebits))


class Unsupported(Exception):
    """A primitive is refused. The message, such as "with pivoting", follows its name."""

    def __init__(self, case: str) -> None:
        super().__init__(case)
        self.equations: list[Equation] = []
        """The equation that was refused, and then those that contain it, innermost first."""

    def refusal(self) -> NotImplementedError:
        """The error for the user, with the lines of their code that led to the primitive."""
        name = self.equations[0].primitive.name
        frames = [
            x for eqn in self.equations for x in getattr(eqn.source_info.traceback, "frames", ())
        ]
        places = [(x.file_name, x.line_num) for x in frames if not x.file_name.startswith(_BETWEEN)]
        return cannot(f"{name} {self}".strip(), places, f'reproducible(function, allow=["{name}"])')


@contextlib.contextmanager
def noting(eqn: Equation) -> Iterator[None]:
    """A context that adds an equation to any `Unsupported` that is raised in it."""
    try:
        yield
    except Unsupported as error:
        error.equations.append(eqn)
        raise
