"""The processes that share a step.

They meet before each collective, and compare where they are. So if one has failed or gone another
way, all of them learn it at once, and none waits for a collective that never comes.
"""

from __future__ import annotations

import contextlib
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samebits.arrays.torch_modes import unwatched

_LONGEST_PLACE = 1024


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A context without autograd, autocast or modes, for the loop's own arithmetic.

    Torch's sums and quotients of two numbers are the same everywhere, and need not be recorded.
    """
    with torch.no_grad(), unwatched(), torch._C._DisableAutocast():
        yield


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
        """The most flags that a meeting may have."""
        self._parting = ""

    def require_together(self) -> None:
        """Raise again if an exchange has failed, since the loop's body may have caught that."""
        if self._parting:
            raise RuntimeError(self._parting)

    @contextlib.contextmanager
    def exchanging(self) -> Iterator[None]:
        """The context for collectives. After a failure in it, every later exchange raises.

        A meeting would otherwise be paired with whatever collective the others are still in.
        """
        self.require_together()
        try:
            with quietly():
                yield
        except BaseException as error:
            self._parting = f"micro_batches cannot go on after this error: {error}"
            raise

    def meet(self, place: str, flags: Sequence[bool] = ()) -> list[bool]:
        """Wait for all processes, and return for each flag whether any of them has set it.

        Raises RuntimeError unless all give the same `place`, a text that says what they are doing.
        """
        with self.exchanging():
            if self.size == 1:
                return list(flags)
            text = place.encode(errors="replace")[:_LONGEST_PLACE]
            word, unused = zlib.crc32(text), [False] * (self.flag_count - len(flags))
            words = torch.tensor([word, -word, *flags, *unused], device=self._device)
            for group in self._groups:
                dist.all_reduce(words, dist.ReduceOp.MAX, group)
            highest, negated_lowest, *found = words.tolist()
            if highest != -negated_lowest:
                raise RuntimeError(self._account(text))
        return list(map(bool, found[: len(flags)]))

    def _account(self, place: bytes) -> str:
        row = torch.tensor([dist.get_rank(), *place.ljust(_LONGEST_PLACE)], device=self._device)
        ranks: dict[str, int] = {}
        for rank, *text in self.gather(row, 1).tolist():
            ranks.setdefault(bytes(text).decode(errors="ignore").rstrip(), rank)
        lines = "".join(f"\n  Rank {rank} {text}" for text, rank in ranks.items())
        return (
            f"micro_batches has set no gradient, since the processes have parted.{lines}\n"
            "All must run the whole loop, with one count and one model. Under FSDP2 they must also "
            "call the same sharded modules, so shard the module around one that some skip."
        )

    def leave(self, reason: str) -> None:
        """Make the others raise, unless they leave too or are gone."""
        with contextlib.suppress(RuntimeError, ValueError):
            self.meet(f"has left the loop. {reason}".strip())

    def first(self, x: Tensor) -> Tensor:
        """The first process's `x`."""
        own = x.to(self._device, copy=True)
        for group in self._groups:
            dist.broadcast(own, group=group, group_src=0)
        return own.to(x.device)

    def swap(self, rows: Tensor) -> Tensor:
        """An all-to-all: send row `i` to process `i`, and return the row that each process sent."""
        x = rows.view(*self._shape, rows.shape[1])
        for axis, group in enumerate(self._groups):
            if group.size() > 1:
                given = x.movedim(axis, 0).contiguous()
                dist.all_to_all_single(x := torch.empty_like(given), given, group=group)
                x = x.movedim(0, axis)
        return x.reshape(rows.shape)

    def gather(self, row: Tensor, parts: int) -> Tensor:
        """An all-gather of `row` over the processes that hold the same shard as this one.

        `parts` is the number of shards: 1, or the length of the grid's last axis.
        """
        x = row
        for group in reversed(self._groups[:-1] if parts > 1 else self._groups):
            if group.size() > 1:
                given, x = x, x.new_empty(group.size(), *x.shape)
                dist.all_gather(list(x), given, group)
        return x.view(self.size // parts, len(row))
