"""The built-in rules under torch.optim's names, arguments and defaults."""

from __future__ import annotations

from typing import Any, Unpack

from torch.optim.optimizer import ParamsT

from samebits.optim.rules.adam import ADAM
from samebits.optim.settings import Options
from samebits.torch.optimizer import Optimizer


class TorchOptions(Options, total=False):
    """Our options, and torch's choices of implementation."""

    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


class Adam(Optimizer):
    """Replaces `torch.optim.Adam`. `samebits.adam` gives the maths."""

    rule = ADAM

    def __init__(
        self,
        params: ParamsT,
        lr: Any = 1e-3,
        betas: tuple[Any, Any] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        hyper = ADAM.bind(lr, betas, eps, weight_decay, amsgrad, maximize, decoupled_weight_decay)
        super().__init__(params, **hyper, **options)


class AdamW(Adam):
    """Replaces `torch.optim.AdamW`. `samebits.adamw` gives the maths."""

    def __init__(
        self,
        params: ParamsT,
        lr: Any = 1e-3,
        betas: tuple[Any, Any] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        hyper = lr, betas, eps, weight_decay, amsgrad
        super().__init__(params, *hyper, maximize=maximize, decoupled_weight_decay=True, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # As in torch, even after loading the state of an Adam.
            group["decoupled_weight_decay"] = True
