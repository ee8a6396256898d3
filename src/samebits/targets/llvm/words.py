"""Arithmetic on 64-bit words with Python's operators, for code that is mostly bookkeeping."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from samebits.targets.llvm.ir import Cell, Local, Routine, literal

_Record = TypeVar("_Record")


def _operator(instruction: str) -> Callable[[Word, Word | int], Word]:
    return lambda a, b: Word(
        a.f, a.f.op(instruction, a.local, b if isinstance(b, int) else b.local)
    )


class Word:
    """An integer or an address in a function. A quotient's operands must not be negative."""

    def __init__(self, f: Routine, value: Local | int) -> None:
        self.f, self.local = f, literal(value) if isinstance(value, int) else value
        if self.local.element == "ptr":
            self.local = f.cast("ptrtoint", self.local, "i64")

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __lt__, __gt__, equals = _operator("icmp slt"), _operator("icmp sgt"), _operator("icmp eq")
    __and__, __or__ = _operator("and"), _operator("or")

    def at_most(self, other: Word | int) -> Word:
        """The smaller of two."""
        return (self < other).choose(self, other)

    def choose(self, if_true: Word | int, if_false: Word | int) -> Word:
        """`if_true` where this comparison holds, else `if_false`."""
        return Word(self.f, self.f.select(self.local, local_of(if_true), local_of(if_false)))

    @property
    def pointer(self) -> Local:
        """This address, for a load or a store."""
        return self.f.cast("inttoptr", self.local, "ptr")

    def __getitem__(self, index: Word | int) -> Word:
        return Word(self.f, self.f.load((self + index * 8).pointer, "i64"))

    def __setitem__(self, index: Word | int, value: Word) -> None:
        self.f.store(value.local, (self + index * 8).pointer)

    def __call__(self, *arguments: Word | int) -> None:
        """Call the function at this address."""
        call(self.f, self.pointer.name, *arguments)

    def record(self, kind: type[_Record]) -> _Record:
        """The words at this address, as the fields of a named tuple."""
        return kind(*(self[i] for i in range(len(kind._fields))))  # type: ignore[attr-defined]


def local_of(x: Word | int) -> Local:
    """A word or a constant as an operand."""
    return literal(x) if isinstance(x, int) else x.local


def call(f: Routine, callee: str, *arguments: Word | int) -> None:
    """Call a function that takes words."""
    f.do(f"call void {callee}({', '.join(str(local_of(x)) for x in arguments)})")


class Procedure(Routine):
    """A function that takes words."""

    def __init__(self, name: str, parameters: str, *, internal: bool = False) -> None:
        super().__init__(name, dict.fromkeys(parameters.split(), "i64"), internal=internal)
        self.words = [Word(self, x) for x in self.parameters]

    @contextlib.contextmanager
    def spans(self, count: Word, size: Word | int) -> Iterator[tuple[Word, Word]]:
        """Code for each span of at most `size` that `count` is cut into: its start and length."""
        with self.loop(literal(0), count.local, size if isinstance(size, int) else size.local) as i:
            yield Word(self, i), (count - Word(self, i)).at_most(size)

    @contextlib.contextmanager
    def each(self, begin: Word | int, end: Word) -> Iterator[Word]:
        """Code for each number from `begin` up to `end`."""
        with self.loop(local_of(begin), end.local) as i:
            yield Word(self, i)

    @contextlib.contextmanager
    def until(self, cell: Cell, end: Word | int) -> Iterator[Word]:
        """A loop that yields a cell's value while it is below `end`. The body advances it."""
        label = f"until{next(self._counter)}"
        self.do(f"br label %{label}\n{label}:")
        current = Word(self, cell.get())
        self.do(
            f"br {(current < end).local}, label %{label}.body, label %{label}.end\n{label}.body:"
        )
        yield current
        self.do(f"br label %{label}\n{label}.end:")

    def provided(self, condition: Word) -> contextlib.AbstractContextManager[Any]:
        """Code that runs only if a comparison holds."""
        return self.when(condition.local)
