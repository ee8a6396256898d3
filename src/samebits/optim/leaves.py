"""How the arrays of an optimizer's call are lined up, named in errors, and checked."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from samebits.arrays.caches import cached_property
from samebits.arrays.library import Shape
from samebits.optim.settings import Recipe, StepFlags
from samebits.optim.state import RUN_SPECS, leaf_specs
from samebits.optim.update import fitted
from samebits.targets.program import Spec
from samebits.targets.target import Task


class Roster(NamedTuple):
    """The parameters of a call as flat tuples, which are quick to gather and to compare."""

    names: tuple[str, ...]
    choices: tuple[int, ...]
    """For each parameter, which of the call's recipes it follows."""
    takes_part: tuple[bool, ...]
    has_input: tuple[bool, ...]
    slot_counts: tuple[int, ...]
    slots: tuple[str, ...]
    """The slots of all leaves that take part, end to end. `slot_counts` tells how many each has."""
    shapes: tuple[Shape, ...] = ()
    """If the weights may be shards, their shapes before sharding."""

    def __hash__(self) -> int:
        return hash((self.names[:1], self.has_input))  # Enough to tell them apart, and far quicker.


@dataclasses.dataclass(frozen=True, eq=False)
class LeafTask(Task):
    """A task whose arrays are the weights, the inputs, the leaves' states and the run's, in order.

    A leaf is known by its rank, its position among all parameters. An input is a gradient, or
    whatever else the task takes for each weight.
    """

    roster: Roster
    recipes: tuple[Recipe, ...]
    flags: StepFlags

    input_slot = "grad"
    input_label = "The gradient of"

    @property
    def run_specs(self) -> Mapping[str, Spec]:
        """The arrays that belong to no leaf."""
        return RUN_SPECS

    @cached_property
    def held(self) -> dict[int, tuple[str, ...]]:
        """For each leaf that takes part, the names in its state."""
        ranks = itertools.compress(itertools.count(), self.roster.takes_part)
        slots = iter(self.roster.slots)
        counts = zip(ranks, self.roster.slot_counts, strict=True)
        return {rank: tuple(itertools.islice(slots, count)) for rank, count in counts}

    @cached_property
    def places(self) -> list[tuple[int | None, str]]:
        """For each array, the rank of its leaf (None for the run) and its slot."""
        return [
            *((rank, "weight") for rank in self.held),
            *((rank, self.input_slot) for rank in self.held if self.roster.has_input[rank]),
            *((rank, slot) for rank, slots in self.held.items() for slot in slots),
            *((None, field) for field in self.run_specs),
        ]

    def label(self, argument: int) -> str:
        rank, slot = self.places[argument]
        if rank is None:
            return f"The state's {slot}"
        prefixes = {"weight": "The parameter", self.input_slot: self.input_label}
        return f"{prefixes.get(slot, f'The state {slot!r} of')} {self.roster.names[rank]!r}"

    def recipe(self, rank: int, weight: Spec) -> Recipe:
        """The recipe that a leaf follows, `fitted` to its weight."""
        label = f"The parameter {self.roster.names[rank]!r}"
        weight = weight._replace(shape=self.roster.shapes[rank]) if self.roster.shapes else weight
        return fitted(self.recipes[self.roster.choices[rank]], self.flags, weight, label)

    def registers(self, specs: Sequence[Spec]) -> tuple[dict[str, int], dict[int, dict[str, int]]]:
        """The registers by slot: the run's, whose specs are checked, and each leaf's, by rank."""
        run: dict[str, int] = {}
        leaves: dict[int, dict[str, int]] = {rank: {} for rank in self.held}
        for register, (rank, slot) in enumerate(self.places):
            if rank is None:
                self.expect(specs, register, self.run_specs[slot])
                run[f"run.{slot}" if slot in RUN_SPECS else slot] = register
            else:
                leaves[rank][slot] = register
        return run, leaves

    def wanted(self, specs: Sequence[Spec], rank: int, slots: Mapping[str, int]) -> dict[str, Spec]:
        """The arrays that a leaf's recipe keeps for its weight."""
        weight, label = specs[slots["weight"]], self.label(slots["weight"])
        return leaf_specs(self.recipe(rank, weight), self.flags, weight, label)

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
        rank: int,
        slots: Mapping[str, int],
        wanted: Mapping[str, Spec],
        besides: Sequence[str] = (),
    ) -> None:
        """Raise unless a leaf's state holds exactly the `wanted` arrays, ignoring `besides`."""
        name, others = self.roster.names[rank], {"offset", *besides}
        held = [slot for slot in self.held[rank] if slot not in others]
        if set(held) != wanted.keys():
            raise ValueError(
                f"The state of {name!r} holds {', '.join(held) or 'nothing'}, but for a "
                f"{specs[slots['weight']].dtype} weight this optimizer keeps {', '.join(wanted)}. "
                "Use the options and dtypes that made the state, or convert it."
            )
        for slot, spec in wanted.items():
            self.expect(specs, slots[slot], spec)
