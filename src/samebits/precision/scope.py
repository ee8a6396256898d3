"""Autocast scopes: the dtype in which variables read, for one thread."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from samebits.arrays import dtypes
from samebits.arrays.library import under_dynamo
from samebits.arrays.modules import imported
from samebits.precision.names import dtype_name

ABSENT, OFF = "", "off"

_thread = threading.local()  # Dynamo cannot trace a ContextVar.
_contexts: dict[str, Any] = {}


def current() -> str:
    """The dtype of the innermost scope, `OFF` if it casts nothing, or `ABSENT`."""
    return getattr(_thread, "dtype", ABSENT)


class autocast(contextlib.ContextDecorator):
    """A scope in which every floating `Variable` reads in one dtype. Its storage stays as it is.

    Scopes nest, and end on an exception. Each belongs to its thread, so it must not span an
    `await`. `jax.jit` and `torch.compile` trace again when they are called in another scope.

    Args:
        dtype: A floating dtype, or None to turn casting off.

    Example:
        >>> import numpy as np, samebits as sb
        >>> w = sb.Variable(np.float32([1.0001]))
        >>> with sb.autocast("float16"):
        ...     w.value
        array([1.], dtype=float16)
    """

    def __init__(self, dtype: Any) -> None:
        self._dtype = OFF if dtype is None else dtype_name("dtype", dtype)
        if dtype is not None and self._dtype not in dtypes.FLOATS:
            raise ValueError(
                f"autocast takes one of {', '.join(dtypes.FLOATS)}, got {self._dtype}. To turn "
                "casting off, pass None."
            )

    def __enter__(self) -> None:
        key = None
        if not under_dynamo() and imported("jax"):
            key = _jax_context()(self._dtype)
            key.__enter__()
        _thread.outer = current(), key, getattr(_thread, "outer", None)
        _thread.dtype = self._dtype

    def __exit__(self, *error: object) -> None:
        _thread.dtype, key, _thread.outer = _thread.outer
        if key is not None:
            key.__exit__(None, None, None)


def _jax_context() -> Any:
    """A JAX user context, which puts the scope's dtype into the cache key of `jax.jit`."""
    return _contexts.get("jax") or _contexts.setdefault(
        "jax", imported("jax").make_user_context(ABSENT)
    )


def require_known_to_jax() -> None:
    """Raise if the scope is not in JAX's cache key, so that JAX could reuse another's trace."""
    if _jax_context().value != current():
        raise RuntimeError(
            "JAX was imported inside an autocast scope, so its caches know nothing of the scope. "
            "Import it before."
        )
