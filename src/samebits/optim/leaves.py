"""How the arrays of an optimizer's call are lined up, named in errors, and checked."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from samebits.arrays.caches import cached_property
from samebits.optim.settings import Recipe, StepFlags
from samebits.optim.state import RUN_SPECS
from samebits.targets.program import Spec
from samebits.targets.target import Task


class Leaf(NamedTuple):
    """A parameter that takes part in a call."""

    name: str
    rank: int
    """Its position among all parameters."""
    settings: int
    """Which of the call's recipes it follows."""
    has_input: bool
    """Whether a gradient, or whatever else the call takes for each weight, comes with it."""
    slots: tuple[str, ...]
    """The names in its state."""

    @property
    def is_shard(self) -> bool:
        """Whether it is a part of a larger tensor. Its state then has its "offset" in that."""
        return "offset" in self.slots


class Roster(NamedTuple):
    """The parameters of a call as flat tuples, which are quick to gather and to compare."""

    names: tuple[str, ...]
    choices: tuple[int, ...]
    takes_part: tuple[bool, ...]
    has_input: tuple[bool, ...]
    slot_counts: tuple[int, ...]
    slots: tuple[str, ...]
    """The names in the states of those that take part, end to end."""

    def __hash__(self) -> int:
        return hash((self.names[:1], self.has_input))  # Enough to tell them apart, and far quicker.

    def leaves(self) -> tuple[Leaf, ...]:
        """Those that take part."""
        ranks = itertools.compress(range(len(self.names)), self.takes_part)
        slots = iter(self.slots)
        return tuple(
            Leaf(
                self.names[i],
                i,
                self.choices[i],
                self.has_input[i],
                tuple(itertools.islice(slots, n)),
            )
            for i, n in zip(ranks, self.slot_counts, strict=True)
        )


@dataclasses.dataclass(frozen=True, eq=False)
class LeafTask(Task):
    """A task on the weights, their inputs, each leaf's state and the run's, in that order."""

    leaves: tuple[Leaf, ...]
    recipes: tuple[Recipe, ...]
    flags: StepFlags

    input_slot = "grad"
    input_label = "The gradient of"

    @property
    def run_specs(self) -> Mapping[str, Spec]:
        """The arrays that belong to no leaf."""
        return RUN_SPECS

    @cached_property
    def places(self) -> list[tuple[int | None, str]]:
        """For each array, the position of its leaf (None for the run) and its slot."""
        leaves = list(enumerate(self.leaves))
        return [
            *((i, "weight") for i, _ in leaves),
            *((i, self.input_slot) for i, leaf in leaves if leaf.has_input),
            *((i, slot) for i, leaf in leaves for slot in leaf.slots),
            *((None, field) for field in self.run_specs),
        ]

    def label(self, argument: int) -> str:
        i, slot = self.places[argument]
        if i is None:
            return f"The state's {slot}"
        prefixes = {"weight": "The parameter", self.input_slot: self.input_label}
        return f"{prefixes.get(slot, f'The state {slot!r} of')} {self.leaves[i].name!r}"

    def registers(self, specs: Sequence[Spec]) -> tuple[dict[str, int], list[dict[str, int]]]:
        """The registers of the run's slots, checked, and those of each leaf's."""
        run: dict[str, int] = {}
        leaves: list[dict[str, int]] = [{} for _ in self.leaves]
        for register, (i, slot) in enumerate(self.places):
            if i is None:
                self.expect(specs, register, self.run_specs[slot])
                run[f"run.{slot}" if slot in RUN_SPECS else slot] = register
            else:
                leaves[i][slot] = register
        return run, leaves

    def expect(self, specs: Sequence[Spec], register: int, wanted: Spec) -> None:
        """Raise unless an array of the state is as wanted."""
        if specs[register] != wanted:
            raise ValueError(
                f"{self.label(register)} is {specs[register]}, but should be {wanted}. The state "
                "belongs to another model, or it or the parameters have been cast. Pass the "
                "state as it was made for these parameters."
            )

    def expect_state(
        self,
        specs: Sequence[Spec],
        leaf: Leaf,
        slots: Mapping[str, int],
        wanted: Mapping[str, Spec],
    ) -> None:
        """Raise unless a leaf's state holds just the wanted arrays."""
        if set(leaf.slots) - {"offset"} != wanted.keys():
            raise ValueError(
                f"The state of {leaf.name!r} holds {', '.join(leaf.slots) or 'nothing'}, but for a "
                f"{specs[slots['weight']].dtype} weight this optimizer keeps {', '.join(wanted)}. "
                "Use the options and dtypes that made the state, or convert it."
            )
        for slot, spec in wanted.items():
            self.expect(specs, slots[slot], spec)
