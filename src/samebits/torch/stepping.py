"""Steps a torch optimizer's flat state, and makes or mends the states that it lacks."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import torch

from samebits.optim.flat import FlatState
from samebits.optim.state import LeafState
from samebits.torch import entries, sharding
from samebits.torch.mending import Mended

States: TypeAlias = MutableMapping[torch.Tensor, Any]


class Stepper:
    """Takes steps, and remembers what it has found in the states, so as not to look each time."""

    def __init__(self) -> None:
        self._unread: dict[str, frozenset[Any]] = {}
        """For each parameter's name, the keys in its state that the step does not read."""
        self._fitting: list[Any] = []
        """The outline of the last sharded states that needed no mending."""

    def step(
        self, flat: FlatState, grads: Sequence[Any], states: States, is_probe: Callable[[], bool]
    ) -> None:
        """Try the step on the states as they are. If it refuses them, mend them and step again.

        A sharded step cannot be tried so: one process might refuse while another waits for it.
        """
        outline = [] if type(flat) is FlatState else _outline(flat, grads)
        if not outline or outline == self._fitting:
            tried = self._without_unread(flat)
            try:
                return _update(tried, grads, states, is_probe)
            except (TypeError, ValueError):
                # Only a state that does not fit proves that nothing has been written.
                held = (
                    i
                    for i in _taking_part(flat, [grad is not None for grad in grads])
                    if tried.states[i]
                )
                if outline or all(entries.fits(tried, i) for i in held):
                    raise
        mended = mend(flat, [grad is not None for grad in grads])
        self._fitting = [] if mended.changed else outline
        for i, others in mended.others.items():
            self._unread.pop(flat.names[i], None)
            if others:
                self._unread[flat.names[i]] = frozenset(others)
        with mended.kept_in(states):
            return _update(mended.flat, grads, states, is_probe)

    def _without_unread(self, flat: FlatState) -> FlatState:
        if not self._unread:
            return flat
        states = [
            {key: x for key, x in state.items() if key not in keys} or state if keys else state
            for state, keys in zip(flat.states, map(self._unread.get, flat.names), strict=True)
        ]
        return dataclasses.replace(flat, states=states)


def _outline(flat: FlatState, grads: Sequence[Any]) -> list[Any]:
    """All that decides whether states need mending."""
    arrays = flat.arrays()
    kinds = [[getattr(x, name, None) for x in arrays] for name in ("dtype", "shape", "device")]
    recipes = [recipe for recipe, _ in flat.recipes], flat.choices, flat.run.flags
    return [flat.names, recipes, list(map(type, grads)), list(map(tuple, flat.states)), kinds]


def mend(flat: FlatState, has_grad: Sequence[bool]) -> Mended:
    """Mend the leaves that take part in a step."""
    return Mended(flat, _taking_part(flat, has_grad))


def _taking_part(flat: FlatState, has_grad: Sequence[bool]) -> list[int]:
    return [i for i, has in enumerate(has_grad) if has or flat.run.flags.accumulate > 1]


def _update(
    flat: FlatState, grads: Sequence[Any], states: States, is_probe: Callable[[], bool]
) -> None:
    if all(flat.states):
        flat.step(grads, 1.0, in_place=True)
        return
    flat = dataclasses.replace(flat, states=list(flat.states))
    new = allocate(flat, [grad is not None for grad in grads])
    only_allocates = not states and is_probe()
    add(states, new)  # Before any weight moves, so that an interrupt finds valid states.
    try:
        if not only_allocates:
            flat.step(grads, 1.0, in_place=True)
    except (TypeError, ValueError):  # Bad input must leave no state of the wrong kind behind.
        for weight, state in new.items():
            if not any(int(state[k]) for k in ("step", "grad_count") if k in state):
                for key in state:
                    del states[weight][key]
                if not states[weight]:
                    del states[weight]
        raise


def allocate(flat: FlatState, wanted: Iterable[bool]) -> dict[torch.Tensor, LeafState]:
    """Give the wanted parameters a state in `flat` if they have none, and return those."""
    new = {}
    for i in itertools.compress(range(len(flat.weights)), wanted):
        if not flat.states[i]:
            sharding.refuse_flattened(flat.weights[i], flat.names[i])
            new[flat.weights[i]] = flat.states[i] = flat.initial_state(i)
    return new


def add(states: States, new: Mapping[torch.Tensor, LeafState]) -> None:
    """Enter new states beside whatever others keep for those parameters."""
    for weight, state in new.items():
        states.setdefault(weight, {}).update(state)
