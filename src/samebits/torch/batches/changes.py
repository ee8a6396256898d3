"""What a micro-batch may change in a model: the running statistics of norms, and nothing else."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from samebits.arrays.torch_modes import has_subclass
from samebits.torch import sharding
from samebits.torch.batches.sums import Sum

_STATISTICS = "running_mean", "running_var", "num_batches_tracked"
_REMEDIES = {
    "parameter": "and give no Embedding a max_norm",
    "buffer": "or put its module in eval mode. If it is a cache, register it with persistent=False",
}
_WORDS = {1: torch.int8, 2: torch.int16}


def _is_plain(x: Tensor) -> bool:
    """Whether its elements can be read from memory."""
    return x.layout == torch.strided and not (
        has_subclass([type(x)]) or x.is_meta or x.is_quantized
    )


def own_saved_buffers(module: nn.Module) -> dict[str, Tensor]:
    """A module's buffers that are in its `state_dict`, without those of its children."""
    unsaved = module._non_persistent_buffers_set
    return {key: x for key, x in module._buffers.items() if x is not None and key not in unsaved}


def saved_buffers(model: nn.Module, *, plain: bool = True) -> dict[str, tuple[nn.Module, str]]:
    """The module and the key of each persistent buffer that is `plain`, or is not, by name."""
    return {
        f"{prefix}.{key}".lstrip("."): (module, key)
        for prefix, module in model.named_modules()
        for key, x in own_saved_buffers(module).items()
        if _is_plain(x) == plain
    }


def require_initialised(model: nn.Module) -> None:
    """Raise ValueError for a lazy module, whose first micro-batch would draw its weights."""
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(x):
            raise ValueError(f"{name!r} has no shape yet. Run a forward pass before the loop.")


class Snapshot:
    """A model's state before the step. Every micro-batch must start from it.

    `wholes` maps each of FSDP2's shards to its unsharded parameter.
    """

    def __init__(self, model: nn.Module, wholes: Mapping[Tensor, Tensor]) -> None:
        self._model, self._wholes, self._marks = model, wholes, _marks(model, wholes)
        self._buffers = {name: _Buffer(*x) for name, x in saved_buffers(model).items()}
        self._keys = {module: set(module._buffers) for module in model.modules()}
        self.sums = [x.change for x in self._buffers.values() if x.change]
        """The changes of the running statistics. Each moves by its mean over the micro-batches."""

    def end_micro_batch(self) -> None:
        """Record and undo changes to the running statistics. Raise if another buffer changed."""
        for name in saved_buffers(self._model) | self._buffers:
            if name not in self._buffers or not self._buffers[name].note():
                _refuse("buffer", name)

    def require_same_parameters(self) -> None:
        """Raise if a parameter, or a buffer that is not plain, has changed.

        This reads them all, so it is called once in a step.
        """
        marks = _marks(self._model, self._wholes)
        for key in marks | self._marks:
            if marks.get(key) != self._marks.get(key):
                _refuse(*key)

    def restore_buffers(self) -> None:
        """Put the buffers back as they were before the step."""
        for name, (module, key) in saved_buffers(self._model).items():
            if key not in self._keys.get(module, ()):
                delattr(module, key)
            elif name not in self._buffers:
                setattr(module, key, None)
        for buffer in self._buffers.values():
            buffer.restore()

    def move_statistics(self, means: dict[Sum, Tensor]) -> None:
        """Add its mean change to each running statistic. A counter's is rounded up."""
        for buffer in self._buffers.values():
            if buffer.change in means:
                mean = means.pop(buffer.change)
                buffer.tensor += mean if buffer.tensor.is_floating_point() else mean.ceil().long()


def _refuse(kind: str, name: str) -> NoReturn:
    raise RuntimeError(
        f"The {kind} {name!r} changed in a micro-batch, so it would depend on which process ran "
        f"which. Change it outside the loop, {_REMEDIES[kind]}."
    )


def _marks(model: nn.Module, wholes: Mapping[Tensor, Tensor]) -> dict[tuple[str, str], Hashable]:
    tensors: dict[tuple[str, str], Tensor] = {
        **{("parameter", name): x for name, x in model.named_parameters()},
        **{("buffer", name): getattr(*x) for name, x in saved_buffers(model, plain=False).items()},
    }
    return {key: (mark(x), x in wholes and wholes[x]._version) for key, x in tensors.items()}


def mark(x: Tensor) -> Hashable:
    """A value that changes if `x` is written or replaced."""
    return id(x), x.is_inference() or x._version, _checksum(x)


def _checksum(x: Tensor) -> int | None:
    """The sum of a tensor's bits, to catch a write through `.data`, which leaves the version as is.

    The sum is exact. One that wrapped would miss a halving, which changes only high bits.
    """
    if not _is_plain(x := sharding.local_part(x)):
        return None
    real = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    words = real.reshape(-1).contiguous().view(_WORDS.get(real.itemsize, torch.int32))
    return int(sum(part.sum() for part in words.split(1 << 20)))


class _Buffer:
    def __init__(self, module: nn.Module, key: str) -> None:
        self._module, self._key = module, key
        self.tensor: Tensor = getattr(module, key)
        self._before = self.tensor.detach().clone()
        self.change: Sum | None = None
        if isinstance(module, _NormBase) and module.training and key in _STATISTICS:
            wide = torch.promote_types(self._before.dtype, torch.float32)
            self.change = Sum(self._before.shape, self._before.device, wide, wide)

    def note(self) -> bool:
        """Make a statistic's change a term, and undo it. Returns False if the buffer differs."""
        now = self._module._buffers.get(self._key)
        if now is None or not self.change:
            return now is not None and _is_same(now, self._before)
        self.change.term = now.double() - self._before
        self.restore()
        return True

    def restore(self) -> None:
        self._module._buffers[self._key] = self.tensor
        if not _is_same(self.tensor, self._before):
            self.tensor.resize_(self._before.shape).copy_(self._before)


def _is_same(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(
        *(x.resolve_conj().reshape(-1).contiguous().view(torch.uint8) for x in (a, b))
    )
