"""Brings states that a script has edited, or whose weights were cast, into their storages."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

import torch

from samebits.arrays import interrupts
from samebits.optim.flat import FlatState
from samebits.optim.state import LeafState
from samebits.optim.weights import REMAINDERS
from samebits.torch import entries, sharding


class Mended:
    """A copy of a flat state, with the chosen leaves made fit for a step.

    The optimizer changes only in `kept_in`. With `packs=False` the leaves stay in the storages that
    they have, for the caller to convert.
    """

    def __init__(
        self, flat: FlatState, chosen: Iterable[int] | None = None, *, packs: bool = True
    ) -> None:
        self._params, everything = flat.weights, range(len(flat.weights))
        self.flat = flat = flat.only(everything)
        chosen = everything if chosen is None else chosen
        self.others = {i: entries.take_others(flat, i) for i in chosen}
        """For each chosen leaf, the entries that the step does not read."""
        self.changed = [i for i in self.others if flat.states[i] and not entries.fits(flat, i)]
        for i in self.changed:
            entries.tidy(flat, i)
            _fold(flat, i)
        if packs:
            pack(flat, self.changed)

    @contextlib.contextmanager
    def kept_in(self, states: MutableMapping[Any, Any]) -> Iterator[None]:
        """Write the changed leaves to `states` after the block, unless it raises before a step."""
        with interrupts.held() if self.changed else contextlib.nullcontext():
            try:
                yield
            except FloatingPointError:  # It is raised after a step.
                self._write(states)
                raise
            self._write(states)

    def _write(self, states: MutableMapping[Any, Any]) -> None:
        for i in self.changed:
            if self.flat.weights[i] is not (p := self._params[i]):
                sharding.assign(p.detach(), self.flat.weights[i], self.flat.names[i])
            state = states[p]  # A script may hold on to this dict.
            state.clear()
            state.update(self.flat.states[i] | self.others[i])


def _fold(flat: FlatState, i: int) -> None:
    """Give a weight that has been cast to a wide dtype the digits of its remainder.

    The remainder is dropped unless every element is still exactly a half. Otherwise the weight has
    changed since the remainder was made.
    """
    weight, state = flat.weights[i].detach(), flat.states[i]
    for key in state.keys() & REMAINDERS.keys():
        if weight.dtype in (halves := entries.halves_with(key, state[key])):
            return
        remainder = state.pop(key)
        for half in halves if weight.dtype in (torch.float32, torch.float64) else ():
            if not sharding.whole((weight.to(half) != weight).any()):
                old = entries.variant(flat, [i], weights=REMAINDERS[key], moments="float32")
                old.weights = [weight.to(half)]
                old.states = [old.initial_state(0) | {key: remainder}]
                flat.weights[i] = old.masters()[0].to(weight.dtype)
                return


def take_stray_remainder(flat: FlatState, i: int) -> LeafState:
    """Remove and return a remainder that the recipe does not keep, from a state after `tidy`."""
    state = flat.states[i]
    keys = [key for key in REMAINDERS if key in state and not entries.fits(flat, i, [key])]
    return {key: state.pop(key) for key in keys}


def pack(flat: FlatState, chosen: Iterable[int]) -> None:
    """Bring tidy states into their recipes' storages. What is in them already is not rounded."""
    chosen = [i for i in chosen if not entries.fits(flat, i)]
    if not chosen:
        return
    packed = entries.variant(flat, chosen)
    packed.convert()
    for i, weight, new in zip(chosen, packed.weights, packed.states, strict=True):
        if take_stray_remainder(flat, i):
            flat.weights[i] = weight
        old = flat.states[i]
        flat.states[i] = {k: old[k] if entries.fits(flat, i, [k]) else x for k, x in new.items()}
