"""Caches that stay small, and that a forked child can go on using."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_ENTRIES, _ARRAYS = 4096, 1 << 17


class ByArrays(dict[Hashable, T]):
    """A cache whose entries grow with the number of arrays in a call. When full it starts anew."""

    _total = _largest = 0

    def keep(self, key: Hashable, value: T, arrays: int) -> T:
        """Store a value, and return it. There is always room for a few calls, however large."""
        self._largest = max(self._largest, arrays)
        if len(self) >= _ENTRIES or self._total + arrays > max(_ARRAYS, 8 * self._largest):
            self.clear()
            self._total, self._largest = 0, arrays
        self._total += arrays
        self[key] = value
        return value


class cached_property(Generic[T]):
    """As that of functools, which in Python 3.11 has a lock that a fork can leave taken."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))  # type: ignore[no-any-return]
