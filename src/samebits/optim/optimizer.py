"""The functional optimizer: pure functions over trees of arrays."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

from samebits.arrays import arguments, interrupts, trees
from samebits.arrays.finding import find_library, library_of
from samebits.arrays.library import NUMPY, Array, under_dynamo, untraced
from samebits.arrays.trees import Structure, Tree
from samebits.optim import partitioning, settings
from samebits.optim.batch import Batch
from samebits.optim.names import bare_in_tree
from samebits.optim.rule import Rule
from samebits.optim.settings import BoundRecipe
from samebits.optim.state import (
    RUN_SPECS,
    LeafState,
    OptimizerState,
    initial_leaf_state,
    initial_run_state,
)
from samebits.optim.step import check_loss_scale

_FROM_INIT = "Pass the state that init made for these parameters."


class Optimizer:
    """An optimizer over trees of arrays. It holds no state and never changes.

    Make one with `samebits.adamw` or a sibling, or from your own `samebits.rule`. Beside its
    hyperparameters, each of them takes these keyword arguments.

    Args:
        weights: How a half-precision weight is kept: "master" (exactly a float32), "kahan",
            "master24", "stochastic" or "nearest". Wide weights ignore it.
        moments: How moments are kept: "float32" (the compute dtype), "bfloat16" or "int8".
        seed: The seed of the rounding noise. `init` puts it in the state.
        max_grad_norm: Scale the gradients down to this global norm. Pass inf to measure only.
        loss_scale: A `LossScale`, or a number for a fixed scale. Gradients are divided by it.
        skip_nonfinite: Leave out a step with an inf or NaN gradient. On with a `loss_scale`.
        accumulate: Step on every so-manyth call, with the mean of the gradients since.
        overrides: Hyperparameters or storages for the leaves whose names match a pattern, as in
            `{"*.bias": {"weight_decay": 0.0}}`. A later pattern wins.
        compiled: RunOptions fused kernels. False runs one operation at a time, to the same bits.
        numerics: Shortcuts that compiled kernels may take, at the cost of those same bits.
    """

    def __init__(self, rule: Rule, given: Mapping[str, Any]) -> None:
        if under_dynamo():  # The op of `step` will make the real optimizer, with all its checks.
            self._rule, self._values = rule, dict(given)
            return
        values = settings.with_defaults(rule, given)
        self._rule, self._run = rule, settings.run_options(values)
        self._settings: dict[tuple[str, ...], BoundRecipe] = {
            (): settings.bind_recipe(rule, values)
        }
        settings.check_overrides(rule, values)
        values["overrides"] = {key: dict(x) for key, x in (values["overrides"] or {}).items()}
        self._values = values

    @property
    def arguments(self) -> Mapping[str, Any]:
        """The hyperparameters and options, by name."""
        return types.MappingProxyType(self._values)

    def __repr__(self) -> str:
        shown = (
            f"{name}={value!r}"
            for name, value in self._values.items()
            if name not in settings.DEFAULTS
            or repr(value) not in (repr(settings.DEFAULTS[name]), "{}")
        )
        return f"{self._rule.name}({', '.join(shown)})"

    def init(self, params: Tree, *, master: Tree = None) -> OptimizerState:
        """The state for `params`, in their library and on their device.

        Args:
            params: A tree of floating or complex arrays, or of `jax.ShapeDtypeStruct`s.
            master: The same tree at full precision, from which `params` were rounded. The
                remainders then keep the digits that rounding lost.
        """
        if under_dynamo():
            return untraced(_init)(self, params, master)  # type: ignore[no-any-return]
        weights, structure = trees.flatten(params)
        weights = list(map(_concrete, weights))
        trees.require_distinct(structure.names)
        names = bare_in_tree(params, structure.names)
        settings.require_matches(self._values["overrides"], structure.names, names)
        chosen, choices = self._choose(params, structure, None)
        states = [
            initial_leaf_state(chosen[choice].recipe, self._run.flags, weight, name)
            for choice, weight, name in zip(choices, weights, names, strict=True)
        ]
        library = library_of(weights[0], "params") if weights else NUMPY
        device = library.device(weights[0]) if weights else None
        run_state = initial_run_state(self._run, library, device)
        batch = Batch(
            self._run, chosen, structure.names, choices, weights, states, run_state, names
        )
        if master is not None:
            batch.seed_remainders(like_params(structure, master, "master"))
        return state_of(batch, structure)

    def step(
        self,
        params: Tree,
        grads: Tree,
        state: OptimizerState,
        *,
        donate: bool = False,
        lr_scale: Any = 1.0,
    ) -> tuple[Tree, OptimizerState]:
        """The parameters and the state after one step.

        Args:
            params: The parameters.
            grads: Their gradients, which are only read. None leaves a parameter untouched.
            state: From `init` or from the last step.
            donate: Write the results into the arrays of `params` and `state` instead of new ones.
                If the call raises, those hold a whole run, from before the step or after it.
            lr_scale: Multiplies the learning rate, as the scale of a plateau does.
        """
        if under_dynamo():
            from samebits.targets import dynamo

            rest = self._rule, self._values, grads, donate, lr_scale
            return dynamo.call(_step, (params, state), rest, in_place=donate)  # type: ignore[no-any-return]
        batch, structure = self._batch(params, state)
        step = functools.partial(
            batch.step,
            like_params(structure, grads, "grads"),
            arguments.hyperparameter("lr_scale", lr_scale, arguments.NOT_NEGATIVE),
            in_place=arguments.flag("donate", donate),
        )
        library = find_library(state.step)
        if not donate or library is None or library.mutable:
            step()
            return structure.unflatten(batch.weights), state_of(batch, structure, state)
        donated = batch.arrays()
        try:
            with interrupts.held() as signals:
                step()
                if signals:
                    _hand_back(donated, batch)
            return structure.unflatten(batch.weights), state_of(batch, structure, state)
        except BaseException:
            _hand_back(donated, batch)
            raise

    def master_params(self, params: Tree, state: OptimizerState) -> Tree:
        """The weights at full precision: float32 for half weights, and a copy of the others."""
        batch, structure = self._batch(params, state)
        return structure.unflatten(batch.masters())

    def load_master_params(
        self, params: Tree, state: OptimizerState, master: Tree
    ) -> tuple[Tree, OptimizerState]:
        """Parameters and state that hold the weights `master`: the inverse of `master_params`."""
        batch, structure = self._batch(params, state)
        batch.load_masters(like_params(structure, master, "master"), in_place=False)
        return structure.unflatten(batch.weights), state_of(batch, structure, state)

    def convert(self, params: Tree, state: OptimizerState) -> tuple[Tree, OptimizerState]:
        """Parameters and state of the same rule, moved from any storage to this optimizer's.

        A loss scale that does not fit this optimizer's `loss_scale` starts anew.
        """
        batch, structure = self._batch(params, state)
        batch.convert()
        return structure.unflatten(batch.weights), state_of(batch, structure)

    def check(self, state: OptimizerState) -> None:
        """Raise FloatingPointError if gradients overflow with the loss scale at its floor.

        A step on the CPU calls this itself. Call it now and then after steps that are traced or
        run on an accelerator.
        """
        check_loss_scale(self._run, run_state_of(state), trees.flatten(state.counts)[1].names)

    def _choose(
        self, params: Tree, structure: Structure, step: Any
    ) -> tuple[list[BoundRecipe], Sequence[int]]:
        """The settings that the leaves follow, and which of them each leaf does.

        `step` is the count at which to evaluate schedules, or None if no number will be used.
        """
        kinds, choices = self._classify(params, structure)
        for patterns in kinds:
            if patterns not in self._settings:
                self._settings[patterns] = settings.overridden(self._rule, self._values, patterns)
        return [self._settings[patterns] for patterns in kinds], choices

    def _classify(
        self, params: Tree, structure: Structure
    ) -> tuple[list[tuple[str, ...]], list[int]]:
        patterns = tuple(self._values["overrides"])
        return settings.classify(patterns, structure.names, bare_in_tree(params, structure.names))

    def _batch(self, params: Tree, state: OptimizerState) -> tuple[Batch, Structure]:
        run_state = run_state_of(state)
        weights, structure = trees.flatten(params)
        states: list[LeafState] = [{} for _ in weights]
        for slot, tree in slot_trees(state).items():
            if partitioning.are_possible(structure):
                tree = partitioning.copied(params, tree)
            arrays = structure.leaves_of(tree, "The state", _FROM_INIT)
            for leaf, array in zip(states, arrays, strict=True):
                if array is not None:
                    leaf[slot] = array
        chosen, choices = self._choose(params, structure, state.step)
        names = bare_in_tree(params, structure.names)
        batch = Batch(
            self._run, chosen, structure.names, choices, weights, states, run_state, names
        )
        return batch, structure


def _concrete(weight: Any) -> Any:
    """Zeros in place of a mere shape, sharded as it says."""
    jax = sys.modules.get("jax")
    return jax.numpy.zeros_like(weight) if jax and type(weight) is jax.ShapeDtypeStruct else weight


def _hand_back(donated: Sequence[Array], batch: Batch) -> None:
    """Let the arrays that JAX has consumed stand for the results, which the caller may not get."""
    writers = [
        library.writer(old, new)
        for old, new in zip(donated, batch.arrays(), strict=True)
        if old is not new and not (library := library_of(new, "A result")).is_traced(new)
    ]
    interrupts.together(writers)


def _init(traced: Optimizer, params: Tree, master: Tree) -> OptimizerState:
    return Optimizer(traced._rule, traced._values).init(params, master=master)


def _step(subject: Tree, rest: Tree) -> Tree:
    (params, state), (rule, values, grads, donate, lr_scale) = subject, rest
    return Optimizer(rule, values).step(params, grads, state, donate=donate, lr_scale=lr_scale)


def like_params(structure: Structure, tree: Tree, label: str) -> list[Any]:
    """What a tree of gradients, or the like, holds for each parameter."""
    return structure.leaves_of(tree, label, "Give an array, or None, for each parameter.")


def run_state_of(state: OptimizerState) -> dict[str, Any]:
    """The scalars of a state by name."""
    if not isinstance(state, OptimizerState):
        raise TypeError(
            f"state must be an OptimizerState, got a {type(state).__name__}. {_FROM_INIT}"
        )
    return dict(zip(RUN_SPECS, state, strict=False))


def slot_trees(state: OptimizerState) -> dict[str, Tree]:
    """The trees of a state, by the name that each leaf has for its part."""
    return {"step": state.counts, "identity": state.identities, **state.buffers}


def state_of(
    batch: Batch, structure: Structure, like: OptimizerState | None = None
) -> OptimizerState:
    """The state of a batch, as trees. They have Flax's annotations as those of `like` do."""

    def tree(slot: str) -> Tree:
        made = structure.unflatten([state.get(slot) for state in batch.states])
        if not partitioning.are_possible(structure):
            return made
        if like:
            return partitioning.copied(slot_trees(like)[slot], made)
        return partitioning.fitted(structure.unflatten(batch.weights), made)

    slots = set().union(*batch.states) - {"step", "identity"}
    buffers = {slot: tree(slot) for slot in sorted(slots)}
    return OptimizerState(
        **batch.run_state, counts=tree("step"), identities=tree("identity"), buffers=buffers
    )
