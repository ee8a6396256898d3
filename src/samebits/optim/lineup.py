"""Parameters and their state as flat lists, and how a task is run on them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

from samebits.arrays import dtypes
from samebits.arrays.caches import ByArrays
from samebits.arrays.finding import find_library, library_of
from samebits.arrays.library import Array, Library, untraced, within_compile
from samebits.optim.attendance import Attendance, Presence, attendance
from samebits.optim.leaves import LeafTask, Roster
from samebits.optim.settings import BoundRecipe, RunOptions, StepFlags
from samebits.optim.state import LeafState
from samebits.optim.step import StepTask
from samebits.optim.update import update_kernel
from samebits.targets import dispatch


@dataclasses.dataclass
class Lineup:
    """Weights with their names, settings and states. Its methods update its own lists and dicts."""

    run: RunOptions
    settings: Sequence[BoundRecipe]
    names: Sequence[str]
    choices: Sequence[int]
    """For each weight, which of the settings it follows."""
    weights: list[Array]
    states: list[LeafState]
    run_state: dict[str, Array]
    bare_names: Sequence[str]
    """The names without a wrapper's prefix."""

    def only(self, chosen: Sequence[int]) -> Self:
        """The same for some of the weights, with its own dicts for their states."""
        return dataclasses.replace(
            self,
            names=[self.names[i] for i in chosen],
            bare_names=[self.bare_names[i] for i in chosen],
            choices=[self.choices[i] for i in chosen],
            weights=[self.weights[i] for i in chosen],
            states=[dict(self.states[i]) for i in chosen],
        )

    def arrays(self) -> list[Array]:
        """All that a step may write."""
        states = itertools.chain.from_iterable(map(dict.values, self.states))
        return [*self.weights, *states, *self.run_state.values()]

    def draws_noise(self) -> bool:
        """Whether some storage rounds at random."""
        kinds = {
            (self.settings[choice].recipe, dtypes.real(dtypes.name_of(weight.dtype)))
            for choice, weight in zip(self.choices, self.weights, strict=True)
        }
        kernels = [
            update_kernel(recipe, self.run.flags, dtype, dtype)
            for recipe, dtype in kinds
            if dtype in dtypes.FLOATS
        ]
        return any(node.attr == "identity" for kernel in kernels for node in kernel.inputs)

    def _run(
        self,
        kind: Callable[..., LeafTask],
        *details: object,
        active: Sequence[bool] | None = None,
        inputs: Sequence[Array | None] | None = None,
        numbers: Sequence[Any] = (),
        in_place: bool = False,
    ) -> None:
        """Run a task on the `active` weights, by default those with an input.

        A model may have thousands of small tensors, so a step in place loops over them in C alone.
        """
        if within_compile():  # Not a call that has an op of its own, so it breaks the graph.
            rest = {"active": active, "inputs": inputs, "numbers": numbers, "in_place": in_place}
            untraced(Lineup._run)(self, kind, *details, **rest)
            return
        inputs = inputs or [None] * len(self.weights)
        has_input = tuple(map(operator.is_not, inputs, itertools.repeat(None)))
        active = has_input if active is None else tuple(active)
        bind = functools.partial(self._bind, kind, details, in_place)
        library, bound = library_of(self.run_state["step"], "The state's step"), None
        record = self._attendance(library, inputs, details, in_place) if kind is StepTask else None
        blanks = None
        if record:
            blanks = record.blanks(library, has_input, self.weights, self.states, in_place)
        if record and blanks is not None:
            filled, takes_part = list(inputs), list(active)
            for i, blank in blanks.items():
                filled[i], takes_part[i] = blank, True
            flags = dataclasses.replace(self.run.flags, has_blanks=True)
            try:
                bound = bind(flags, tuple(takes_part), filled)
                numbers = [*numbers, *map(float, itertools.compress(has_input, takes_part))]
            except (TypeError, ValueError):  # A leaf without a gradient must be no cause for one.
                record.forget()
        task, tags, call = bound or bind(self.run.flags, active, inputs)
        if record:
            record.note(library, has_input, inputs, plan=tags)
        if in_place:
            library.mark_written(list(itertools.compress(self.weights, active)))
        for tag, result in zip(tags, call(numbers), strict=True):
            leaf, slot = task.places[tag] if isinstance(tag, int) else tag
            if leaf is None:
                self.run_state[slot] = result
                continue
            rank = task.leaves[leaf].rank
            home, key = (self.weights, rank) if slot == "weight" else (self.states[rank], slot)
            if active[rank]:
                home[key] = result  # type: ignore[index]
            elif in_place:  # It had a blank, and must not lose the array that JAX has consumed.
                library.writer(home[key], result)()  # type: ignore[index]

    def _attendance(
        self, library: Library, grads: Sequence[Array | None], *key: Hashable
    ) -> Attendance | None:
        """The record of these leaves' gradients. In a trace they never change, so there is none."""
        some = next((grad for grad in grads if grad is not None), None)
        probes = [x for x in (some, *self.weights[:1], self.run_state["step"]) if x is not None]
        if any(find_library(x) is not library or library.is_traced(x) for x in probes):
            return None
        recipes = tuple(settings.recipe for settings in self.settings)
        return attendance(library, tuple(self.names), recipes, self.run.flags, *key)

    def _bind(
        self,
        kind: Callable[..., LeafTask],
        details: tuple[object, ...],
        in_place: bool,
        flags: StepFlags,
        active: Presence,
        inputs: Sequence[Array | None],
    ) -> tuple[LeafTask, list[Any], dispatch.Call]:
        has_input = tuple(map(operator.is_not, inputs, itertools.repeat(None)))
        states = list(itertools.compress(self.states, active))
        slots = tuple(map(len, states)), tuple(itertools.chain.from_iterable(states))
        roster = Roster(tuple(self.names), tuple(self.choices), active, has_input, *slots)
        recipes = tuple(settings.recipe for settings in self.settings)
        key = kind, roster, recipes, flags, details
        task = _tasks.get(key) or _tasks.keep(
            key, kind(roster.leaves(), recipes, flags, *details), len(active) + len(slots[1])
        )
        arrays = [
            *itertools.compress(self.weights, active),
            *itertools.compress(inputs, has_input),
            *itertools.chain.from_iterable(map(dict.values, states)),
            *map(self.run_state.__getitem__, task.run_specs),
        ]
        return task, *dispatch.bind(task, arrays, self.run.compiled, in_place)


_tasks: ByArrays[LeafTask] = ByArrays()
