"""Gradient release: steps each parameter as soon as its gradient exists, and frees the gradient."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from samebits.arrays import arguments
from samebits.optim.settings import RunOptions
from samebits.torch import groups, sharding
from samebits.torch.groups import Group

_hooks = WeakIdKeyDictionary()


def is_released(p: torch.Tensor) -> bool:
    """Whether `backward` steps a parameter, or will once it thaws."""
    return p in _hooks and _hooks[p].id in p._post_accumulate_grad_hooks


def before_step(p: torch.Tensor, hook: Callable[[], None]) -> RemovableHandle:
    """Call `hook` before a released parameter gets its gradient, even if it is frozen now."""
    was_trained = p.requires_grad
    handle: RemovableHandle = p.requires_grad_().register_hook(lambda _: hook())
    p.requires_grad_(was_trained)
    return handle


def check(group: Group, run: RunOptions) -> None:
    """Raise if the group releases gradients that an option needs all at once."""
    if not arguments.flag("release_gradients", group["release_gradients"]):
        return
    for wanted, option, remedy in (
        (run.flags.clips, "max_grad_norm", "Leave it out"),
        (run.flags.dynamic_scale, "a dynamic loss_scale", "Pass a number"),
        (run.flags.skips, "skipping a step that is not finite", "Pass skip_nonfinite=False"),
    ):
        if wanted:
            raise ValueError(
                f"release_gradients=True cannot honour {option}, which needs all gradients before "
                f"the first weight changes. {remedy}, or do not release gradients."
            )


class Release:
    """The hooks of one optimizer. They do not keep it alive, and are removed when it goes."""

    def __init__(self, step: Callable[[Group, torch.Tensor, str, str], None]) -> None:
        self._step = weakref.WeakMethod(step)
        self._sizes: list[int] = []
        self._handles: list[RemovableHandle] = []
        self.stepped: set[str] = set()
        """The names of the parameters that have been stepped since the optimizer's last `step`."""
        weakref.finalize(self, _remove, self._handles)

    def watch(self, param_groups: Sequence[Group]) -> None:
        """Hook the parameters of the groups that ask for it, and no others.

        A frozen parameter cannot be hooked. If it thaws, `step` updates it in the ordinary way.
        """
        _remove(self._handles)
        for group in param_groups if _hooks else ():  # A parameter has one optimizer: the newest.
            _remove([_hooks.pop(p) for p in group["params"] if p in _hooks])
        if not any(group["release_gradients"] for group in param_groups):
            return
        self._sizes = _sizes(param_groups)
        places = [(g, i) for g, size in enumerate(self._sizes) for i in range(size)]
        names = zip(groups.names_of(param_groups), groups.bare_names_of(param_groups), strict=True)
        for (g, i), both in zip(places, names, strict=True):
            p = param_groups[g]["params"][i]
            if param_groups[g]["release_gradients"] and p.requires_grad:
                hook = functools.partial(_on_gradient, weakref.ref(self), g, i, *both)
                _hooks[p] = p.register_post_accumulate_grad_hook(hook)
                self._handles.append(_hooks[p])

    def take(self, g: int, i: int, name: str, bare_name: str, weight: torch.Tensor) -> None:
        """Step a parameter whose gradient is complete. If the groups have changed, `step` will."""
        step = self._step()
        param_groups = step.__self__.param_groups if step else ()  # type: ignore[attr-defined]
        if not step or _sizes(param_groups) != self._sizes:
            return
        if param_groups[g]["params"][i] is not weight:
            return
        if name in self.stepped:
            raise RuntimeError(
                f"{name!r} got a second gradient before optimizer.step(), but its first has been "
                "applied and released. Call step() after each backward(), and accumulate with "
                "accumulate=. Checkpoint activations with use_reentrant=False."
            )
        if sharding.has_peers() and not sharding.is_distributed(weight):
            raise RuntimeError(
                f"release_gradients=True would step {name!r} before its gradient is averaged over "
                "the processes. Use FSDP2, or do not release gradients."
            )
        step(param_groups[g], weight, name, bare_name)
        self.stepped.add(name)
        weight.grad = None


def _sizes(param_groups: Sequence[Group]) -> list[int]:
    return [len(group["params"]) for group in param_groups]


def _on_gradient(release: weakref.ref[Release], *leaf: Any) -> None:
    if alive := release():
        alive.take(*leaf)


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()
