"""Takes each gradient from autograd as soon as it exists, so that no `.grad` holds a part."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from samebits.torch import sharding
from samebits.torch.batches.sums import Sum


def _grad_dtype(weight: Any) -> torch.dtype:
    return weight.grad_dtype or torch.promote_types(weight.dtype, torch.float32)


def require_ready(name: str, weight: Tensor) -> None:
    """Raise ValueError if a parameter has a gradient, a hook, or an unsupported sharding."""
    sharding.RowSplit.of(weight, f"The parameter {name!r}")
    if weight.grad is not None and sharding.local_part(weight.grad).any():
        raise ValueError(
            f"{name!r} already has a gradient, which micro_batches would replace. Call "
            "optimizer.zero_grad() first, and have one loop for all micro-batches of a step."
        )
    if weight._post_accumulate_grad_hooks:
        raise ValueError(
            f"{name!r} has a hook that would take one micro-batch's gradient for the step's. Do "
            "not use release_gradients or such a hook."
        )


class Gradient:
    """The gradient of `weight`. Autograd gives it to `whole`: under FSDP2, the unsharded tensor."""

    def __init__(self, name: str, weight: Tensor, whole: Tensor) -> None:
        self.name, self.weight, self._whole = name, weight, whole
        dtype = _grad_dtype(weight if whole.dtype == weight.dtype else whole)
        layout = sharding.RowSplit.of(weight, name)
        self.sum = Sum(weight.shape, whole.device, dtype, _grad_dtype(weight), layout)
        self.is_sent = False
        """Whether this round's term has been sent to the other processes."""

    def taken(self, refuse: Callable[[str], NoReturn]) -> RemovableHandle:
        """Install the hook that moves each gradient from `.grad` to the sum's term."""

        def take(whole: Any) -> None:
            term, whole.grad = whole.grad, None
            if term is None:
                return
            if term.layout != torch.strided:
                refuse(f"The gradient of {self.name!r} is sparse. Pass sparse=False to its layer.")
            if self.is_sent:
                refuse(
                    f"{self.name!r} got a second gradient in one micro-batch, after FSDP2 had "
                    "moved on. Add the losses and call backward() once, and checkpoint with "
                    "use_reentrant=False."
                )
            self.sum.term = term if self.sum.term is None else self.sum.term + term

        if self._whole is not self.weight:
            self._whole.requires_grad_().grad_dtype = self.sum.term_dtype
        return self._whole.register_post_accumulate_grad_hook(take)  # type: ignore[no-any-return]

    def set(self, mean: Tensor) -> None:
        """Set `.grad` from this process's shard of the mean, laid out as the parameter is."""
        own = torch.empty_like(sharding.local_part(self.weight), dtype=mean.dtype).copy_(mean)
        self.weight.grad = self.sum.layout.spread(own, self.weight.shape)
