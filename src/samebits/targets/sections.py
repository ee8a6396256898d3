"""Cuts a program into smaller ones that run in turn, and puts small ones into a larger."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from samebits.targets.kinds import Product
from samebits.targets.program import Launch, Program, Spec

Work: TypeAlias = tuple[Launch | Product, int]
"""A launch, and one of its leaves."""


class Section(NamedTuple):
    """A part of a program. It takes the same numbers."""

    program: Program
    registers: list[int]
    """For each of its registers that is an array, the register of the whole program."""


def sections(program: Program, limit: int, most_recycled: float) -> Iterator[Section]:
    """Sections of about `limit` arrays each. Temporaries are arguments, so that they carry over.

    A section also ends once its `recycled` results have `most_recycled` elements.
    """
    work: list[Work] = []
    used: set[int] = set()
    for launch in _launches(program):
        for leaf in range(len(launch.ranks) if isinstance(launch, Launch) else 1):
            recycled = sum(program.specs[r].size for r in program.recycled.keys() & used)
            if len(used) >= limit or recycled >= most_recycled:
                yield section(program, work)
                work, used = [], set()
            work.append((launch, leaf))
            used.update(_registers(launch, leaf))
    yield section(program, work)


def section(whole: Program, work: Sequence[Work]) -> Section:
    """The section that runs some launches, each on some of its leaves."""
    numbers = {*whole.numbers.values(), *whole.constants.values()}
    used = dict.fromkeys(r for launch, leaf in work for r in _registers(launch, leaf))
    written = {r for launch, leaf in work for r in launch.written(leaf)}
    new = [r for r in used if r in written and r in whole.tags]
    arguments = [r for r in used if r not in numbers and r not in new]

    program, local = _on(whole, arguments)
    local |= {r: program.result(whole.specs[r], like=0, tag=r) for r in new}
    local |= {register: program.number(*key) for key, register in whole.numbers.items()}
    local |= {register: program.constant(*key) for key, register in whole.constants.items()}
    program.recycled = {local[r]: local[x] for r in new if (x := whole.recycled.get(r)) in used}
    for _, items in itertools.groupby(work, key=lambda item: id(item[0])):
        (launch, *_), leaves = zip(*items, strict=True)
        program.add(launch.renumbered(local, leaves))
    return Section(program, arguments + new)


def apart(whole: Program, launches: Sequence[Launch | Product]) -> Section:
    """The section for some launches of one leaf each. Even its numbers become arguments."""
    used = list(dict.fromkeys(r for launch in launches for r in _registers(launch, 0)))
    program, local = _on(whole, used)
    for launch in launches:
        program.add(launch.renumbered(local, [0]))
    return Section(program, used)


def _on(whole: Program, registers: Sequence[int]) -> tuple[Program, dict[int, int]]:
    """An empty program whose arguments are some registers of `whole`, and their new numbers."""
    program = Program([whole.specs[register] for register in registers])
    program.has_parts = whole.has_parts
    return program, {register: i for i, register in enumerate(registers)}


class Includer:
    """Adds the launches of small programs to a large one. They reuse each other's scratches."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._idle: dict[Spec, list[int]] = collections.defaultdict(list)

    def include(self, part: Program, arguments: Sequence[int]) -> None:
        """Run `part`, which has no numbers and no new results, on some registers."""
        program, launches = self._program, _launches(part)
        own, program.has_parts = dict(enumerate(arguments)), True
        own |= {register: program.constant(*key) for key, register in part.constants.items()}
        last_user = {r: launch for launch in launches for r in _registers(launch, 0)}
        for launch in launches:
            used = dict.fromkeys(_registers(launch, 0))
            own |= {r: self._scratch(part.specs[r]) for r in used if r not in own}
            program.add(launch.renumbered(own, [0]))
            for register in used:
                if register in part.scratches and last_user[register] is launch:
                    self._idle[part.specs[register]].append(own[register])

    def _scratch(self, spec: Spec) -> int:
        if self._idle[spec]:
            return self._idle[spec].pop()
        return self._program.scratch(spec.dtype, dict(enumerate(spec.shape))).register


def _launches(program: Program) -> list[Launch | Product]:
    """A step's launches, which are all kernels or products."""
    found = [x for x in program.launches if isinstance(x, Launch | Product)]
    assert len(found) == len(program.launches)
    return found


def _registers(launch: Launch | Product, leaf: int) -> list[int]:
    return launch.registers(leaf) + ([] if launch.needed is None else [launch.needed])
