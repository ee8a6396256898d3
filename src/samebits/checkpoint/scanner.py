"""Reads JSON from a file a member at a time, so that the caller can check each before the next.

`json.loads` builds everything first, and a text such as "[[],[],...]" takes 25 times its length
in memory.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from samebits.checkpoint.flaws import FileFlaw, corrupted

MAX_PARTS = 1 << 16
"""The most strings, commas and stretches between them in a value that is read whole."""

_PARTS = re.compile(rf'(?:[^",]++|,|"(?:[^"\\]++|\\.)*+"?){{0,{MAX_PARTS}}}+', re.DOTALL)
_SPACE = re.compile(r"[ \t\n\r]*")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")


class Scanner:
    """A position in a JSON text, in whose objects no key may repeat."""

    def __init__(self, text: str | bytes, label: str) -> None:
        # UTF-8 is decoded value by value, since one emoji makes a whole str four times as large.
        self._is_encoded = isinstance(text, bytes) and not text.isascii()
        self._text = text if isinstance(text, str) else text.decode("latin-1")
        self._at, self._label = 0, label

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        self._at = self._end_of(_SPACE, len(self._text))
        return self._text[self._at : self._at + 1]

    def members(self) -> Iterator[str]:
        """The keys of an object. After each, the caller reads its value."""
        seen: set[str] = set()
        for _ in self._each("{", "}"):
            if self.peek() != '"':
                raise self._invalid("Expecting a key")
            if (key := self.value()) in seen:
                raise _repeated(key)
            seen.add(key)
            self._take(":")
            yield key

    def items(self) -> Iterator[Any]:
        """The values in a list."""
        return (self.value() for _ in self._each("[", "]"))

    def value(self) -> Any:
        """A string of any length, or any value of up to `MAX_PARTS` parts."""
        is_string, start = self.peek() == '"', self._at
        try:
            value, end = _decode(self._text, start) if is_string else self._bounded()
            if self._is_encoded and _NOT_ASCII.search(self._text, start, end):
                value, _ = _decode(self._text[start:end].encode("latin-1").decode())
        except (ValueError, RecursionError) as error:
            raise self._invalid(getattr(error, "msg", str(error))) from None
        self._at = end
        return value

    def finish(self) -> None:
        """Raise unless only spaces are left."""
        if self.peek():
            raise self._invalid("Extra data")

    def _bounded(self) -> tuple[Any, int]:
        """A value and its end, from the first of ever longer slices that holds it whole."""
        size = 128
        while True:
            end = self._end_of(_PARTS, self._at + size)
            try:
                value, length = _decode(self._text[self._at : end])
                return value, self._at + length
            except json.JSONDecodeError as error:
                if self._at + size >= len(self._text):
                    if self._at + error.pos == end < len(self._text):
                        problem = f"has a value of more than {MAX_PARTS:,} parts"
                        raise corrupted(f"{self._label} {problem}") from None
                    raise
            size *= 4

    def _each(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self._at += 1
                yield
        self._take(closing)

    def _take(self, character: str) -> None:
        if self.peek() != character:
            raise self._invalid(f"Expecting {character!r}")
        self._at += 1

    def _end_of(self, pattern: re.Pattern[str], limit: int) -> int:
        match = pattern.match(self._text, self._at, limit)
        assert match is not None  # Both patterns match the empty string.
        return match.end()

    def _invalid(self, problem: str) -> FileFlaw:
        return corrupted(f"{self._label} is not valid JSON from position {self._at:,} ({problem})")


def _repeated(key: str) -> FileFlaw:
    return corrupted(f"its header names {key!r} twice")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise _repeated(key)
        result[key] = value
    return result


_decode = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode
