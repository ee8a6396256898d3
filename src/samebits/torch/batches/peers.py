"""The processes that share a step.

They meet before each collective, and compare where they are. So if one has failed or gone another
way, all of them learn it at once, and none waits for a collective that never comes.
"""

from __future__ import annotations

import contextlib
import math
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samebits.arrays.torch_modes import unwatched


class Peers:
    """A grid of processes, with a group along each axis. A lone process has no axes."""

    def __init__(self, groups: Sequence[Any], device: torch.device) -> None:
        self._groups, self._device = groups, device
        self._shape = [group.size() for group in groups]
        self.size: int = math.prod(self._shape)
        self.index: int = sum(
            x.rank() * math.prod(self._shape[i + 1 :]) for i, x in enumerate(groups)
        )
        """This process's place in the grid, in row-major order."""
        self.flag_count = 0
        """How many flags each meeting has."""
        self._has_parted = False

    def meet(self, place: str, flags: Sequence[bool] = ()) -> list[bool]:
        """For each flag, whether any process has set it. Raises unless all are at one place."""
        if self.size == 1:
            return list(flags)
        word = zlib.crc32(place.encode())
        with unwatched():
            words = torch.tensor([word, -word, *flags], device=self._device)
            for group in self._groups:
                dist.all_reduce(words, dist.ReduceOp.MAX, group)
            highest, negated_lowest, *found = words.tolist()
        if highest != -negated_lowest:
            self._has_parted = True
            raise RuntimeError(self._account(place))
        return list(map(bool, found))

    def _account(self, place: str) -> str:
        places = {place: dist.get_rank()}
        for group in self._groups:
            found: list[Any] = [None] * group.size()
            with unwatched():
                dist.all_gather_object(found, places, group)
            places = {place: rank for own in reversed(found) for place, rank in own.items()}
        lines = (f"\n  Rank {places[x]} {x}" for x in sorted(places, key=places.__getitem__))
        return (
            f"micro_batches has set no gradient, since the processes have parted.{''.join(lines)}\n"
            "All must run the whole loop, with one count and one model. Under FSDP2 they must also "
            "call the same sharded modules, so shard the module around one that some skip."
        )

    def leave(self, reason: str) -> None:
        """Make the others raise, unless they leave too or are gone."""
        if not self._has_parted:
            with contextlib.suppress(RuntimeError, ValueError):
                self.meet(f"has left the loop. {reason}".strip(), [False] * self.flag_count)

    def first(self, x: Tensor) -> Tensor:
        """The first process's `x`."""
        own = x.to(self._device, copy=True)
        for group in self._groups:
            dist.broadcast(own, group=group, group_src=0)
        return own.to(x.device)

    def swap(self, rows: Tensor) -> Tensor:
        """From a row for each process, the row that each process had for this one."""
        x = rows.view(*self._shape, rows.shape[1])
        for axis, group in enumerate(self._groups):
            if group.size() > 1:
                given = x.movedim(axis, 0).contiguous()
                dist.all_to_all_single(x := torch.empty_like(given), given, group=group)
                x = x.movedim(0, axis)
        return x.reshape(rows.shape)

    def gather(self, row: Tensor, parts: int) -> Tensor:
        """The rows of all that hold this process's shard. `parts` is 1, or the last axis."""
        x = row
        for group in reversed(self._groups[:-1] if parts > 1 else self._groups):
            if group.size() > 1:
                given, x = x, x.new_empty(group.size(), *x.shape)
                dist.all_gather(list(x), given, group)
        return x.view(self.size // parts, len(row))
