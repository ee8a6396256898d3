"""Our optimizers behind the protocol of optax."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from samebits.arrays import arguments, dtypes, trees
from samebits.arrays.trees import Structure, Tree
from samebits.optax import wrappers
from samebits.optim import rates, settings
from samebits.optim.nested import NestedState
from samebits.optim.optimizer import Optimizer
from samebits.optim.rule import Rule, is_zero
from samebits.optim.state import OptimizerState, leaf_slots
from samebits.schedules import Schedule
from samebits.schedules._plateau import Plateau, PlateauState


class State(NamedTuple):
    """The state of one of our gradient transformations."""

    optimizer: OptimizerState
    plateau: PlateauState | None = None


def transformation(
    rule: Rule, given: Mapping[str, Any], mask: Any = None
) -> optax.GradientTransformationExtraArgs:
    """A rule as a gradient transformation. Weight decay spares the leaves where `mask` is False."""
    optimizer = Transformation(rule, given, mask)
    return optax.GradientTransformationExtraArgs(optimizer.initial_state, optimizer.update)


class Transformation:
    """The methods that a gradient transformation is made of."""

    def __init__(self, rule: Rule, given: Mapping[str, Any], mask: Any) -> None:
        given = dict(given)
        self._plateau = given.pop("plateau", None)
        if not isinstance(self._plateau, Plateau | None):
            raise TypeError(f"plateau must come from samebits.plateau, got {self._plateau!r}.")
        self._schedules = {  # A rate of ours is computed in the step. Any other schedule is called.
            name: x
            for name, x in given.items()
            if callable(x) and not (name == "lr" and isinstance(x, Schedule))
        }
        self._values = dict(Optimizer(rule, given | dict.fromkeys(self._schedules, 0.0)).arguments)
        self._rule, self._run, self._mask = rule, settings.run_options(self._values), mask

    def __repr__(self) -> str:
        return repr(Optimizer(self._rule, self._values))

    def initial_state(self, params: Tree) -> State:
        params = _in_jax(params)
        state = Optimizer(self._rule, self._values).init(params)
        plateau = self._plateau and self._plateau.init(jnp.zeros(()))
        return State(self.pad(state, trees.flatten(params)[1]), plateau)

    def update(
        self,
        updates: Tree,
        state: State,
        params: Tree = None,
        *,
        lr_scale: Any = 1.0,
        value: Any = None,
        **_: Any,
    ) -> tuple[Tree, State]:
        if not isinstance(state, State):
            raise TypeError(f"state must be what init returned, got a {type(state).__name__}.")
        updates, state = _in_jax((updates, state))
        params = self._stand_in(updates, state) if params is None else _in_jax(params)
        if not jax.tree.leaves(params):
            return updates, state
        flat = self.flatten(params, state.optimizer)
        wrappers.check(flat)
        lr_scale = arguments.hyperparameter("lr_scale", lr_scale, arguments.NOT_NEGATIVE)
        plateau = state.plateau
        if self._plateau and plateau:
            if value is None:
                raise TypeError("With plateau=, call update(updates, state, params, value=loss).")
            plateau = self._plateau.update(plateau, value)
            wide = dtypes.compute_dtype(jnp.result_type(lr_scale, plateau.scale).name)
            lr_scale = rates.in_proportion(
                lr_scale, plateau.scale, dtype=wide, compiled=self._run.compiled
            )
        deltas = flat.deltas(flat.leaves_of(updates, "updates"), lr_scale)
        new = self.pad(flat.state(like=state.optimizer), flat.structure)
        return flat.structure.unflatten(deltas), State(new, plateau)

    def follows(self, rule: Rule) -> bool:
        """Whether this is a transformation of that rule."""
        return self._rule is rule

    def flatten(self, params: Tree, state: OptimizerState) -> NestedState:
        """The flat state, with optax's schedules at its step and with the mask applied."""
        values = self._values | {name: at(state.step) for name, at in self._schedules.items()}
        flat = NestedState.of(self._rule, values, self._run, params, state)
        if self._mask is not None:
            mask = self._mask(params) if callable(self._mask) else self._mask
            whole = jax.tree.leaves(jax.tree.broadcast(mask, params))
            decays = flat.leaves_of(jax.tree.unflatten(jax.tree.structure(params), whole), "mask")
            names = flat.names, flat.bare_names
            spared = settings.choose(self._rule, values, *names, weight_decay=0.0)[0]
            pairs = zip(flat.choices, decays, strict=True)
            flat.choices = [choice if decay else choice + len(spared) for choice, decay in pairs]
            flat.recipes = [*flat.recipes, *spared]
        return flat

    def _stand_in(self, updates: Tree, state: State) -> Tree:
        """Arrays in place of the parameters, where their values cannot matter."""
        all_values = [self._values, *self._values["overrides"].values()]
        decays = [values.get("weight_decay", 0) for values in all_values]
        plain = all(values.get("weights", "master") == "master" for values in all_values)
        if (
            "weight_decay" in self._schedules
            or not all(decay is None or is_zero(decay) for decay in decays)
            or not (plain and self._rule.formula.__module__.startswith("samebits."))
            or jax.tree.leaves(state.optimizer.buffers.get("remainder"))
        ):
            raise ValueError(
                "This optimizer needs the parameters, to decay or to round them. "
                "Call update(updates, state, params)."
            )
        return jax.tree.map(
            lambda x: jnp.zeros_like(x, jnp.float32 if x.dtype.name in dtypes.HALVES else None),
            updates,
        )

    def pad(self, state: OptimizerState, structure: Structure) -> OptimizerState:
        """The state with a structure that does not depend on the leaves.

        `optax.tree_map_params` finds the trees that are like the parameters by calling `init` on
        an empty placeholder, so each kind of buffer must show even then, and the counts must not.
        """
        every = [(), *((pattern,) for pattern in self._values["overrides"])]
        recipes = [settings.overridden(self._rule, self._values, p).recipe for p in every]
        slots = {s for recipe in recipes for s in leaf_slots(recipe, self._run.flags, "bfloat16")}
        absent = structure.unflatten([None] * len(structure.names))
        buffers = dict.fromkeys(sorted(slots - {"step", "identity"}), absent) | state.buffers
        if not structure.names:
            state = state._replace(counts=0, identities=0)
            state = jax.tree.map(jnp.array, state)
        return state._replace(buffers=buffers)


def _in_jax(tree: Tree) -> Tree:
    """optax accepts NumPy arrays and Python numbers, such as a restored checkpoint holds."""
    ready = jax.Array, jax.ShapeDtypeStruct
    return jax.tree.map(lambda x: x if isinstance(x, ready) else jnp.asarray(x), tree)


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """As `optax.apply_updates`, but a None update leaves its leaf alone, be it an array or not.

    Use it in place of `equinox.apply_updates`, which would turn half weights into float32.
    """
    return jax.tree.map(
        lambda update, p: p if update is None else optax.apply_updates(p, update),
        updates,
        params,
        is_leaf=lambda update: update is None,
    )
