"""The functional optimizer: pure functions over trees of arrays."""

from __future__ import annotations

import functools
import types
from collections.abc import Mapping
from typing import Any

from samebits.arrays import arguments, trees
from samebits.arrays.library import under_dynamo, untraced
from samebits.arrays.trees import Tree
from samebits.optim import settings
from samebits.optim.nested import NestedState, run_state_of
from samebits.optim.rule import Rule
from samebits.optim.state import OptimizerState
from samebits.optim.step import check_loss_scale


class Optimizer:
    """An optimizer over trees of arrays. It holds no state and never changes.

    Make one with `samebits.adamw` or a sibling, or from your own `samebits.rule`. Beside its
    hyperparameters, each of them takes these keyword arguments.

    - `weights`: How a half-precision weight is kept: "master" (exactly a float32), "kahan",
      "master24", "stochastic" or "nearest". Wide weights ignore it.
    - `moments`: How moments are kept: "float32" (the compute dtype), "bfloat16" or "int8".
    - `seed`: The seed of the rounding noise. `init` puts it in the state.
    - `max_grad_norm`: Scale the gradients down to this global norm. Pass inf to measure only.
    - `loss_scale`: A `LossScale`, or a number for a fixed scale. Gradients are divided by it.
    - `skip_nonfinite`: Skip a step that has an inf or NaN gradient. By default, on if there is a
      `loss_scale`.
    - `accumulate`: Average the gradients of this many calls, and step on the last of them.
    - `overrides`: Hyperparameters or storages for the leaves whose names match a pattern, as in
      `{"*.bias": {"weight_decay": 0.0}}`. A later pattern wins.
    - `compiled`: Run fused kernels. False runs one operation at a time, to the same bits.
    - `numerics`: Shortcuts that compiled kernels may take, at the cost of reproducible bits.
    """

    def __init__(self, rule: Rule, given: Mapping[str, Any]) -> None:
        if under_dynamo():  # The op of `step` will make the real optimizer, with all its checks.
            self._rule, self._values = rule, dict(given)
            return
        values = settings.with_defaults(rule, given)
        self._rule, self._run = rule, settings.run_options(values)
        self._settings: dict[tuple[str, ...], settings.BoundRecipe] = {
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
        flat = NestedState.without_state(
            self._rule, self._values, self._run, params, self._settings
        )
        settings.require_matches(self._values["overrides"], flat.names, flat.bare_names)
        flat.start()
        if master is not None:
            flat.seed_remainders(flat.leaves_of(master, "master"))
        return flat.state()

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
                If the call raises, they all hold the old values or all hold the new ones.
            lr_scale: Multiplies the learning rate, as the scale of a plateau does.
        """
        if under_dynamo():
            from samebits.targets import dynamo

            rest = self._rule, self._values, grads, donate, lr_scale
            return dynamo.call(_step, (params, state), rest, in_place=donate)  # type: ignore[no-any-return]
        flat = self._flatten(params, state)
        step = functools.partial(
            flat.step,
            flat.leaves_of(grads, "grads"),
            arguments.hyperparameter("lr_scale", lr_scale, arguments.NOT_NEGATIVE),
        )
        return flat.after(step, state, donate)

    def master_params(self, params: Tree, state: OptimizerState) -> Tree:
        """The weights at full precision: float32 for half weights, and a copy of the others."""
        flat = self._flatten(params, state)
        return flat.structure.unflatten(flat.masters())

    def load_master_params(
        self, params: Tree, state: OptimizerState, master: Tree
    ) -> tuple[Tree, OptimizerState]:
        """Parameters and state that hold the weights `master`: the inverse of `master_params`."""
        flat = self._flatten(params, state)
        flat.load_masters(flat.leaves_of(master, "master"), in_place=False)
        return flat.params(), flat.state(like=state)

    def convert(self, params: Tree, state: OptimizerState) -> tuple[Tree, OptimizerState]:
        """Parameters and state of the same rule, moved from any storage to this optimizer's.

        A loss scale that this optimizer's `loss_scale` cannot reach is reset to the initial one.
        """
        flat = self._flatten(params, state)
        flat.convert()
        return flat.params(), flat.state()

    def check(self, state: OptimizerState) -> None:
        """Raise FloatingPointError if gradients overflow with the loss scale at its floor.

        A step on the CPU calls this itself. Call it now and then after steps that are traced or
        run on an accelerator.
        """
        check_loss_scale(self._run, run_state_of(state), trees.flatten(state.counts)[1].names)

    def _flatten(self, params: Tree, state: OptimizerState) -> NestedState:
        return NestedState.of(self._rule, self._values, self._run, params, state, self._settings)


def _init(traced: Optimizer, params: Tree, master: Tree) -> OptimizerState:
    return Optimizer(traced._rule, traced._values).init(params, master=master)


def _step(subject: Tree, rest: Tree) -> Tree:
    (params, state), (rule, values, grads, donate, lr_scale) = subject, rest
    return Optimizer(rule, values).step(params, grads, state, donate=donate, lr_scale=lr_scale)
