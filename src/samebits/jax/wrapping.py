"""From a function of anything to one of arrays, which is then traced."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import Primitive

from samebits.jax.widths import call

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
        allow: Primitives to let through unchecked, by the names that a refusal gives.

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
    names = frozenset(map(_name, [allow] if isinstance(allow, str | Primitive) else allow))
    owner = function.__self__ if inspect.ismethod(function) else function

    @functools.wraps(function, updated=())
    def wrapper(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Any:
        if not _holds_objects((owner, args, kwargs)):
            return call(lambda given: function(*given[0], **given[1]), (args, kwargs), names)
        if not _holds_objects(owner):
            return _call_on_objects(lambda a, k: function(*a, **k), (args, kwargs), names)
        method = function.__func__ if inspect.ismethod(function) else type(function).__call__
        return _call_on_objects(lambda a, k: method(*a, **k), ((owner, *args), kwargs), names)

    return wrapper


def _name(entry: Any) -> str:
    if not isinstance(entry, str | Primitive):
        raise TypeError(f"allow takes names such as 'eigh', as a refusal gives, not {entry!r}.")
    return str(entry)


def _holds_objects(tree: Any) -> bool:
    """Whether a tree has objects of Flax NNX, which a function may change."""
    if not (nnx := sys.modules.get("flax.nnx")):
        return False

    def is_object(x: Any) -> bool:
        return isinstance(x, nnx.Pytree | nnx.Variable)

    return any(map(is_object, jax.tree.leaves(tree, is_object)))


def _call_on_objects(function: Callable[..., Any], given: Any, allow: frozenset[str]) -> Any:
    from flax.nnx.transforms.general import merge_inputs, split_inputs

    pure = merge_inputs(function, ctxtag=__name__)
    return split_inputs(lambda *x: call(lambda x: pure(*x), x, allow), ctxtag=__name__)(*given)
