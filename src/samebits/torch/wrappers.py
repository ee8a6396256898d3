"""What an optimizer must know of the classes that drive it: ZeRO, trainers, scalers and savers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from samebits.arrays.torch import TORCH
from samebits.optim import callers
from samebits.optim.flat import FlatState
from samebits.torch import sharding
from samebits.torch.groups import Group


def is_within_zero() -> bool:
    """Whether ZeroRedundancyOptimizer is making this process's share of an optimizer."""
    module = "torch.distributed.optim.zero_redundancy_optimizer"
    return sharding.has_peers() and any(callers.within(module))


def require_no_overview(flat: FlatState, param_groups: Sequence[Group]) -> None:
    """Raise ValueError for options that need all parameters or their names, which ZeRO hides."""
    flags = flat.run.flags
    for needs, option in (
        (flags.clips, "max_grad_norm"),
        (flags.skips, "skip_nonfinite or loss_scale"),
        (any(not set(p) <= {"*"} for x in param_groups for p in x["overrides"] or ()), "overrides"),
        (flat.draws_noise(), "weights or moments that are rounded at random"),
    ):
        if needs:
            raise ValueError(
                f"ZeroRedundancyOptimizer shows each process only some parameters, without their "
                f"names, so it cannot serve {option}. Leave that out, or use FSDP2."
            )


def warn_of_clipping() -> None:
    """Warn if a trainer has just clipped gradients that were released before it could."""
    trainers = [local.get("self") for local in callers.within("transformers")]
    limits = [getattr(getattr(x, "args", None), "max_grad_norm", None) for x in trainers]
    for package in ("lightning", "pytorch_lightning"):
        trainers = [local.get("self") for local in callers.within(package)]
        limits += [getattr(x, "gradient_clip_val", None) for x in trainers]
    if any(limit and limit < math.inf for limit in limits):
        callers.warn(
            "release_gradients=True applies each gradient before the trainer can clip it, so "
            "nothing is clipped. Set the trainer's max_grad_norm or gradient_clip_val to 0, or do "
            "not release gradients."
        )


def unscale_for_scaler() -> torch.Tensor | None:
    """If GradScaler is about to step, have it unscale now. Returns its count of overflows."""
    for local in callers.within("torch.amp.grad_scaler"):
        state = local["optimizer_state"]
        if state["stage"].name == "READY":
            local["self"].unscale_(local["optimizer"])
        if found := [x.reshape(()) for x in state["found_inf_per_device"].values()]:
            return torch.stack([x.to(found[0].device) for x in found]).sum()
    return None


def spoiled(grads: Sequence[Any], overflows: torch.Tensor) -> list[Any]:
    """The gradients, one of them NaN if GradScaler saw an overflow, which clipping can hide."""
    grads, factor = list(grads), torch.where(overflows == 0, 1.0, math.nan)
    given = [i for i, grad in enumerate(grads) if grad is not None and grad.numel()]
    for i in sorted(given, key=lambda i: grads[i].numel())[:1]:
        grads[i] = grads[i].detach() * factor.to(grads[i].device)
    return grads


def is_probe(param_groups: Sequence[Group], grads: Sequence[torch.Tensor | None]) -> bool:
    """Whether a first step has a rate of zero and only zero gradients.

    That is how `torch.distributed.checkpoint` makes an optimizer allocate its state. It must not
    count as a step, or saving a fresh optimizer would change the run.
    """
    given = [grad for grad in grads if grad is not None]
    at_rest = all(group["lr"] == 0 for group in param_groups)
    return at_rest and all(map(_is_zero, given))


def _is_zero(grad: torch.Tensor) -> bool:
    if sharding.is_distributed(grad):
        return not sharding.whole(grad.any())
    return not (TORCH.is_traced(grad) or TORCH.flaw(grad) or grad.any())
