"""The functional moving average of the weights."""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import optree

from samebits.arrays import trees
from samebits.arrays.finding import library_of
from samebits.arrays.library import Array, under_dynamo, untraced
from samebits.arrays.trees import Tree
from samebits.optim.averaging import AverageOptions, follow
from samebits.optim.nested import NestedState
from samebits.optim.rules.sgd import SGD
from samebits.optim.state import LeafState, OptimizerState
from samebits.optim.weights import REMAINDERS


class EMAState(NamedTuple):
    """A tree of arrays whose structure, shapes and dtypes never change.

    Attributes:
        average: The averages, as a model can use them.
        storage: Their remainders and the keys of their rounding noise. Its `step` counts updates.
    """

    average: Tree
    storage: OptimizerState


class EMA:
    """A moving average over trees of arrays. It holds no state. `samebits.ema` makes one."""

    def __init__(self, options: AverageOptions) -> None:
        self._options = options

    def __repr__(self) -> str:
        return repr(self._options).replace(AverageOptions.__name__, "ema", 1)

    def init(self, params: Tree, optimizer_state: Any = None) -> EMAState:
        """An average that starts at `params`, or with `optimizer_state` at their master weights."""
        if under_dynamo():
            return untraced(EMA.init)(self, params, optimizer_state)  # type: ignore[no-any-return]
        flat = NestedState.without_state(SGD, self._options.values, self._options.run, params)
        flat.make_concrete()
        followed = flat.weights
        flat.weights = [self._zeros_for(flat, i) for i in range(len(followed))]
        flat.start()
        follow(flat, followed, _states(flat, optimizer_state), None, in_place=False)
        return EMAState(flat.params(), flat.state())

    def update(
        self,
        state: EMAState,
        params: Tree,
        optimizer_state: Any = None,
        *,
        decay: Any = None,
        donate: bool = False,
    ) -> EMAState:
        """The state after `average = decay * average + (1 - decay) * params`.

        Args:
            state: From `init` or from the last update.
            params: The parameters, which are only read. None leaves an average untouched.
            optimizer_state: The state of the samebits optimizer, functional or optax, that steps
                `params`. With it the average follows the master weights, not the rounded `params`.
            decay: For this update alone, as a warm-up needs. It may be traced.
            donate: Write the results into the arrays of `state` instead of new ones.
        """
        if under_dynamo():
            given = self, state, params, optimizer_state
            return untraced(EMA.update)(*given, decay=decay, donate=donate)  # type: ignore[no-any-return]
        flat, decay = self._flatten(state), self._options.decay_or(decay)
        followed = flat.structure.leaves_of(params, "params", "Pass the tree that init was given.")
        move = functools.partial(follow, flat, followed, _states(flat, optimizer_state), decay)
        return EMAState(*flat.after(move, state.storage, donate))

    def value(self, state: EMAState) -> Tree:
        """The averages, to use in place of the parameters. They are the state's own arrays."""
        return _checked(state).average

    def master_params(self, state: EMAState) -> Tree:
        """Copies of the averages at full precision."""
        flat = self._flatten(state)
        return flat.structure.unflatten(flat.masters())

    def _zeros_for(self, flat: NestedState, i: int) -> Array:
        weight, label = flat.weights[i], f"The parameter {flat.names[i]!r}"
        (library := library_of(weight, label)).require(weight, label)
        flat.recipe(i)  # It refuses what cannot be trained.
        weight, dtype = library.plain(weight), self._options.dtype_for(weight)
        with library.unwatched():
            return library.zeros(tuple(weight.shape), dtype, weight)

    def _flatten(self, state: EMAState) -> NestedState:
        return NestedState.of(SGD, self._options.values, self._options.run, *_checked(state))


def ema(
    decay: Any = 0.999,
    *,
    weights: str = "master",
    dtype: Any = None,
    seed: int = 0,
    compiled: bool = True,
) -> EMA:
    """An exponential moving average of the weights. It starts from those that `init` gets.

    Args:
        decay: The share of the old average in the new one, from 0 to 1.
        weights: How a half-precision average is kept; see `Optimizer`.
        dtype: The dtype of the real averages. By default, each parameter's own.
        seed: The seed of the rounding noise.
        compiled: Run a fused kernel. False runs one operation at a time, to the same bits.
    """
    return EMA(AverageOptions.checked(decay, weights, dtype, seed, compiled))


def _checked(state: EMAState) -> EMAState:
    if not isinstance(state, EMAState):
        raise TypeError(
            f"state must be an EMAState, got a {type(state).__name__}. Pass what init or the last "
            "update returned, and pass it first."
        )
    return state


def _states(flat: NestedState, given: Any) -> list[LeafState]:
    """Each leaf's remainder, from the `OptimizerState`s within `given`, such as an optax state."""
    states: dict[str, LeafState] = {name: {} for name in flat.names}
    leaves = optree.tree_leaves(given, is_leaf=lambda x: isinstance(x, OptimizerState))
    if not (found := [x for x in leaves if isinstance(x, OptimizerState)]) and given is not None:
        raise TypeError(
            f"optimizer_state is a {type(given).__name__} that holds no state of our optimizers. "
            "Pass that state, such as the opt_state of a TrainState, or for others leave it out."
        )
    for state, slot in itertools.product(found, REMAINDERS):
        for name, remainder in trees.by_name(state.buffers.get(slot)).items():
            if name not in states:
                raise ValueError(
                    f"optimizer_state has {name!r}, but params has not. Pass the state of the "
                    "optimizer that steps just this tree."
                )
            states[name][slot] = remainder
    return list(states.values())
