"""DTensors: each process steps its own rows, and all of them agree on the norm and on overflow.

A shard of rows is contiguous in the whole tensor's row-major order, so one offset keys its noise.
A leaf whose rule sees all of it is stepped by one process instead.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from samebits.arrays import dtypes, interrupts
from samebits.arrays.torch import TORCH
from samebits.graph.node import BLOCK, Level
from samebits.optim import control
from samebits.optim.flat import FlatState
from samebits.optim.leaves import LeafTask
from samebits.optim.state import LeafState, buffer_spec, initial_leaf_state, leaf_slots, spec_of
from samebits.optim.step import StepTask, measures
from samebits.torch import owners
from samebits.torch.sharding import RowSplit, any_distributed


def flat_type(weights: Sequence[torch.Tensor]) -> type[FlatState]:
    """The kind of flat state for these weights."""
    return ShardedState if any_distributed(weights) else FlatState


class ShardedState(FlatState):
    """A flat state in which some weights are DTensors. Their buffers are sharded as they are."""

    def _layout(self, i: int) -> RowSplit:
        return RowSplit.of(self.weights[i], f"The parameter {self.names[i]!r}")

    def initial_state(self, i: int) -> LeafState:
        recipe, name = self.recipe(i), self.bare_names[i]
        part = self._layout(i).local(self.weights[i], f"The parameter {name!r}")
        state = initial_leaf_state(recipe, self.run.flags, part, name)
        return {slot: self._spread(i, slot, array) for slot, array in state.items()}

    def _spread(self, i: int, slot: str, part: torch.Tensor) -> Any:
        """Wrap a slot's local shard as a DTensor. Counts and `moments.shaped` stay plain."""
        weight, layout = spec_of(self.weights[i]), self._layout(i)
        slots = leaf_slots(self.recipe(i), self.run.flags, dtypes.real(weight.dtype))
        level = slots[slot][1] if slot in slots else Level.ELEMENT
        if level is Level.LEAF or isinstance(level, tuple):
            return part
        shape = buffer_spec(weight, dtypes.real(dtypes.name_of(part.dtype)), level).shape
        if level is Level.GROUP and len(shape) == 1 and layout.parts > 1:
            ours = weight.row_size * layout.rows(weight.shape[0], 0).stop
            if ours != BLOCK * layout.rows(shape[0], 0).stop:
                raise ValueError(
                    f"The {layout.parts} shards of {self.names[i]!r}, {weight}, would not hold "
                    f"equal runs of whole blocks of {BLOCK} int8 moments. Give it overrides="
                    f"{ {self.names[i]: {'moments': 'bfloat16'}} }."
                )
        return layout.spread(part, shape)

    def run_step(
        self,
        delta: bool,
        active: Sequence[bool] | None,
        grads: Sequence[Any],
        numbers: Sequence[Any],
        in_place: bool,
    ) -> None:
        flat, stages = (
            dataclasses.replace(self, run_state=dict(self.run_state)),
            measures(self.run.flags),
        )
        active = [grad is not None for grad in grads] if active is None else active
        gathered = [is_active and self._is_gathered(i) for i, is_active in enumerate(active)]
        stage = "update" if stages or any(gathered) else None
        if stage:
            flat._measure(list(stages), active, grads, numbers)
        run = functools.partial(flat.run_task, StepTask, delta, numbers=numbers, in_place=True)
        if not any(gathered):
            run(stage, active=active, inputs=grads)
            return
        run("check", active=active, inputs=grads)  # Or else an owner would raise alone.
        before = dataclasses.replace(flat, run_state=_copied(flat.run_state))
        active = [a and not g for a, g in zip(active, gathered, strict=True)]
        with interrupts.held():
            run(
                stage,
                active=active,
                inputs=[x if a else None for x, a in zip(grads, active, strict=True)],
            )
            before._step_on_owners(
                list(itertools.compress(itertools.count(), gathered)), grads, numbers
            )

    def _is_gathered(self, i: int) -> bool:
        """Whether a leaf is split, although its rule sees all of it."""
        return self.update(i).is_whole and self._layout(i).parts > 1

    def _step_on_owners(self, chosen: list[int], grads: Sequence[Any], numbers: Any) -> None:
        """Step each of some leaves on one process. The scalars of the run stay as they are."""

        def step(leaves: dict[int, LeafState]) -> None:
            whole = FlatState(**vars(self.only(list(leaves))))
            whole.states, whole.run_state = (
                list(map(dict, leaves.values())),
                _copied(self.run_state),
            )
            whole.weights = [state.pop("weight") for state in whole.states]
            given = {
                "inputs": [state.pop("grad", None) for state in whole.states],
                "numbers": numbers,
            }
            whole.run_task(
                StepTask, False, "update", active=[True] * len(leaves), in_place=True, **given
            )

        by_layout = collections.defaultdict[RowSplit, dict[int, owners.Leaf]](dict)
        for i in chosen:
            small = self.update(i).leaf.slots
            copied = {k: x for k, x in self.states[i].items() if k in small or not x.ndim}
            split = {k: x for k, x in self.states[i].items() if k not in copied}
            read = {} if grads[i] is None else {"grad": grads[i]}
            by_layout[self._layout(i)][i] = owners.Leaf(
                split | {"weight": self.weights[i]}, copied, read
            )
        for layout, leaves in by_layout.items():
            owners.visit(layout, leaves, step)
        TORCH.mark_written([self.weights[i] for i in chosen])

    def _measure(
        self, stages: list[str], active: Sequence[bool], grads: Sequence[Any], numbers: Any
    ) -> None:
        """Put `control.MEASURES`, reduced over processes, in the run's state. Sums are exact."""
        device = self.run_state["step"].device
        peaks = torch.zeros(len(control.PEAKS), dtype=torch.int32, device=device)
        totals = torch.zeros(2, len(control.FIRST_TOTALS), dtype=torch.int64, device=device)
        words = [*peaks, *totals.view(torch.int32).view(-1, 2)]
        self.run_state.update(zip(control.MEASURES, words, strict=True))
        if not stages:
            return

        layouts = list(map(self._layout, range(len(self.weights))))
        mesh, *others = {layout.mesh for layout in layouts} - {None}
        if others:
            raise ValueError(
                f"The parameters lie on several meshes, {mesh} and {others[0]} among them. "
                "max_grad_norm, loss_scale and skip_nonfinite need them on one."
            )
        counts = [layout.is_first_copy(mesh) for layout in layouts]
        active = [a and c for a, c in zip(active, counts, strict=True)]
        grads = [grad if c else None for grad, c in zip(grads, counts, strict=True)]
        for stage, sums in zip(stages, totals, strict=False):
            self.run_task(
                StepTask, False, stage, active=active, inputs=grads, numbers=numbers, in_place=True
            )
            for group in mesh.get_all_groups():
                if stage == "first":
                    dist.all_reduce(peaks, dist.ReduceOp.MAX, group)
                if self.run.flags.clips:
                    dist.all_reduce(sums, dist.ReduceOp.SUM, group)

    def run_task(
        self,
        kind: Callable[..., LeafTask],
        *details: object,
        inputs: Sequence[Any] | None = None,
        **options: Any,
    ) -> None:
        weights, states, parts = [], [], []
        for i, (name, weight) in enumerate(zip(self.names, self.weights, strict=True)):
            layout, given = self._layout(i), inputs[i] if inputs else None
            weights.append(layout.local(weight, f"The parameter {name!r}"))
            parts.append(layout.local(given, f"The gradient or master weight of {name!r}"))
            state = dict(self.states[i])
            small = self.update(i).leaf.slots if state else ()  # A frozen one may hold integers.
            state |= {
                k: layout.local(state[k], f"The {k} of {name!r}") for k in state if k not in small
            }
            if state and layout.parts > 1:
                offset = layout.rows(len(weight)).start * spec_of(weight).row_size
                state["offset"] = _int32(offset, weight.device)
            states.append(state)
        local, shapes = FlatState(**vars(self)), tuple(tuple(x.shape) for x in self.weights)
        local.weights, local.states = list(weights), list(map(dict, states))
        local.run_task(kind, *details, inputs=parts, shapes=shapes, **options)
        for i, (old, new) in enumerate(zip(states, local.states, strict=True)):
            changed = (slot for slot in new if new[slot] is not old.get(slot))
            self.states[i].update({slot: self._spread(i, slot, new[slot]) for slot in changed})
            if local.weights[i] is not weights[i]:
                self.weights[i] = self._spread(i, "weight", local.weights[i])


@functools.lru_cache(maxsize=4096)
def _int32(number: int, device: torch.device) -> torch.Tensor:
    array: torch.Tensor = TORCH.from_numpy(np.array(number).astype(np.int32), device)
    return array


def _copied(state: LeafState) -> LeafState:
    return {slot: x.clone() for slot, x in state.items()}
