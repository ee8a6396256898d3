"""DTensors: each process steps its own rows, and all of them agree on the norm and on overflow.

A shard of rows is one run of the whole tensor's row-major order, so one offset keys its noise.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from samebits.arrays import dtypes
from samebits.arrays.modules import imported
from samebits.arrays.torch import TORCH
from samebits.graph.node import BLOCK, Level
from samebits.optim import control
from samebits.optim.flat import FlatState
from samebits.optim.leaves import LeafTask
from samebits.optim.state import LeafState, buffer_spec, initial_leaf_state, leaf_slots, spec_of
from samebits.optim.step import StepTask, measures
from samebits.targets.program import Spec

_MODULE = "torch.distributed.tensor"


def is_distributed(x: object) -> bool:
    """Whether `x` is a DTensor."""
    module = imported(_MODULE)
    return module is not None and isinstance(x, module.DTensor)


def has_peers() -> bool:
    """Whether this is one of several processes."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def whole(x: Any) -> Any:
    """A plain tensor with all of `x`. Every process must call this."""
    return x.full_tensor() if is_distributed(x) else x


def local_part(x: Any) -> Any:
    """The plain tensor that this process has of `x`."""
    return x._local_tensor if is_distributed(x) else x


def flat_type(weights: Sequence[torch.Tensor]) -> type[FlatState]:
    """The kind of flat state for these weights."""
    module = imported(_MODULE)
    sharded = module is not None and module.DTensor in set(map(type, weights))
    return ShardedState if sharded else FlatState


def refuse_flattened(weight: torch.Tensor, name: str) -> None:
    """Raise for a parameter of FSDP1, whose shards look like whole tensors."""
    if getattr(weight, "_fsdp_flattened", False) or getattr(weight, "_is_flat_param", False):
        raise ValueError(
            f"The parameter {name!r} belongs to FullyShardedDataParallel, which hides its shape "
            "and place from the optimizer. Use FSDP2 (torch.distributed.fsdp.fully_shard)."
        )


def assign(target: Any, source: Any, label: str) -> None:
    """Copy into a plain or distributed tensor, from one laid out alike or from a plain one."""
    layout = RowSplit.of(target, label)
    parts = layout.local(target, label), layout.local(source.detach(), label)
    for part in parts:
        TORCH.require(part, label)
    parts[0].copy_(parts[1])


