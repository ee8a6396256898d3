"""Caches that stay small, and that a forked child can go on using."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_ENTRIES, _ARRAYS = 4096, 1 << 17


class ByArrays(dict[Hashable, T]):
    """A cache bounded by its entries and by the arrays that they describe. Emptied when full."""

    _total = _largest = 0

    def keep(self, key: Hashable, value: T, arrays: int) -> T:
        """Store and return the value for a call of `arrays` arrays. A few always fit."""
        self._largest = max(self._largest, arrays)
        if len(self) >= _ENTRIES or self._total + arrays > max(_ARRAYS, 8 * self._largest):
            self.clear()
            self._total, self._largest = 0, arrays
        self._total += arrays
        self[key] = value
        return value


class cached_property(Generic[T]):
    """`functools.cached_property` without Python 3.11's lock, which a fork can leave held."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))  # type: ignore[no-any-return]
