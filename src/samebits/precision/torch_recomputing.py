"""Makes `torch.utils.checkpoint` recompute in the scope in which it first computed.

It restores `torch.autocast` by name and has no hook for another scope, so its two entry points are
wrapped. Outside a scope and a layer, the wrappers pass their arguments on as they are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.utils import checkpoint

from samebits.precision import scope, torch_operands


@functools.cache
def install() -> None:
    """Wrap the entry points, once."""
    reentrant = checkpoint.CheckpointFunction.forward
    generator = checkpoint._checkpoint_without_reentrant_generator

    @functools.wraps(reentrant)
    def forward(ctx: Any, function: Any, /, *args: Any) -> Any:
        return reentrant(ctx, _in_this_scope(function), *args)

    @functools.wraps(generator)
    def steps(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return generator(_in_this_scope(function), *args, **kwargs)

    checkpoint.CheckpointFunction.forward = staticmethod(forward)  # type: ignore[method-assign]
    checkpoint._checkpoint_without_reentrant_generator = steps  # type: ignore[assignment]


def _in_this_scope(function: Callable[..., Any]) -> Callable[..., Any]:
    dtype, compute = scope.current(), torch_operands.current()
    if dtype != scope.ABSENT:
        function = scope.autocast(None if dtype == scope.OFF else dtype)(function)
    return functools.partial(torch_operands.matched, compute, function) if compute else function
