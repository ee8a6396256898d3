"""`where` as a user's formula has it, which knows the dtype that the formula computes in."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

from samebits.graph import value
from samebits.graph.value import Operand, Value, const

_dtype: contextvars.ContextVar[str | None] = contextvars.ContextVar("dtype", default=None)


@contextlib.contextmanager
def computing_in(dtype: str) -> Iterator[None]:
    """Within this context, a choice between two Python numbers has this dtype."""
    token = _dtype.set(dtype)
    try:
        yield
    finally:
        _dtype.reset(token)


def where(condition: Value | bool, if_true: Operand, if_false: Operand) -> Value:
    """`if_true` where `condition` holds, else `if_false`. Both are always computed."""
    if (dtype := _dtype.get()) and not (isinstance(if_true, Value) or isinstance(if_false, Value)):
        if_true = const(if_true, dtype)
    return value.where(condition, if_true, if_false)
