"""What a forward pass may change in a model: the running statistics of norms, and nothing else."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from samebits.torch.batches.sums import Sum

_STATISTICS = "running_mean", "running_var", "num_batches_tracked"


class Buffer:
    """One that is saved with the model. Every micro-batch finds it as it was before the step."""

    def __init__(self, name: str, module: nn.Module, key: str) -> None:
        self.name, self._module, self._key = name, module, key
        self._tensor: Tensor = getattr(module, key)
        self._before = self._tensor.detach().clone()
        self.change: Sum | None = None
        """That of a statistic, which moves by the mean of what the micro-batches did to it."""
        if isinstance(module, _NormBase) and module.training and key in _STATISTICS:
            wide = torch.promote_types(self._before.dtype, torch.float32)
            self.change = Sum(self._before.shape, self._before.device, wide, wide)

    def note(self) -> None:
        """Take what a micro-batch has done to it, and undo that."""
        now = getattr(self._module, self._key)
        if self.change:
            self.change.term = now.double() - self._before
            self.restore()
        elif not _is_same(now, self._before):
            raise RuntimeError(
                f"The buffer {self.name!r} changed in a micro-batch, so it would depend on which "
                "process ran which. Update it after the loop, or put its module in eval mode. If "
                "it is only a cache, register it with persistent=False."
            )

    def restore(self) -> None:
        """Make it what it was."""
        self._module._buffers[self._key] = self._tensor
        if not _is_same(self._tensor, self._before):
            self._tensor.resize_(self._before.shape).copy_(self._before)

    def move(self, mean: Tensor) -> None:
        """Add a statistic's mean change. A count stays whole."""
        self._tensor += mean if self._tensor.is_floating_point() else mean.ceil().long()


def _is_same(a: Tensor | None, b: Tensor) -> bool:
    if a is None or (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return torch.equal(*(x.to_dense().reshape(-1).contiguous().view(torch.uint8) for x in (a, b)))


def buffers_of(model: nn.Module) -> list[Buffer]:
    """Raises ValueError for a norm over all processes."""
    found = []
    for prefix, module in model.named_modules():
        if isinstance(module, nn.SyncBatchNorm) and (
            module.training or module.running_mean is None
        ):
            raise ValueError(
                f"{prefix!r} is a SyncBatchNorm, which mixes the micro-batches that run at once. "
                "Use BatchNorm, which keeps to its own."
            )
        for key, _ in module.named_buffers(recurse=False):
            if key not in module._non_persistent_buffers_set:
                found.append(Buffer(f"{prefix}.{key}".lstrip("."), module, key))
    return found
