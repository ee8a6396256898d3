"""Gathers the shards of a leaf on one process, its owner, and scatters them again.

A rule that sees a whole tensor needs that. Each process then does its share of the arithmetic, and
holds only a few whole leaves at a time.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from samebits.torch.sharding import RowSplit, local_part

Tensors: TypeAlias = dict[str, torch.Tensor]
Parcels: TypeAlias = list[list[torch.Tensor]]
"""Some tensors for each process of a group."""

_LEAST_ROUND = 2**22
_ALIGNMENT = 16


class Leaf(NamedTuple):
    """The tensors of a leaf, by slot."""

    split: Tensors
    copied: Tensors
    """The tensors that are replicated on every process."""
    read: Tensors
    """Sharded tensors that are only read, and so are not sent back."""


@torch.no_grad()
def visit(
    layout: RowSplit, leaves: Mapping[int, Leaf], change: Callable[[dict[int, Tensors]], None]
) -> None:
    """Have the owners `change` whole leaves in place. Every process must call this."""
    sizes = {i: leaf.split["weight"].numel() for i, leaf in leaves.items()}
    for owned in _rounds(sizes, layout.parts):
        shards = [[leaves[i] for i in each] for each in owned]
        wholes = [
            Leaf(_room_for(x.split), x.copied, _room_for(x.read)) for x in shards[layout.part]
        ]
        _exchange(layout, *_parcels(layout, shards, wholes, lambda x: x.split | x.read))
        if wholes:
            pairs = zip(owned[layout.part], wholes, strict=True)
            change({i: x.split | x.copied | x.read for i, x in pairs})
        received, sent = _parcels(layout, shards, wholes, lambda x: x.split)
        for part, (inbox, outbox) in enumerate(zip(received, sent, strict=True)):
            inbox += [x for leaf in shards[part] for x in _in_order(leaf.copied)]
            outbox += [x for leaf in wholes for x in _in_order(leaf.copied)]
        _exchange(layout, sent, received)


def _parcels(
    layout: RowSplit, shards: list[list[Leaf]], wholes: list[Leaf], pick: Callable[[Leaf], Tensors]
) -> tuple[Parcels, Parcels]:
    """For each process: our rows of the leaves that it owns, and its rows of those that we own."""

    def tensors(leaves: list[Leaf]) -> list[torch.Tensor]:
        return [x for leaf in leaves for x in _in_order(pick(leaf))]

    return (
        [[layout.local(x, "A tensor") for x in tensors(leaves)] for leaves in shards],
        [[x[layout.rows(len(x), part)] for x in tensors(wholes)] for part in range(layout.parts)],
    )


def _in_order(tensors: Tensors) -> list[torch.Tensor]:
    return [tensors[slot] for slot in sorted(tensors)]


def _room_for(tensors: Tensors) -> Tensors:
    return {k: local_part(x).new_empty(x.shape) for k, x in tensors.items()}


def _rounds(sizes: Mapping[int, int], processes: int) -> list[list[list[int]]]:
    """For each round and process, the leaves that it owns, up to a limit on their total size."""
    limit, found = max([_LEAST_ROUND, *sizes.values()]), list[list[list[int]]]()
    loads = [limit + 1]
    for leaf in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if min(loads) + sizes[leaf] > limit:
            loads = [0] * processes
            found.append([[] for _ in loads])
        owner = loads.index(min(loads))
        found[-1][owner].append(leaf)
        loads[owner] += sizes[leaf]
    return found


def _exchange(layout: RowSplit, sent: Parcels, received: Parcels) -> None:
    """Send tensors to each process, and fill others with what it sends. All travel as bytes."""
    device, group = layout.mesh.device_type, layout.mesh.get_group(layout.axis)
    outbox, out_sizes, out_views = _box(sent, device)
    inbox, in_sizes, in_views = _box(received, device)
    for view, x in zip(out_views, itertools.chain(*sent), strict=True):
        view.copy_(x)
    dist.all_to_all_single(inbox, outbox, in_sizes, out_sizes, group)
    for view, x in zip(in_views, itertools.chain(*received), strict=True):
        x.copy_(view)


def _box(parcels: Parcels, device: str) -> tuple[torch.Tensor, list[int], list[torch.Tensor]]:
    """One byte buffer for all parcels, the size of each parcel, and a view for each tensor."""
    tensors = list(itertools.chain(*parcels))
    box = torch.empty(sum(map(_room, tensors)), dtype=torch.uint8, device=device)
    places = zip(tensors, box.split(list(map(_room, tensors))) if tensors else (), strict=True)
    views = [place[: x.nbytes].view(x.dtype).view(x.shape) for x, place in places]
    return box, [sum(map(_room, parcel)) for parcel in parcels], views


def _room(x: torch.Tensor) -> int:
    return -(-x.nbytes // _ALIGNMENT) * _ALIGNMENT
