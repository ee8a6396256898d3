"""The way from trees of parameters and an `OptimizerState` to a flat state, and back."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from samebits.arrays import arguments, interrupts, trees
from samebits.arrays.finding import find_library, library_of
from samebits.arrays.library import NUMPY, Array
from samebits.arrays.modules import imported
from samebits.arrays.trees import Structure, Tree
from samebits.optim import partitioning, settings
from samebits.optim.flat import FlatState
from samebits.optim.names import bare_in_tree
from samebits.optim.rule import Rule
from samebits.optim.settings import BoundRecipe, RunOptions
from samebits.optim.state import RUN_SPECS, OptimizerState, initial_run_state

_FROM_INIT = "Pass the state that init made for these parameters."


@dataclasses.dataclass
class NestedState(FlatState):
    """A flat state that knows the tree of its parameters."""

    structure: Structure

    @classmethod
    def without_state(
        cls,
        rule: Rule,
        values: Mapping[str, Any],
        run: RunOptions,
        params: Tree,
        known: dict[tuple[str, ...], BoundRecipe] | None = None,
    ) -> Self:
        """Flatten parameters, and give each a recipe and an empty state. `known` caches recipes."""
        weights, structure = trees.flatten(params)
        names = structure.names, bare_in_tree(params, structure.names)
        recipes, choices = settings.choose(rule, values, *names, known)
        return cls(run, recipes, choices, *names, weights, [{} for _ in weights], {}, structure)

    @classmethod
    def of(
        cls,
        rule: Rule,
        values: Mapping[str, Any],
        run: RunOptions,
        params: Tree,
        state: OptimizerState,
        known: dict[tuple[str, ...], BoundRecipe] | None = None,
    ) -> Self:
        """Flatten parameters and their state."""
        flat = cls.without_state(rule, values, run, params, known)
        flat.run_state = run_state_of(state)
        is_annotated = partitioning.are_possible(flat.structure)
        for slot, tree in slot_trees(state).items():
            tree = partitioning.copied(params, tree) if is_annotated else tree
            arrays = flat.structure.leaves_of(tree, "The state", _FROM_INIT)
            for leaf, array in zip(flat.states, arrays, strict=True):
                if array is not None:
                    leaf[slot] = array
        return flat

    def make_concrete(self) -> None:
        """Replace each `jax.ShapeDtypeStruct` by zeros with its sharding."""
        if jax := imported("jax"):
            shape, zeros = jax.ShapeDtypeStruct, jax.numpy.zeros_like
            self.weights = [zeros(x) if type(x) is shape else x for x in self.weights]

    def start(self) -> None:
        """Give the weights and the run the state from before a first step."""
        trees.require_distinct(self.names)
        self.make_concrete()
        weights = self.weights
        self.states = list(map(self.initial_state, range(len(weights))))
        library = library_of(weights[0], "params") if weights else NUMPY
        device = library.device(weights[0]) if weights else None
        self.run_state = initial_run_state(self.run, library, device)

    def after(
        self, change: Callable[..., None], state: OptimizerState, donate: bool
    ) -> tuple[Tree, OptimizerState]:
        """Parameters and state after `change(in_place=donate)`. If it raises, no array is lost."""
        library = find_library(state.step)
        if not arguments.flag("donate", donate) or library is None or library.mutable:
            change(in_place=bool(donate))
            return self.params(), self.state(like=state)
        donated = self.arrays()
        try:
            with interrupts.held() as signals:
                change(in_place=True)
                if signals:
                    self._hand_back(donated)
            return self.params(), self.state(like=state)
        except BaseException:
            self._hand_back(donated)
            raise

    def _hand_back(self, donated: Sequence[Array]) -> None:
        """Point the donated JAX arrays at the results, which an exception keeps from the caller."""
        writers = [
            library.writer(old, new)
            for old, new in zip(donated, self.arrays(), strict=True)
            if old is not new and not (library := library_of(new, "A result")).is_traced(new)
        ]
        interrupts.together(writers)

    def leaves_of(self, tree: Tree, label: str) -> list[Any]:
        """What a tree of gradients, or the like, holds for each parameter."""
        return self.structure.leaves_of(tree, label, "Give an array, or None, for each parameter.")

    def params(self) -> Tree:
        """The weights as a tree."""
        return self.structure.unflatten(self.weights)

    def state(self, like: OptimizerState | None = None) -> OptimizerState:
        """The state as trees. They have Flax's annotations as those of `like` do."""
        is_annotated = partitioning.are_possible(self.structure)

        def tree(slot: str) -> Tree:
            made = self.structure.unflatten([state.get(slot) for state in self.states])
            if is_annotated and like:
                return partitioning.copied(slot_trees(like)[slot], made)
            return partitioning.fitted(self.params(), made) if is_annotated else made

        slots = set().union(*self.states) - {"step", "identity"}
        buffers = {slot: tree(slot) for slot in sorted(slots)}
        return OptimizerState(
            **self.run_state, counts=tree("step"), identities=tree("identity"), buffers=buffers
        )


def run_state_of(state: OptimizerState) -> dict[str, Array]:
    """The scalars of a state by name."""
    if not isinstance(state, OptimizerState):
        raise TypeError(
            f"state must be an OptimizerState, got a {type(state).__name__}. {_FROM_INIT}"
        )
    return dict(zip(RUN_SPECS, state, strict=False))


def slot_trees(state: OptimizerState) -> dict[str, Tree]:
    """The trees of a state, by slot."""
    return {"step": state.counts, "identity": state.identities, **state.buffers}
