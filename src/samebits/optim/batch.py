"""All that the functional, the torch and the optax form do to parameters and their state."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from samebits.arrays.finding import library_of
from samebits.arrays.library import Array
from samebits.optim import shards
from samebits.optim.lineup import Lineup
from samebits.optim.settings import BoundRecipe
from samebits.optim.state import (
    LeafState,
    initial_leaf_state,
    initial_run_state,
    leaf_specs,
    moment_names,
    spec_of,
)
from samebits.optim.step import (
    StepTask,
    can_check,
    check_loss_scale,
    scale_fits,
    step_numbers,
)
from samebits.optim.transfer import ConvertTask, MastersTask


class Batch(Lineup):
    """A lineup that can be stepped and converted."""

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
        numbers = step_numbers(self.run, self.settings, lr_scale, self.run_state["step"])
        if can_check(self.run_state) and not self._scale_fits():
            raise ValueError(
                f"The state's loss scale is {float(self.run_state['loss_scale']):g}, which does "
                "not fit this optimizer's loss_scale. Use the option that made the state, or "
                "convert the state."
            )
        library = library_of(self.run_state["step"], "The state's step")
        if library.is_mapped():
            self.run = self.run._replace(flags=shards.flags_for(library, self, grads))
        self._run_step(delta, active, grads, numbers, in_place)
        is_dynamic = self.run.flags.dynamic_scale and can_check(self.run_state)
        if is_dynamic and not int(self.run_state["pending"]):
            check_loss_scale(self.run, self.run_state, self.names)

    def _scale_fits(self) -> bool:
        scale = self.run_state["loss_scale"]  # One of another shape is refused with the rest.
        library_of(scale, "The state's loss_scale").require(scale, "The state's loss_scale")
        return scale.ndim > 0 or scale_fits(self.run, float(scale))

    def _run_step(
        self,
        delta: bool,
        active: Sequence[bool] | None,
        grads: Sequence[Array | None],
        numbers: Sequence[Any],
        in_place: bool,
    ) -> None:
        self._run(StepTask, delta, active=active, inputs=grads, numbers=numbers, in_place=in_place)

    def masters(self) -> list[Array]:
        """The weights at full precision."""
        self._run(MastersTask, "read", active=[True] * len(self.weights))
        return [state.pop("master") for state in self.states]

    def load_masters(self, masters: Sequence[Array | None], *, in_place: bool) -> None:
        """Set weights and remainders from weights at full precision. None leaves one as it is."""
        self._run(MastersTask, "load", inputs=masters, in_place=in_place)

    def seed_remainders(self, masters: Sequence[Array | None]) -> None:
        """Set the remainders so that they lead from the weights to their masters."""
        self._run(MastersTask, "seed", inputs=masters)
        mismatch = self.run_state.pop("mismatch")
        # This happens once in a run, so it may wait for an accelerator.
        if not library_of(mismatch, "mismatch").is_traced(mismatch) and int(mismatch):
            raise ValueError(
                f"The parameter {self.names[int(mismatch) - 1]!r} is not its master weight, "
                "rounded. Cast the master to get the parameter, or use load_master_params."
            )

    def moments(self) -> list[LeafState]:
        """Each weight's moments in the compute dtype, and its "step". The batch does not change."""
        self._require_closed_window()
        plain = self.only(range(len(self.weights)))
        plain.settings = [BoundRecipe(recipe.plain(), numbers) for recipe, numbers in self.settings]
        plain.convert()
        names = [moment_names(recipe, self.run.flags) for recipe, _ in self.settings]
        return [
            {slot: state[slot] for slot in ("step", *names[choice])}
            for state, choice in zip(plain.states, self.choices, strict=True)
        ]

    def _require_closed_window(self) -> None:
        if int(self.run_state["pending"]):
            raise ValueError("Gradients are being accumulated. Convert once the window has closed.")

    def initial_state(self, i: int) -> LeafState:
        """The state of a weight that has taken no step."""
        recipe = self.settings[self.choices[i]].recipe
        return initial_leaf_state(recipe, self.run.flags, self.weights[i], self.bare_names[i])

    def convert(self) -> None:
        """Bring weights and states from whatever storage they are in to that of their settings."""
        flags = self.run.flags
        recipes = [self.settings[choice].recipe for choice in self.choices]
        wanted = [
            leaf_specs(recipe, flags, spec_of(weight), f"The parameter {name!r}")
            for recipe, weight, name in zip(recipes, self.weights, self.names, strict=True)
        ]
        foreign = [
            {slot: spec_of(array) for slot, array in state.items()} != specs
            for state, specs in zip(self.states, wanted, strict=True)
        ]
        scale = self.run_state["loss_scale"]
        rescales = not self._scale_fits()
        if rescales or any(foreign):
            self._require_closed_window()
        self._run(ConvertTask, active=foreign)
        if rescales:
            library = library_of(scale, "loss_scale")
            fresh = initial_run_state(self.run, library, library.device(scale))
            self.run_state.update({name: fresh[name] for name in ("loss_scale", "good_steps")})
        for i in itertools.compress(range(len(foreign)), foreign):
            state = self.states[i]
            if not state.keys() >= wanted[i].keys():  # Accumulation is new.
                state = self.initial_state(i) | state
            self.states[i] = {slot: state[slot] for slot in wanted[i]}
