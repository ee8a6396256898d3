"""The stage of an `Each`: it runs a plan of its own for each item, in the thread's workspace."""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

from samebits.targets.llvm.ir import Routine
from samebits.targets.llvm.products import SLACK, fill_offsets, offsets_routine
from samebits.targets.llvm.stages import FUNCTIONS, POOL, RUN, WordStage
from samebits.targets.llvm.words import Word
from samebits.targets.machine import Machine

T = TypeVar("T")


class Record(NamedTuple, Generic[T]):
    """The offsets of tables, and then numbers."""

    plan: T
    entries: T
    axes: T
    threads: T
    """How many threads share the stages of one item."""


class Items(NamedTuple):
    """The function of the stage."""

    views: int

    def routines(self, machine: Machine) -> list[Routine]:
        """Its code."""
        f = WordStage("items")
        r: Record[Word] = f.record.record(Record)
        inputs, offset = Word(f, f.stack(8 * self.views)), Word(f, f.stack(8 * (1 + SLACK)))
        with f.each(f.begin, f.end) as item:
            with f.each(0, Word(f, self.views)) as view:
                fill_offsets(f, offset, f.table(r.axes), view, item, 1)
                inputs[view] = f.addresses[f.table(r.entries)[view]] + offset[0]
            plan, known = f.table(r.plan), f.addresses
            known[RUN](f.workspace, plan, known[FUNCTIONS], inputs, 0, 0, 0, r.threads, known[POOL])
        return [f, offsets_routine()]
