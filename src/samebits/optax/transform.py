"""Our optimizers behind the protocol of optax."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from samebits.arrays import arguments, dtypes
from samebits.arrays.trees import Structure, Tree
from samebits.optax import wrappers
from samebits.optim import rates, settings
from samebits.optim.nested import NestedState
from samebits.optim.optimizer import Optimizer
from samebits.optim.rule import Rule, is_zero
from samebits.optim.rules.adagrad import ADAGRAD
from samebits.optim.rules.adam import ADAM
from samebits.optim.rules.lion import LION
from samebits.optim.rules.rmsprop import RMSPROP
from samebits.optim.rules.sgd import SGD
from samebits.optim.settings import BoundRecipe
from samebits.optim.state import OptimizerState, leaf_specs
from samebits.schedules import Schedule
from samebits.schedules._plateau import Plateau, PlateauState
from samebits.targets.program import Spec


class State(NamedTuple):
    """The state of one of our gradient transformations."""

    optimizer: OptimizerState
    plateau: PlateauState | None = None


class Kinds(NamedTuple):
    """Sorts leaves into kinds, such as Muon's matrices, that have hyperparameters of their own.

    `overrides` are applied afterwards, and win.
    """

    usual: Callable[[int], Any]
    """The default kind for a number of axes. A kind must be hashable, and a leaf to `jax.tree`."""
    arguments: Callable[[Any], Mapping[str, Any]]
    """The hyperparameters that a kind sets. If `weight_decay` is among them, no mask applies."""
    chosen: Callable[[Tree], Tree] | None = None
    """Given the parameters, returns the user's own choice of kinds, as a prefix of their tree."""

    def of(self, params: Tree) -> Tree:
        """The kinds of some parameters."""
        if self.chosen:
            return self.chosen(params)
        return jax.tree.map(lambda x: self.usual(x.ndim), params)


_ALIKE = Kinds(lambda ndim: 0, lambda kind: {})
_PROBES = [(256,), (256, 256)]
"""Weight shapes that, between them, make every built-in rule create all its moments."""


def transformation(
    rule: Rule, given: Mapping[str, Any], mask: Any = None, kinds: Kinds = _ALIKE
) -> optax.GradientTransformationExtraArgs:
    """A rule as a gradient transformation. Weight decay spares the leaves where `mask` is False."""
    optimizer = Transformation(rule, given, mask, kinds)
    return optax.GradientTransformationExtraArgs(optimizer.initial_state, optimizer.update)


