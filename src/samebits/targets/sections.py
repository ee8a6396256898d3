"""Cuts a program of kernels into smaller ones that run in turn."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from samebits.targets.program import Launch, Program


class Section(NamedTuple):
    """A part of a program. It takes the same numbers."""

    program: Program
    registers: list[int]
    """For each of its registers that is an array, the register of the whole program."""


def sections(program: Program, limit: int) -> Iterator[Section]:
    """Sections of about `limit` arrays each. Temporaries are arguments, so that they carry over."""
    work: list[tuple[Launch, int]] = []
    used: set[int] = set()
    for launch in program.kernels:
        for leaf in range(len(launch.ranks)):
            if len(used) >= limit:
                yield section(program, work)
                work, used = [], set()
            work.append((launch, leaf))
            used.update(column[leaf] for column in launch.slots.values())
    yield section(program, work)


def section(whole: Program, work: Sequence[tuple[Launch, int]]) -> Section:
    """The section that runs some launches, each on some of its leaves."""
    numbers = set(whole.numbers.values())
    used = dict.fromkeys(column[leaf] for launch, leaf in work for column in launch.slots.values())
    written = {
        launch.slots[out.slot][leaf] for launch, leaf in work for out in launch.kernel.outputs
    }
    new = [r for r in used if r in written and r in whole.tags]
    arguments = [r for r in used if r not in numbers and r not in new]

    program = Program([whole.specs[register] for register in arguments])
    local = {register: i for i, register in enumerate(arguments)}
    local |= {r: program.result(whole.specs[r], like=0, tag=r) for r in new}
    local |= {register: program.number(*key) for key, register in whole.numbers.items()}
    program.recycled = {local[r]: local[whole.recycled[r]] for r in new if r in whole.recycled}
    for _, items in itertools.groupby(work, key=lambda item: id(item[0])):
        launches, leaves = zip(*items, strict=True)
        slots = {
            name: [local[column[i]] for i in leaves] for name, column in launches[0].slots.items()
        }
        program.launch(
            launches[0].kernel, slots, [launches[0].ranks[i] for i in leaves], launches[0].rows
        )
    return Section(program, arguments + new)