@dataclasses.dataclass(frozen=True)
class RowSplit:
    """How the rows of a tensor are dealt out. A plain tensor has no mesh."""

    mesh: Any = None
    placements: tuple[Any, ...] = ()
    parts: int = 1
    part: int = 0

    @staticmethod
    def of(x: Any, label: str) -> RowSplit:
        if not is_distributed(x):
            return RowSplit()
        mesh, placements = x.device_mesh, tuple(x.placements)
        axes = [i for i, placement in enumerate(placements) if not placement.is_replicate()]
        rows = imported(_MODULE).Shard
        if len(axes) > 1 or any(type(placements[i]) is not rows or placements[i].dim for i in axes):
            raise ValueError(
                f"{label} is placed as {placements}, which is not supported. Use Replicate(), and "
                "Shard(0) on at most one axis of the mesh, as FSDP2 and HSDP do."
            )
        if not axes:
            return RowSplit(mesh, placements)
        return RowSplit(mesh, placements, mesh.size(axes[0]), mesh.get_local_rank(axes[0]))

    def rows(self, count: int, part: int | None = None) -> slice:
        """The rows of a part, by default this one, as torch.chunk deals them."""
        each, part = -(-count // self.parts), self.part if part is None else part
        return slice(min(each * part, count), min(each * (part + 1), count))

    def is_first_copy(self, mesh: Any) -> bool:
        """Whether this process comes first among those that hold the same rows."""
        pairs = zip(self.placements or [None] * mesh.ndim, mesh.get_coordinate(), strict=True)
        return not any(place and (p is None or p.is_replicate()) for p, place in pairs)

    def local(self, x: Any, label: str) -> Any:
        """This process's part of a tensor that is laid out so, or of a whole one."""
        if not is_distributed(x):
            return x[self.rows(len(x))] if self.parts > 1 and x is not None and x.ndim else x
        if (x.device_mesh, tuple(x.placements)) != (self.mesh, self.placements):
            raise ValueError(
                f"{label} is placed as {tuple(x.placements)} on {x.device_mesh}, but should be "
                f"{f'{self.placements} on {self.mesh}' if self.mesh else 'a plain tensor'}. "
                "Redistribute it."
            )
        with torch.no_grad():
            part = x.to_local()
        if x.ndim and len(part) != len(range(len(x))[self.rows(len(x))]):
            raise ValueError(
                f"{label} is not split as torch.chunk would split it. Redistribute it."
            )
        return part

    def spread(self, part: torch.Tensor, shape: Sequence[int]) -> Any:
        """The inverse of `local`. `from_local` would move a shard that is offloaded to the CPU."""
        if self.mesh is None:
            return part
        stride, specs = torch.empty(shape, device="meta").stride(), imported(_MODULE)._dtensor_spec
        meta = specs.TensorMeta(torch.Size(shape), stride, part.dtype)
        spec = specs.DTensorSpec(self.mesh, self.placements, meta)
        return imported(_MODULE).DTensor(part, spec, requires_grad=False)


class ShardedState(FlatState):
    """Some of its weights are DTensors, as are the arrays of their states but scalars."""

    def _layout(self, i: int) -> RowSplit:
        return RowSplit.of(self.weights[i], f"The parameter {self.names[i]!r}")

    def initial_state(self, i: int) -> LeafState:
        recipe, name = self.recipe(i), self.bare_names[i]
        part = self._layout(i).local(self.weights[i], f"The parameter {name!r}")
        state = initial_leaf_state(recipe, self.run.flags, part, name)
        return {slot: self._spread(i, slot, array) for slot, array in state.items()}

    def _spread(self, i: int, slot: str, part: torch.Tensor) -> Any:
        """An array of a weight's state, or another one of its shape, laid out as the weight is."""
        weight, layout = spec_of(self.weights[i]), self._layout(i)
        slots = leaf_slots(self.recipe(i), self.run.flags, dtypes.real(weight.dtype))
        level = slots[slot][1] if slot in slots else Level.ELEMENT
        if level is Level.LEAF:
            return part
        shape = buffer_spec(weight, dtypes.real(dtypes.name_of(part.dtype)), level).shape
        if level is Level.GROUP and len(shape) == 1 and layout.parts > 1:
            ours = _row(weight) * layout.rows(weight.shape[0], 0).stop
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
        flat, stage = dataclasses.replace(self, run_state=dict(self.run_state)), None
        if stages := measures(self.run.flags):
            flat._measure(list(stages), active, grads, numbers)
            stage = "update"
        flat.run_task(
            StepTask, delta, stage, active=active, inputs=grads, numbers=numbers, in_place=True
        )

    def _measure(
        self, stages: list[str], active: Sequence[bool] | None, grads: Sequence[Any], numbers: Any
    ) -> None:
        """Leave the measures of all processes in the run's state. As integers they add exactly."""
        layouts = list(map(self._layout, range(len(self.weights))))
        mesh, *others = {layout.mesh for layout in layouts} - {None}
        if others:
            raise ValueError(
                f"The parameters lie on several meshes, {mesh} and {others[0]} among them. "
                "max_grad_norm, loss_scale and skip_nonfinite need them on one."
            )
        device = self.run_state["step"].device
        peaks = torch.zeros(len(control.PEAKS), dtype=torch.int32, device=device)
        totals = torch.zeros(2, len(control.FIRST_TOTALS), dtype=torch.int64, device=device)
        words = [*peaks, *totals.view(torch.int32).view(-1, 2)]
        self.run_state.update(zip(control.MEASURES, words, strict=True))

        counts = [layout.is_first_copy(mesh) for layout in layouts]
        active = active and [a and c for a, c in zip(active, counts, strict=True)]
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
            state = {k: layout.local(x, f"The {k} of {name!r}") for k, x in self.states[i].items()}
            if state and layout.parts > 1:
                offset = layout.rows(len(weight)).start * _row(spec_of(weight))
                state["offset"] = _int32(offset, weight.device)
            states.append(state)
        local = FlatState(**vars(self))
        local.weights, local.states = list(weights), list(map(dict, states))
        local.run_task(kind, *details, inputs=parts, **options)
        for i, (old, new) in enumerate(zip(states, local.states, strict=True)):
            changed = (slot for slot in new if new[slot] is not old.get(slot))
            self.states[i].update({slot: self._spread(i, slot, new[slot]) for slot in changed})
            if local.weights[i] is not weights[i]:
                self.weights[i] = self._spread(i, "weight", local.weights[i])


def _row(spec: Spec) -> int:
    return Spec(spec.dtype, spec.shape[1:]).size


@functools.lru_cache(maxsize=4096)
def _int32(number: int, device: torch.device) -> torch.Tensor:
    array: torch.Tensor = TORCH.from_numpy(np.array(number).astype(np.int32), device)
    return array
