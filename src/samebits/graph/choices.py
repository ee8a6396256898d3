"""The public `where`, `maximum` and `minimum`.

In a function, unlike in a rule, `where` gives two Python numbers the compute dtype, and a tie of
`maximum` or `minimum` splits the gradient.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

from samebits.graph import value
from samebits.graph.value import Operand, Value, composite, const, lift

_dtype: contextvars.ContextVar[str | None] = contextvars.ContextVar("dtype", default=None)


@contextlib.contextmanager
def computing_in(dtype: str) -> Iterator[None]:
    """The context in which a function is traced. `where` of two Python numbers has this dtype."""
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


@composite(lambda library, chosen, a, b: chosen, lambda y, chosen, a, b: [None, 0.5, 0.5])
def _shared(chosen: Value, a: Value, b: Value) -> Value:
    return chosen


def _fairly(chosen: Value, *operands: Operand) -> Value:
    """`chosen`, whose gradient the two operands share equally at a tie, as in torch and JAX."""
    a, b = lift(*operands)
    return value.where(a == b, _shared(chosen, a, b), chosen) if _dtype.get() else chosen


def maximum(a: Operand, b: Operand) -> Value:
    """The larger value, `b` if they are equal, and NaN if either is NaN."""
    return _fairly(value.maximum(a, b), a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller value, `b` if they are equal, and NaN if either is NaN."""
    return _fairly(value.minimum(a, b), a, b)
