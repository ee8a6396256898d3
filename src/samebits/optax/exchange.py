"""Moves the state of our gradient transformations to and from the functional form and optax's."""

from __future__ import annotations

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from samebits.arrays import trees
from samebits.arrays.finding import library_of
from samebits.arrays.trees import Tree
from samebits.optax.transform import State, Transformation
from samebits.optim.nested import run_state_of
from samebits.optim.rules.adam import ADAM
from samebits.optim.state import OptimizerState, spec_of

_Kind = TypeVar("_Kind")
_SCHEDULED = (  # By name, since optax does not export them all.
    "ScaleByScheduleState",
    "WeightDecaySchedule",
    "WrappedScheduleState",
    "InjectHyperparamsState",
    "InjectStatefulHyperparamsState",
)


def to_functional(state: Tree) -> OptimizerState:
    """The `OptimizerState` in the state of one of our transformations, or of a chain with it."""
    found = _only(state, State).optimizer
    return found._replace(buffers={k: x for k, x in found.buffers.items() if jax.tree.leaves(x)})


def from_functional(state: OptimizerState, like: Tree) -> Tree:
    """An optax state that holds a functional `state`, whose arrays may be of any library.

    `like` is a state from `init`, and supplies all the rest. Leaves are matched by name, and placed
    and sharded as those of `like` are.
    """
    run_state_of(state)
    ours, given = _only(like, State), trees.by_name(state)
    leaves, structure = trees.flatten(ours.optimizer)
    for name in sorted(given.keys() ^ set(structure.names)):
        raise ValueError(
            f"Only {'state' if name in given else 'like'} has {name!r}. Make both for parameters "
            "of the same names and dtypes, with the same options."
        )
    arrays = []
    for name, leaf in zip(structure.names, leaves, strict=True):
        library, array = library_of(given[name], name), given[name]
        if spec_of(array) != spec_of(leaf):
            raise ValueError(
                f"{name!r} is {spec_of(array)} in state, but {spec_of(leaf)} in like. They belong "
                "to different models."
            )
        array = jnp.array(array if library.name == "JAX" else library.to_numpy(array))
        arrays.append(jax.device_put(array, leaf.sharding) if leaf.committed else array)
    return _replaced(like, State, ours._replace(optimizer=structure.unflatten(arrays)))


def from_stock(tx: optax.GradientTransformation, stock_state: Tree, params: Tree) -> State:
    """Convert a state of optax's `adam` or `adamw` into one for `tx`, our `adam` or `adamw`."""
    stock, fresh = _only(stock_state, optax.ScaleByAdamState), tx.init(params)
    optimizer = _adam(tx)
    flat = optimizer.flatten(params, fresh.optimizer)
    mu, nu = (flat.leaves_of(tree, "stock_state") for tree in (stock.mu, stock.nu))
    flat.states = [
        {"step": jnp.array(stock.count), "identity": state["identity"]}
        | {"exp_avg": jnp.array(m), "exp_avg_sq": jnp.array(v)}
        for state, m, v in zip(flat.states, mu, nu, strict=True)
    ]
    flat.run_state["step"] = jnp.array(stock.count)
    flat.convert()
    return State(optimizer.pad(flat.state(), flat.structure), fresh.plateau)


def to_stock(tx: optax.GradientTransformation, state: Tree, params: Tree, *, like: Tree) -> Tree:
    """Convert the state of `tx`, our `adam` or `adamw`, into one for optax's own.

    `like` is a state of optax's optimizer, and gives the structure and dtypes. Its schedules are
    set to our count of steps. Remainders are dropped.
    """
    stock, ours = _only(like, optax.ScaleByAdamState), to_functional(state)
    flat = _adam(tx).flatten(params, ours)
    moments = flat.moments()
    for name, leaf, weight in zip(flat.names, moments, flat.weights, strict=True):
        if int(leaf["step"]) != int(ours.step) or jnp.iscomplexobj(weight):
            raise ValueError(
                f"optax cannot go on from the state of {name!r}, {spec_of(weight)} at step "
                f"{leaf['step']} of {ours.step}: it keeps one count for all leaves, and one "
                "square for both parts of a complex number."
            )

    def like_stock(slot: str, tree: Tree) -> Tree:
        pairs = zip(moments, flat.leaves_of(tree, "like"), strict=True)
        return flat.structure.unflatten(jnp.array(leaf[slot], old.dtype) for leaf, old in pairs)

    mu, nu = like_stock("exp_avg", stock.mu), like_stock("exp_avg_sq", stock.nu)
    like = _replaced(
        like, optax.ScaleByAdamState, optax.ScaleByAdamState(jnp.array(ours.step), mu, nu)
    )
    return _at_count(like, ours.step)


def _at_count(node: Tree, count: Any) -> Tree:
    """An optax state with the count of each of its schedules set to `count`."""
    children, structure = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
    if children and children[0] is node:
        return node
    node = jax.tree.unflatten(structure, [_at_count(child, count) for child in children])
    return node._replace(count=jnp.array(count)) if type(node).__name__ in _SCHEDULED else node


def _adam(tx: Any) -> Transformation:
    optimizer = getattr(getattr(tx, "init", None), "__self__", None)
    if not isinstance(optimizer, Transformation) or not optimizer.follows(ADAM):
        raise TypeError("tx must be what samebits.optax.adam or adamw returned, not a chain of it.")
    return optimizer


def _only(tree: Tree, kind: type[_Kind]) -> _Kind:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    found = [node for node in nodes if isinstance(node, kind)]
    if len(found) != 1:
        raise ValueError(
            f"The state holds {len(found)} of {kind.__module__}.{kind.__name__}. Pass a state, or "
            "the part of one, that holds exactly one."
        )
    return found[0]


def _replaced(tree: Tree, kind: type, new: Any) -> Tree:
    return jax.tree.map(
        lambda node: new if isinstance(node, kind) else node,
        tree,
        is_leaf=lambda node: isinstance(node, kind),
    )
