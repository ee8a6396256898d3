"""Torch's fused optimizers, which run as its plain ones do, in the compute dtype."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from samebits.torch.scope.operands import wide
from samebits.torch.scope.tables import COMPOSED, Handler


def _step(
    plain: Handler,
    weights: Sequence[Tensor],
    grads: Sequence[Tensor],
    *states: Sequence[Tensor],
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    **options: Any,
) -> None:
    if found_inf is not None and found_inf.item() == 1:
        return
    for i, (weight, grad) in enumerate(zip(weights, grads, strict=True)):
        if grad_scale is not None:
            grad.div_(grad_scale.reshape(()))
        stored = [[weight], *(state[i : i + 1] for state in states)]
        widened = [[x.to(wide(x.dtype)) for x in own] for own in stored]
        plain(widened[0], [grad.to(widened[0][0].dtype)], *widened[1:], foreach=False, **options)
        for old, new in zip(stored, widened, strict=True):
            if old and old[0] is not new[0]:
                old[0].copy_(new[0])


def _counting(plain: Handler, *lists: Any, **options: Any) -> None:
    """Call a plain optimizer with the step count less 1: a fused one's caller has added 1."""
    plain(*lists[:-1], [lists[-1][0] - 1], **options)


def _sgd(weights: Any, grads: Any, momenta: Any, *, is_first_step: bool, **options: Any) -> None:
    own = [None] if is_first_step or not momenta else momenta
    sgd(weights, grads, own, **options)
    if is_first_step and momenta:
        momenta[0].copy_(own[0])


_PLAIN: dict[str, Handler] = {
    "adam": functools.partial(_counting, adam),
    "adamw": functools.partial(_counting, adam, decoupled_weight_decay=True),
    "adagrad": functools.partial(_counting, adagrad),
    "sgd": _sgd,
}
for _name, _plain in _PLAIN.items():
    COMPOSED[f"_fused_{_name}_"] = functools.partial(_step, _plain)
