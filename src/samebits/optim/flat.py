"""The one view of parameters and state that the functional, the torch and the optax form share."""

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
from samebits.arrays.library import Array, Library, Shape, untraced, within_compile
from samebits.optim import shards
from samebits.optim.attendance import Attendance, Presence, attendance
from samebits.optim.leaves import LeafTask, Roster
from samebits.optim.settings import BoundRecipe, Recipe, RunOptions, StepFlags
from samebits.optim.state import (
    LeafState,
    initial_leaf_state,
    initial_run_state,
    leaf_specs,
    moment_names,
    spec_of,
)
from samebits.optim.step import StepTask, can_check, check_loss_scale, scale_fits, step_numbers
from samebits.optim.transfer import ConvertTask, MastersTask
from samebits.optim.update import Update, fitted, update_of
from samebits.targets import dispatch


@dataclasses.dataclass
class FlatState:
    """Weights and their states as lists. The methods put their results in those lists and dicts."""

    run: RunOptions
    recipes: Sequence[BoundRecipe]
    choices: Sequence[int]
    """For each weight, which of the recipes it follows."""
    names: tuple[str, ...]
    bare_names: tuple[str, ...]
    """The names without a wrapper's prefix."""
    weights: list[Array]
    states: list[LeafState]
    run_state: dict[str, Array]

    def only(self, chosen: Sequence[int]) -> Self:
        """The flat state of the chosen weights. Their state dicts are copied; no array is."""
        return dataclasses.replace(
            self,
            names=tuple(self.names[i] for i in chosen),
            bare_names=tuple(self.bare_names[i] for i in chosen),
            choices=[self.choices[i] for i in chosen],
            weights=[self.weights[i] for i in chosen],
            states=[dict(self.states[i]) for i in chosen],
        )

    def recipe(self, i: int) -> Recipe:
        """The recipe that a weight follows, `fitted` to it."""
        weight, label = self.weights[i], f"The parameter {self.names[i]!r}"
        return fitted(self.recipes[self.choices[i]].recipe, self.run.flags, spec_of(weight), label)

    def update(self, i: int) -> Update:
        """The graph of a weight's step."""
        recipe, dtype = self.recipe(i), dtypes.real(dtypes.name_of(self.weights[i].dtype))
        return update_of(recipe, self.run.flags, dtype, dtype)

    def arrays(self) -> list[Array]:
        """Every array that a step may write."""
        states = itertools.chain.from_iterable(map(dict.values, self.states))
        return [*self.weights, *states, *self.run_state.values()]

    def draws_noise(self) -> bool:
        """Whether some storage rounds at random."""
        updates = set(map(self.update, range(len(self.weights))))
        return any(node.attr == "identity" for x in updates for node in x.kernel.inputs)

    def step(self, grads: Sequence[Array | None], lr_scale: Any, *, in_place: bool) -> None:
        """Take a step."""
        self._step(grads, lr_scale, False, in_place)

    def deltas(self, grads: Sequence[Array | None], lr_scale: Any) -> list[Array | None]:
        """Take a step, but leave the weights and return what to add to them."""
        self._step(grads, lr_scale, True, False)
        return [state.pop("delta", None) for state in self.states]

    def _step(
        self, grads: Sequence[Array | None], lr_scale: Any, delta: bool, in_place: bool
    ) -> None:
        # A weight without a gradient may still have accumulated ones, if it has a state.
        active = list(map(bool, self.states)) if self.run.flags.accumulate > 1 else None
        numbers = step_numbers(self.run, self.recipes, lr_scale, self.run_state["step"])
        if can_check(self.run_state) and not self._scale_fits():
            raise ValueError(
                f"The state's loss scale is {float(self.run_state['loss_scale']):g}, which does "
                "not fit this optimizer's loss_scale. Use the option that made the state, or "
                "convert the state."
            )
        library = library_of(self.run_state["step"], "The state's step")
        if library.is_mapped():
            for i, weight in enumerate(self.weights):
                if find_library(weight) is library and self.recipe(i).shape is not None:
                    shards.warn_unless_whole(library, weight, self.recipe(i).rule.name)
            flags = shards.flags_for(library, self.run.flags, self.weights, grads, self.draws_noise)
            self.run = self.run._replace(flags=flags)
        self.run_step(delta, active, grads, numbers, in_place)
        is_dynamic = self.run.flags.dynamic_scale and can_check(self.run_state)
        if is_dynamic and not int(self.run_state["pending"]):
            check_loss_scale(self.run, self.run_state, self.names)

    def _scale_fits(self) -> bool:
        scale = self.run_state["loss_scale"]  # If it is no scalar, the task refuses it later.
        library = library_of(scale, "The state's loss_scale")
        library.require(scale, "The state's loss_scale")
        with library.unwatched():
            return scale.ndim > 0 or scale_fits(self.run, float(scale))

    def run_step(
        self,
        delta: bool,
        active: Sequence[bool] | None,
        grads: Sequence[Array | None],
        numbers: Sequence[Any],
        in_place: bool,
    ) -> None:
        """The arithmetic of a step, once its arguments have been worked out."""
        self.run_task(
            StepTask, delta, active=active, inputs=grads, numbers=numbers, in_place=in_place
        )

    def masters(self) -> list[Array]:
        """The weights at full precision."""
        self.run_task(MastersTask, "read", active=[True] * len(self.weights))
        return [state.pop("master") for state in self.states]

    def load_masters(self, masters: Sequence[Array | None], *, in_place: bool) -> None:
        """Set weights and remainders from weights at full precision. None leaves one as it is."""
        self.run_task(MastersTask, "load", inputs=masters, in_place=in_place)

    def seed_remainders(self, masters: Sequence[Array | None]) -> None:
        """Set each remainder so that the visible weight plus it gives the master weight."""
        self.run_task(MastersTask, "seed", inputs=masters)
        mismatch = self.run_state.pop("mismatch")
        # This happens once in a run, so it may wait for an accelerator.
        if not library_of(mismatch, "mismatch").is_traced(mismatch) and int(mismatch):
            raise ValueError(
                f"The parameter {self.names[int(mismatch) - 1]!r} is not its master weight, "
                "rounded. Cast the master to get the parameter, or use load_master_params."
            )

    def moments(self) -> list[LeafState]:
        """Each weight's moments in the compute dtype, and its "step". The state does not change."""
        self._require_closed_window()
        plain = self.only(range(len(self.weights)))
        plain.recipes = [BoundRecipe(recipe.plain(), numbers) for recipe, numbers in self.recipes]
        plain.run_state = dict(self.run_state)
        plain.convert()
        return [
            {slot: state[slot] for slot in ("step", *moment_names(self.recipe(i), self.run.flags))}
            for i, state in enumerate(plain.states)
        ]

    def _require_closed_window(self) -> None:
        if int(self.run_state["pending"]):
            raise ValueError("Gradients are being accumulated. Convert once the window has closed.")

    def initial_state(self, i: int) -> LeafState:
        """The state of a weight that has taken no step."""
        recipe = self.recipes[self.choices[i]].recipe
        return initial_leaf_state(recipe, self.run.flags, self.weights[i], self.bare_names[i])

    def convert(self) -> None:
        """Bring weights and states from whatever storage they are in to that of their recipes."""
        wanted = [
            leaf_specs(self.recipe(i), self.run.flags, spec_of(weight), f"The parameter {name!r}")
            for i, (weight, name) in enumerate(zip(self.weights, self.names, strict=True))
        ]
        foreign = [
            {slot: spec_of(array) for slot, array in state.items()} != specs
            for state, specs in zip(self.states, wanted, strict=True)
        ]
        scale = self.run_state["loss_scale"]
        rescales = not self._scale_fits()
        if rescales or any(foreign):
            self._require_closed_window()
        self.run_task(ConvertTask, active=foreign)
        if rescales:
            library = library_of(scale, "loss_scale")
            fresh = initial_run_state(self.run, library, library.device(scale))
            self.run_state.update({name: fresh[name] for name in ("loss_scale", "good_steps")})
        for i in itertools.compress(range(len(foreign)), foreign):
            state = self.states[i]
            if not state.keys() >= wanted[i].keys():  # `accumulate` has been turned on.
                state = self.initial_state(i) | state
            self.states[i] = {slot: state[slot] for slot in wanted[i]}

    def run_task(
        self,
        kind: Callable[..., LeafTask],
        *details: object,
        active: Sequence[bool] | None = None,
        inputs: Sequence[Array | None] | None = None,
        numbers: Sequence[Any] = (),
        in_place: bool = False,
        shapes: tuple[Shape, ...] = (),
    ) -> None:
        """Run a task on the `active` weights, by default those with an input. See `Roster.shapes`.

        A model may have thousands of small tensors, so an in-place step has no Python loop on them.
        """
        if within_compile():  # No torch op stands for this call, so it breaks the graph.
            rest = {"active": active, "inputs": inputs, "numbers": numbers, "in_place": in_place}
            untraced(FlatState.run_task)(self, kind, *details, **rest, shapes=shapes)
            return
        inputs = inputs or [None] * len(self.weights)
        has_input = tuple(map(operator.is_not, inputs, itertools.repeat(None)))
        active = has_input if active is None else tuple(active)
        bind = functools.partial(self._bind, kind, details, in_place, shapes)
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
            except (TypeError, ValueError):  # A blank may be the cause: try again without any.
                record.forget()
        task, tags, call = bound or bind(self.run.flags, active, inputs)
        if record:
            record.note(library, has_input, inputs, plan=tags)
        if in_place:
            library.mark_written(list(itertools.compress(self.weights, active)))
        for tag, result in zip(tags, call(numbers), strict=True):
            rank, slot = task.places[tag] if isinstance(tag, int) else tag
            if rank is None:
                self.run_state[slot] = result
                continue
            home, key = (self.weights, rank) if slot == "weight" else (self.states[rank], slot)
            if active[rank]:
                home[key] = result  # type: ignore[index]
            elif in_place:  # A skipped leaf keeps its array object, whose buffer JAX has consumed.
                library.writer(home[key], result)()  # type: ignore[index]

    def _attendance(
        self, library: Library, grads: Sequence[Array | None], *key: Hashable
    ) -> Attendance | None:
        """The `Attendance` of these leaves. None in a trace, where the pattern cannot change."""
        some = next((grad for grad in grads if grad is not None), None)
        probes = [x for x in (some, *self.weights[:1], self.run_state["step"]) if x is not None]
        if any(find_library(x) is not library or library.is_traced(x) for x in probes):
            return None
        recipes = tuple(recipe for recipe, _ in self.recipes)
        return attendance(library, self.names, recipes, self.run.flags, *key)

    def _bind(
        self,
        kind: Callable[..., LeafTask],
        details: tuple[object, ...],
        in_place: bool,
        shapes: tuple[Shape, ...],
        flags: StepFlags,
        active: Presence,
        inputs: Sequence[Array | None],
    ) -> tuple[LeafTask, list[Any], dispatch.Ready]:
        has_input = tuple(map(operator.is_not, inputs, itertools.repeat(None)))
        states = list(itertools.compress(self.states, active))
        slots = tuple(map(len, states)), tuple(itertools.chain.from_iterable(states))
        roster = Roster(self.names, tuple(self.choices), active, has_input, *slots, shapes)
        recipes = tuple(recipe for recipe, _ in self.recipes)
        key = kind, roster, recipes, flags, details
        task = _tasks.get(key) or _tasks.keep(
            key, kind(roster, recipes, flags, *details), len(active) + len(slots[1])
        )
        arrays = [
            *itertools.compress(self.weights, active),
            *itertools.compress(inputs, has_input),
            *itertools.chain.from_iterable(map(dict.values, states)),
            *map(self.run_state.__getitem__, task.run_specs),
        ]
        return task, *dispatch.bind(task, arrays, self.run.compiled, in_place)


_tasks: ByArrays[LeafTask] = ByArrays()
