"""The built-in rules as torch optimizers. Each takes the arguments of its functional form."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from samebits.optim.rules import adafactor, adagrad, adam, lamb, lion, muon, rmsprop, sgd
from samebits.optim.settings import Options
from samebits.torch.optimizer import Optimizer

_Class = TypeVar("_Class", bound=type[Optimizer])


class TorchOptions(Options, total=False):
    """Our options, and torch's choices of implementation."""

    release_gradients: bool
    names: torch.nn.Module | None
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


class _BuiltIn(Optimizer):
    if TYPE_CHECKING:

        def __init__(self, params: ParamsT, *args: Any, **kwargs: Any) -> None: ...

    @staticmethod
    def _check(**given: Any) -> None:
        """Raise for arguments that are fine alone, but not together."""


def _like(function: Callable[..., Any], **fixed: Any) -> Callable[[_Class], _Class]:
    """Gives a class the arguments of a function, after `params`. They are torch.optim's too."""
    signature = inspect.signature(function, eval_str=True)
    *own, options = signature.parameters.values()

    def decorate(cls: Any) -> Any:
        def __init__(self: Any, params: ParamsT, *args: Any, **kwargs: Any) -> None:
            (bound := signature.bind(*args, **kwargs)).apply_defaults()
            given = bound.arguments.pop(options.name)
            cls._check(**bound.arguments)
            super(cls, self).__init__(params, **bound.arguments, **fixed, **given)

        first = list(inspect.signature(__init__, eval_str=True).parameters.values())[:2]
        last = options.replace(annotation=Unpack[TorchOptions])
        __init__.__signature__ = inspect.Signature([*first, *own, last])  # type: ignore[attr-defined]
        __init__.__qualname__ = f"{cls.__name__}.__init__"
        cls.__init__ = __init__
        return cls

    return decorate


@_like(adam.adam)
class Adam(_BuiltIn):
    """Replaces `torch.optim.Adam`. `samebits.adam` gives the arguments and the maths."""

    rule = adam.ADAM


@_like(adam.adamw, decoupled_weight_decay=True)
class AdamW(Adam):
    """Replaces `torch.optim.AdamW`. `samebits.adamw` gives the arguments and the maths."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # As in torch, even after loading the state of an Adam.
            group["decoupled_weight_decay"] = True


@_like(sgd.sgd)
class SGD(_BuiltIn):
    """Replaces `torch.optim.SGD`. `samebits.sgd` gives the arguments and the maths."""

    rule = sgd.SGD

    @staticmethod
    def _check(**given: Any) -> None:
        sgd.check_nesterov(given["nesterov"], given["momentum"], given["dampening"])


@_like(rmsprop.rmsprop)
class RMSprop(_BuiltIn):
    """Replaces `torch.optim.RMSprop`. `samebits.rmsprop` gives the arguments and the maths."""

    rule = rmsprop.RMSPROP


@_like(adagrad.adagrad)
class Adagrad(_BuiltIn):
    """Replaces `torch.optim.Adagrad` for dense gradients. See `samebits.adagrad`."""

    rule = adagrad.ADAGRAD


@_like(lion.lion)
class Lion(_BuiltIn):
    """Lion, which torch.optim lacks. `samebits.lion` gives the arguments and the maths."""

    rule = lion.LION


@_like(muon.muon)
class Muon(_BuiltIn):
    """Replaces `torch.optim.Muon`. `samebits.muon` gives the arguments and the maths."""

    rule = muon.MUON


@_like(adafactor.adafactor)
class Adafactor(_BuiltIn):
    """Replaces `torch.optim.Adafactor`. `samebits.adafactor` gives the arguments and the maths."""

    rule = adafactor.ADAFACTOR


@_like(lamb.lamb)
class LAMB(_BuiltIn):
    """LAMB, which torch.optim lacks. `samebits.lamb` gives the arguments and the maths."""

    rule = lamb.LAMB
