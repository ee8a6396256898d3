"""DTensors: how their rows are sharded over processes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from samebits.arrays.modules import imported
from samebits.arrays.torch import TORCH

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
    if not is_distributed(x):
        return x
    if x.dtype == torch.int16:  # Neither gloo nor NCCL carries it.
        halves = RowSplit.of(x, "A remainder").spread(local_part(x).view(torch.bfloat16), x.shape)
        return whole(halves).view(torch.int16)
    return x.full_tensor()


def local_part(x: Any) -> Any:
    """The plain tensor that this process has of `x`."""
    return x._local_tensor if is_distributed(x) else x


def any_distributed(tensors: Sequence[Any]) -> bool:
    """Whether some are DTensors."""
    module = imported(_MODULE)
    return module is not None and module.DTensor in set(map(type, tensors))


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
    """How a tensor's rows are sharded: this process has shard `part` of `parts`.

    A plain tensor has no mesh.
    """

    mesh: Any = None
    placements: tuple[Any, ...] = ()
    parts: int = 1
    part: int = 0
    axis: int | None = None
    """The axis of the mesh along which the rows are sharded."""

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
        return RowSplit(mesh, placements, mesh.size(axes[0]), mesh.get_local_rank(axes[0]), *axes)

    def rows(self, count: int, part: int | None = None) -> slice:
        """The rows of a part, by default this one, as torch.chunk splits them."""
        each, part = -(-count // self.parts), self.part if part is None else part
        return slice(min(each * part, count), min(each * (part + 1), count))

    def is_first_copy(self, mesh: Any) -> bool:
        """Whether this process comes first among those that hold the same rows."""
        pairs = zip(self.placements or [None] * mesh.ndim, mesh.get_coordinate(), strict=True)
        return not any(place and (p is None or p.is_replicate()) for p, place in pairs)

    def local(self, x: Any, label: str) -> Any:
        """This process's shard of a DTensor with this layout, or of a plain, whole tensor."""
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