class Transformation:
    """The methods that a gradient transformation is made of."""

    _kinds = _ALIKE

    def __init__(self, rule: Rule, given: Mapping[str, Any], mask: Any, kinds: Kinds) -> None:
        given = dict(given)
        self._plateau = given.pop("plateau", None)
        if not isinstance(self._plateau, Plateau | None):
            raise TypeError(f"plateau must come from samebits.plateau, got {self._plateau!r}.")
        self._schedules = _called(given)
        if kinds is not _ALIKE:  # Pickling would copy it, and `is _ALIKE` would then fail.
            self._kinds = kinds
        self._values = dict(Optimizer(rule, given | dict.fromkeys(self._schedules, 0.0)).arguments)
        self._rule, self._run, self._mask = rule, settings.run_options(self._values), mask

    def __repr__(self) -> str:
        return repr(Optimizer(self._rule, self._values))

    def initial_state(self, params: Tree) -> State:
        params = _in_jax(params)
        flat = NestedState.without_state(self._rule, self._values, self._run, params)
        settings.require_matches(self._values["overrides"], flat.names, flat.bare_names)
        if flat.names and self._kinds is not _ALIKE:
            self._sort(flat, params, self._values, step=None)
        flat.start()
        plateau = self._plateau and self._plateau.init(jnp.zeros(()))
        return State(self.pad(flat.state(), flat.structure), plateau)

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
        if self._plateau:
            if plateau is None:
                raise ValueError(
                    "The state was made without plateau=. Give it one with "
                    "state._replace(plateau=tx.init(params).plateau)."
                )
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
        values = _at(self._values | self._schedules, state.step)
        flat = NestedState.of(self._rule, values, self._run, params, state)
        if self._mask is not None or self._kinds is not _ALIKE:
            self._sort(flat, params, values, state.step)
        return flat

    def _sort(self, flat: NestedState, params: Tree, values: dict[str, Any], step: Any) -> None:
        """Give each leaf the recipe for its kind and its place in the mask."""

        def each(prefix: Tree, label: str) -> list[Any]:
            found = jax.tree.leaves(jax.tree.broadcast(prefix, params))
            return flat.leaves_of(jax.tree.unflatten(jax.tree.structure(params), found), label)

        mask = True if self._mask is None or step is None else self._mask
        decays = map(bool, each(mask(params) if callable(mask) else mask, "mask"))
        sorts = list(zip(each(self._kinds.of(params), "kinds"), decays, strict=True))
        firsts, recipes = {}, list[BoundRecipe]()
        for kind, decay in dict.fromkeys(sorts):
            own, firsts[kind, decay] = _at(self._kinds.arguments(kind), step), len(recipes)
            last: dict[str, Any] = {} if decay or "weight_decay" in own else {"weight_decay": 0.0}
            names = flat.names, flat.bare_names
            recipes += settings.choose(self._rule, values | own, *names, None, **last)[0]
        flat.recipes = recipes
        flat.choices = [firsts[x] + choice for x, choice in zip(sorts, flat.choices, strict=True)]

    def _stand_in(self, updates: Tree, state: State) -> Tree:
        """Zeros in place of `params=None`. Raises if the update depends on the parameters."""
        all_values = [self._values, *self._values["overrides"].values()]
        decays = [values.get("weight_decay", 0) for values in all_values]
        plain = all(values.get("weights", "master") == "master" for values in all_values)
        if (
            "weight_decay" in self._schedules
            or not all(decay is None or is_zero(decay) for decay in decays)
            or not (plain and self._rule in (ADAGRAD, ADAM, LION, RMSPROP, SGD))
            or jax.tree.leaves(state.optimizer.buffers.get("remainder"))
        ):
            raise ValueError(
                "This optimizer needs the parameters, to decay, to measure or to round them. "
                "Call update(updates, state, params)."
            )
        return jax.tree.map(
            lambda x: jnp.zeros_like(x, jnp.float32 if x.dtype.name in dtypes.HALVES else None),
            updates,
        )

    def pad(self, state: OptimizerState, structure: Structure) -> OptimizerState:
        """The state with a structure that does not depend on the leaves.

        `optax.tree_map_params` finds the trees that are like the parameters by calling `init` on
        an empty placeholder, so each kind of buffer must be there even then. The counts and
        identities must not look like the parameters, and become scalars.
        """
        absent = structure.unflatten([None] * len(structure.names))
        buffers = dict.fromkeys(self._buffers, absent) | state.buffers
        if not structure.names:
            state = state._replace(counts=0, identities=0)
            state = jax.tree.map(jnp.array, state)
        return state._replace(buffers=buffers)

    @functools.cached_property
    def _buffers(self) -> list[str]:
        """The name of every buffer that some leaf may have."""
        every, slots = [(), *((pattern,) for pattern in self._values["overrides"])], set[str]()
        for patterns, shape in itertools.product(every, _PROBES):
            weight = Spec("bfloat16", shape)
            values = self._values | _at(self._kinds.arguments(self._kinds.usual(len(shape))), None)
            recipe = settings.overridden(self._rule, values, patterns).recipe
            with contextlib.suppress(ValueError):  # A rule need not take every shape.
                slots.update(leaf_specs(recipe, self._run.flags, weight, ""))
        return sorted(slots - {"step", "identity"})


def _called(values: Mapping[str, Any]) -> dict[str, Any]:
    """The callable arguments, except a samebits schedule as `lr`, which the step evaluates."""
    return {
        name: x
        for name, x in values.items()
        if callable(x) and not (name == "lr" and isinstance(x, Schedule))
    }


def _at(values: Mapping[str, Any], step: Any) -> dict[str, Any]:
    """The arguments, with each of `_called` evaluated at `step`, or set to 0.0 if that is None."""
    return {**values, **{k: 0.0 if step is None else f(step) for k, f in _called(values).items()}}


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
