"""The built-in rules under torch.optim's names, arguments and defaults."""

from __future__ import annotations

from typing import Any, Unpack

from torch.optim.optimizer import ParamsT

from samebits.optim.rules.adagrad import ADAGRAD
from samebits.optim.rules.adam import ADAM
from samebits.optim.rules.lion import LION
from samebits.optim.rules.rmsprop import RMSPROP
from samebits.optim.rules.sgd import SGD as SGD_RULE
from samebits.optim.rules.sgd import check_nesterov
from samebits.optim.settings import Options
from samebits.torch.optimizer import Optimizer


class TorchOptions(Options, total=False):
    """Our options, and torch's choices of implementation."""

    release_gradients: bool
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


class SGD(Optimizer):
    """Replaces `torch.optim.SGD`. `samebits.sgd` gives the maths."""

    rule = SGD_RULE

    def __init__(
        self,
        params: ParamsT,
        lr: Any = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        check_nesterov(nesterov, momentum, dampening)
        hyper = SGD_RULE.bind(lr, momentum, dampening, weight_decay, nesterov, maximize)
        super().__init__(params, **hyper, **options)


class RMSprop(Optimizer):
    """Replaces `torch.optim.RMSprop`. `samebits.rmsprop` gives the maths."""

    rule = RMSPROP

    def __init__(
        self,
        params: ParamsT,
        lr: Any = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        hyper = RMSPROP.bind(lr, alpha, eps, weight_decay, momentum, centered, maximize)
        super().__init__(params, **hyper, **options)


class Adagrad(Optimizer):
    """Replaces `torch.optim.Adagrad` for dense gradients. `samebits.adagrad` gives the maths."""

    rule = ADAGRAD

    def __init__(
        self,
        params: ParamsT,
        lr: Any = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        hyper = ADAGRAD.bind(lr, lr_decay, weight_decay, initial_accumulator_value, eps, maximize)
        super().__init__(params, **hyper, **options)


class Lion(Optimizer):
    """Lion, which torch.optim lacks. `samebits.lion` gives the maths."""

    rule = LION

    def __init__(
        self,
        params: ParamsT,
        lr: Any = 1e-4,
        betas: tuple[Any, Any] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        super().__init__(params, **LION.bind(lr, betas, weight_decay, maximize), **options)
