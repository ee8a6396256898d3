"""What a formula takes, and how a call's arguments are sorted into arrays, flags and numbers."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from samebits.arrays import arguments

Flags: TypeAlias = tuple[tuple[str, Any], ...]
"""Each keyword with its value, or with NUMBER. A static number is held as JSON text in a tuple,
since 1, 1.0 and True would be equal as cache keys."""
NUMBER = ()
"""Stands for a number that is an operand."""
_REQUIRED = inspect.Parameter.empty
_COMMON = {"dtype": None, "compiled": True}


class Signature(NamedTuple):
    """All that a trace depends on, as constants that a compiled graph can hold."""

    arrays: tuple[tuple[str, str, bool], ...]
    """For each array that is given: its name, its dtype, and whether it has one value per row."""
    flags: Flags
    dtype: str | tuple[str, ...]

    def constants(self) -> dict[str, Any]:
        """The keywords that the formula gets as they are."""
        return {k: _revived(*x) if type(x) is tuple else x for k, x in self.flags if x != NUMBER}


def _revived(text: str) -> Any:
    return tuple(value) if isinstance(value := json.loads(text), list) else value


class Parameters:
    """The parameters of a formula, which must be arrays and then keyword-only options."""

    def __init__(self, formula: Callable[..., Any], static: Collection[str]) -> None:
        if not inspect.isfunction(formula):
            raise TypeError(f"A formula must be a Python function, got {formula!r}. Use def.")
        own = list(inspect.signature(formula).parameters.values())
        self._name, self.static = formula.__name__, frozenset(static)
        self._require_plain(own)
        self.arrays = {p.name: p.default for p in own if p.kind is not p.KEYWORD_ONLY}
        self.options = {p.name: p.default for p in own if p.kind is p.KEYWORD_ONLY}
        self._fewest = sum(default is not None for default in self.arrays.values())
        self.require_options(self.static)
        common = [inspect.Parameter(k, own[0].KEYWORD_ONLY, default=x) for k, x in _COMMON.items()]
        self.public = inspect.Signature([p.replace(annotation=p.empty) for p in own] + common)

    def _require_plain(self, own: list[inspect.Parameter]) -> None:
        for p in own:
            if p.name in _COMMON:
                raise TypeError(
                    f"{self._name} takes {p.name!r}, which every function reserves. Rename it."
                )
            if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
                raise TypeError(f"{self._name} takes {p}. Name each of its arguments.")
            if p.kind is not p.KEYWORD_ONLY and p.default is not None and p.default is not p.empty:
                raise TypeError(
                    f"{self._name} takes {p} by position, where arrays go. Put it after a `*`."
                )
        if not own or own[0].kind is own[0].KEYWORD_ONLY or own[0].default is None:
            raise TypeError(f"{self._name} must take an array first, without a default.")

    def require_options(self, names: Collection[str]) -> None:
        """Raise TypeError unless these are keyword-only arguments."""
        for name in set(names) - self.options.keys():
            raise TypeError(f"{self._name} has no keyword-only argument {name!r}.")

    def bind(
        self, arrays: Sequence[Any], options: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Flags, list[Any]]:
        """The arrays that are given, the flags, and the numbers."""
        if not (
            self._fewest <= len(arrays) <= len(self.arrays)
            and options.keys() <= self.options.keys()
        ):
            self._require_fit(arrays, options)
        if len(arrays) < len(self.arrays):
            arrays = [*arrays, *map(options.get, list(self.arrays)[len(arrays) :])]
        pairs = zip(self.arrays.items(), arrays, strict=True)
        given = {name: x for (name, default), x in pairs if x is not None or default is not None}
        flags, numbers = [], []
        for name, default in self.options.items():
            value = options.get(name, default)
            if value is _REQUIRED:
                raise TypeError(f"{self._name}{self.public} is missing the keyword {name!r}.")
            if value is None and (default is None or default is _REQUIRED):
                pass
            elif isinstance(default, bool):
                value = arguments.flag(name, value)
            elif name in self.static or isinstance(default, str):
                value = _constant(name, value, default)
            elif default is not _REQUIRED or not isinstance(value, bool | str):
                numbers.append(value)
                value = NUMBER
            flags.append((name, value))
        return given, tuple(flags), numbers

    def _require_fit(self, arrays: Sequence[Any], options: Mapping[str, Any]) -> None:
        try:
            self.public.bind(*arrays, **options)
        except TypeError as error:
            raise TypeError(f"{self._name}{self.public}: {error}.") from None


def _constant(name: str, value: Any, default: Any) -> Any:
    if type(value) is str:
        return value
    if type(value) is tuple and all(type(x) is int for x in value):
        return (json.dumps(value),)
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, str if isinstance(default, str) else int | float | str | None):
        kind = "string" if isinstance(default, str) else "Python number or a string"
        raise TypeError(f"{name} must be a {kind}, got {value!r}.")
    return (str(value) if type(value) is int else json.dumps(value),)
