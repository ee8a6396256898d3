"""`reproducible`, which wraps a function so that each call goes through our primitive."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import Primitive

from samebits.jax.objects import lifted, objects_in
from samebits.jax.primitive import Options, call

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def reproducible(
    function: Callable[_Parameters, _Result], allow: Iterable[Any] = ()
) -> Callable[_Parameters, _Result]:
    """A function like this one, whose results have the same bits on every machine and mesh.

    Each call traces `function`. Every primitive in it is let through because it is exact, or
    computed by samebits, or refused with a NotImplementedError that names it. The new function
    can be jitted, mapped, differentiated and given sharded arrays, and keeps its bits.

    Arrays among the arguments are traced, and all other leaves are passed as they are. Changes to
    the objects of Flax NNX reach the caller.

    Args:
        function: Any function that `jax.jit` could trace.
        allow: Primitives to leave to XLA where they would be refused, by the names that a refusal
            gives.

    Example:
        >>> import jax, samebits.jax
        >>> @samebits.jax.reproducible
        ... def draw(key):
        ...     return jax.nn.gelu(jax.random.normal(key, (64, 64), "float32")).sum()
        >>> print(draw(jax.random.key(0)), jax.jit(draw)(jax.random.key(0)))
        1124.4346 1124.4346
    """
    if not callable(function):
        raise TypeError(f"reproducible takes a function first, not {function!r}.")
    is_many = isinstance(allow, Iterable) and not isinstance(allow, str)
    names = frozenset(map(_name, allow if is_many else [allow]))
    owner = function.__self__ if inspect.ismethod(function) else function

    @functools.wraps(function, updated=())
    def wrapper(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Any:
        run = functools.partial(call, options=Options(names, jax.enable_x64.value))
        called: Any = function
        if objects_in(owner):  # Trace `self` as an argument, so that its changes are seen.
            called = function.__func__ if inspect.ismethod(function) else type(function).__call__
            args = (owner, *args)  # type: ignore[assignment]
        if objects_in((args, kwargs)):
            run = functools.partial(lifted, run)
        return run(lambda given: called(*given[0], **given[1]), (args, kwargs))

    return wrapper


def _name(entry: Any) -> str:
    if not isinstance(entry, str | Primitive):
        raise TypeError(f"allow takes names such as 'eigh', as a refusal gives, not {entry!r}.")
    return str(entry)
