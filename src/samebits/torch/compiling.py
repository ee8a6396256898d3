"""A torch optimizer's step as Dynamo sees it: one op on all parameters and states."""

from __future__ import annotations

from typing import Any

import torch

from samebits.optim import settings
from samebits.optim.rule import is_zero
from samebits.targets import dynamo
from samebits.torch import configs, groups, stepping
from samebits.torch.groups import RUN_STATE


def is_traceable(optimizer: Any) -> bool:
    """Whether a compiled graph can hold the step, which hooks and collectives forbid."""
    _follow_now(optimizer)
    return not any(
        group["release_gradients"] or any(hasattr(p, "placements") for p in group["params"])
        for group in optimizer.param_groups
    )


def trace_step(optimizer: Any) -> None:
    """Put the step in the graph."""
    rule, param_groups = optimizer.rule, optimizer.param_groups
    weights = [p for group in param_groups for p in group["params"]]
    grads = [p.grad for p in weights]
    # An optional term, such as momentum, has other state at 0. This test makes Dynamo guard that.
    optional = _optional(optimizer)
    off = tuple(key for group in param_groups for key in optional if is_zero(group[key]))
    unread = _prepare_now(optimizer, tuple(grad is not None for grad in grads), off)
    states: list[Any] = [
        {key: x for key, x in optimizer.state[p].items() if key not in unread[i]}
        if unread[i] is not None and p in optimizer.state
        else {}
        for i, p in enumerate(weights)
    ]
    keys = [*rule.defaults, *settings.DEFAULTS, *groups.OWN_KEYS, "param_names"]
    keys.remove(RUN_STATE)
    plain = [
        {key: group[key] for key in keys if key in group}
        | {"params": [None] * len(group["params"])}
        for group in param_groups
    ]
    subject = weights, states, param_groups[0][RUN_STATE]
    dynamo.call(_step_in_op, subject, (rule, plain, grads), in_place=True)


@torch.compiler.assume_constant_result
def _optional(optimizer: Any) -> tuple[str, ...]:
    """The optional terms. If Dynamo read the defaults, it would make them inputs and retrace."""
    return tuple(key for key, default in optimizer.rule.defaults.items() if default is None)


@torch.compiler.assume_constant_result
def _follow_now(optimizer: Any) -> bool:
    """Update the groups while Dynamo traces, and replace containers that it could not read."""
    optimizer._follow_groups()
    for group in optimizer.param_groups:
        group.update(configs.resolved(group))
    return True


@torch.compiler.assume_constant_result
def _prepare_now(optimizer: Any, has_grad: tuple[bool, ...], _: object) -> tuple[Any, ...]:
    """Makes and mends states while Dynamo traces, so that later steps need no new graph.

    Returns for each parameter the keys that the step does not read, or None if it takes no part.
    """
    mended = stepping.mend(optimizer._flatten(), has_grad)
    with mended.kept_in(optimizer.state):
        stepping.add(optimizer.state, stepping.allocate(mended.flat, has_grad))
    others = map(mended.others.get, range(len(has_grad)))
    return tuple(None if keys is None else tuple(keys) for keys in others)


def _step_in_op(subject: Any, rest: Any) -> None:
    rule, plain, grads = rest
    groups.flatten(rule, plain, *subject).step(grads, 1.0, in_place=True)
