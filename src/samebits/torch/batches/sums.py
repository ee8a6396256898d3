"""Sums over micro-batches. Each process keeps a slice of each, and adds its terms in order."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from samebits.torch.batches.peers import Peers
from samebits.torch.sharding import RowSplit

BUCKET = 16 << 20
"""The most bytes that travel at once, unless one tensor has more."""


@dataclasses.dataclass(eq=False)
class Sum:
    """The sum of one tensor over the micro-batches."""

    shape: torch.Size
    device: torch.device
    term_dtype: torch.dtype
    mean_dtype: torch.dtype
    layout: RowSplit = dataclasses.field(default_factory=RowSplit)
    term: Tensor | None = None
    """This process's term, until it is sent."""
    total: Tensor | None = None
    """This process's slice of the sum so far."""

    def nbytes(self) -> int:
        """The bytes of one term."""
        return self.shape.numel() * self.term_dtype.itemsize

    def shard(self, part: int | None = None) -> torch.Size:
        """The shape of one shard, by default this process's."""
        if self.layout.parts == 1:
            return self.shape
        rows = self.layout.rows(self.shape[0], part)
        return torch.Size([rows.stop - rows.start, *self.shape[1:]])

    def take_slices(self, count: int) -> Tensor:
        """The term, as a row for each process. A process's slice lies within its shard."""
        term, self.term = self.term, None
        parts, size = self.layout.parts, self.shard(0).numel()
        copies, length = count // parts, math.ceil(size / (count // parts))
        if term is None:
            return torch.zeros(count, length, dtype=self.term_dtype, device=self.device)
        shards = _padded(term.to(self.term_dtype).reshape(-1), parts * size).view(parts, size)
        slices = _padded(shards, copies * length).view(parts, copies, length)
        return slices.transpose(0, 1).reshape(count, length)


def _padded(x: Tensor, length: int) -> Tensor:
    missing = length - x.shape[-1]
    return torch.nn.functional.pad(x, (0, missing)) if missing else x


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(tensors), -1) if tensors[1:] else tensors[0]


def _buckets(
    sums: Sequence[Sum], peers: Peers, kind: Callable[[Sum], Hashable]
) -> Iterator[list[Sum]]:
    """Group sums of one kind and device into buckets. A lone process has no need to join any."""
    filling: dict[Hashable, tuple[list[Sum], int]] = {}
    for x in sums:
        bucket, size = filling.get(key := (kind(x), x.device), ([], 0))
        if bucket and (peers.size == 1 or size + x.nbytes() > BUCKET):
            yield bucket
            bucket, size = [], 0
        bucket.append(x)
        filling[key] = bucket, size + x.nbytes()
    yield from (bucket for bucket, _ in filling.values())


def add_terms(sums: Sequence[Sum], peers: Peers) -> None:
    """Add every process's term to each sum. One that is missing is zero, which changes no bit."""
    for bucket in _buckets(sums, peers, lambda x: x.term_dtype):
        slices = [x.take_slices(peers.size) for x in bucket]
        lengths, terms = [x.shape[1] for x in slices], _joined(slices)
        del slices
        terms, wide = peers.swap(terms), torch.promote_types(terms.dtype, torch.float32)
        totals = [
            terms.new_zeros(n, dtype=wide) if x.total is None else x.total
            for x, n in zip(bucket, lengths, strict=True)
        ]
        total = _joined(totals)
        for term in terms:
            total += term
        for x, own in zip(bucket, total.split(lengths), strict=True):
            x.total = own


def take_means(sums: Sequence[Sum], peers: Peers, count: int) -> dict[Sum, Tensor]:
    """This process's shard of the mean of each sum that has had a term."""
    means, used = {}, [x for x in sums if x.total is not None]
    for bucket in _buckets(used, peers, lambda x: (x.term_dtype, x.mean_dtype, x.layout.parts)):
        totals = [x.total for x in bucket if x.total is not None]
        total, like = _joined(totals), bucket[0]
        real = torch.view_as_real(total) if total.is_complex() else total
        real /= real.new_full((), count)  # By a Python number, a GPU would take the reciprocal.
        rows = peers.gather(total.to(like.mean_dtype), like.layout.parts)
        for x, slices in zip(bucket, rows.split(list(map(len, totals)), 1), strict=True):
            means[x], x.total = slices.reshape(-1)[: x.shard().numel()].view(x.shard()), None
    return means
