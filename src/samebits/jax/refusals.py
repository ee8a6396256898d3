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
    """Its message is the case, in words that follow the primitive's name."""

    def __init__(self, case: str) -> None:
        super().__init__(case)
        self.equations: list[Equation] = []
        """The one that was refused, and then those that led to it."""

    def refusal(self) -> NotImplementedError:
        """What the user gets."""
        name = self.equations[0].primitive.name
        frames = [
            x for eqn in self.equations for x in getattr(eqn.source_info.traceback, "frames", ())
        ]
        places = [(x.file_name, x.line_num) for x in frames if not x.file_name.startswith(_BETWEEN)]
        return cannot(f"{name} {self}".strip(), places, f'reproducible(function, allow=["{name}"])')


@contextlib.contextmanager
def noting(eqn: Equation) -> Iterator[None]:
    """The context in which an equation is routed."""
    try:
        yield
    except Unsupported as error:
        error.equations.append(eqn)
        raise
