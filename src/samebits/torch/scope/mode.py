"""The two places where the scope meets torch's dispatcher.

A dispatch mode, below autograd, sees every operation. It lies beneath all other modes, so those
see operations before they are taken apart. Layers are caught earlier, by a key above autograd,
before torch has chosen their operations by device and layout. Unlike a function mode, that key also
sees the calls that torch itself makes, and is in force when a checkpoint is recomputed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from samebits.arrays.torch_modes import ABOVE, ABOVE_AUTOGRAD, OwnMode, has_subclass, is_faked
from samebits.torch.scope import refusals, routes, shards
from samebits.torch.scope.guard import Guard
from samebits.torch.scope.operands import is_ordinary
from samebits.torch.scope.repeats import with_repeats
from samebits.torch.scope.tables import BY_LAYOUT, LAYERS, PRECONDITIONS, STOCK, Handler, name_of


class Scope(OwnMode):
    """Sends each operation along its route."""

    supports_higher_order_operators = True

    def __init__(self, allow: frozenset[str], outer: Scope | None) -> None:
        super().__init__()
        self.allow, self.outer = allow, outer
        self.guard: Guard = outer.guard if outer else Guard(current)
        self.was_optimizing = torch._C._get_graph_executor_optimize()
        self._routes: dict[int, tuple[OpOverload, routes.Route | None]] = {}
        """By each operation's id, since hashing one runs Python."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled within the scope.

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_faked():
            return op(*args, **kwargs)
        if types and has_subclass(types):
            if whole := shards.route_of(op, args, kwargs):
                return routes.within(whole)(self, (op, args, kwargs), {})
            return NotImplemented
        try:
            _, route = self._routes[id(op)]
        except KeyError:
            if isinstance(op, HigherOrderOperator):  # It runs its functions with no mode on.
                if not self.allows(op):
                    raise refusals.refusal(op) from None
                return op(*args, **kwargs)
            route = None if self.allows(op) else routes.route_of(op)
            self._routes[id(op)] = op, route
        result = op._op(*args, **kwargs) if route is None else route(self, args, kwargs)
        self.guard.note(op, args, result)
        return result

    def allows(self, op: OpOverload) -> bool:
        return bool(self.allow) and refusals.stem(name_of(op)) in self.allow


def current() -> Scope | None:
    """The innermost scope of this thread."""
    for i in range(torch._C._len_torch_dispatch_stack()):
        if isinstance(mode := torch._C._get_dispatch_stack_at(i), Scope):
            return mode
    return None


@contextlib.contextmanager
def _beneath_others() -> Iterator[None]:
    modes = _get_current_dispatch_mode_stack()
    others = [x for x in modes if not (x.is_infra_mode() or isinstance(x, Scope))]
    for _ in others:
        torch._C._pop_torch_dispatch_stack(None)
    yield
    for other in others:
        torch._C._push_on_torch_dispatch_stack(other)


def _replace(old: Scope | None, new: Scope | None) -> None:
    with _beneath_others():
        if old:
            torch._C._pop_torch_dispatch_stack(None)
        if new:
            torch._C._push_on_torch_dispatch_stack(new)
    torch._C._dispatch_tls_set_dispatch_key_included(ABOVE, new is not None)


def push(allow: frozenset[str]) -> None:
    """Open a scope."""
    outer = current()
    _replace(outer, Scope(allow | outer.allow if outer else allow, outer))
    torch._C._set_graph_executor_optimize(False)  # TorchScript would fuse and rewrite.


def pop() -> None:
    """Close the innermost scope."""
    if (scope := current()) is None:
        raise RuntimeError("reproducible() must be closed by the thread that opened it.")
    _replace(scope, scope.outer)
    torch._C._set_graph_executor_optimize(scope.was_optimizing)
    if not scope.outer:
        scope.guard.hook_results()


def _layer(op: OpOverload, handler: Handler) -> Callable[..., Any]:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    casts = [x for x in ("cpu", "cuda") if has_kernel(op.name(), f"Autocast{x.upper()}")]
    check = PRECONDITIONS.get(name_of(op))

    def computed(scope: Scope, args: Any, kwargs: Any) -> Any:
        if not all(map(is_ordinary, args)):
            return STOCK
        if check:
            refusals.explained(op, check, args, {})
        return refusals.explained(op, handler, args, kwargs)

    run = with_repeats(computed) if name_of(op) in BY_LAYOUT else computed

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        scope = current()
        # Autocast's kernel converts the arguments, and calls the operation again without autocast.
        is_cast = torch._C._is_any_autocast_enabled() and any(
            torch.is_autocast_enabled(x) and args[0].device.type == x for x in casts
        )
        if scope and not (is_cast or scope.allows(op)):
            result = run(scope, args, kwargs)
            if result is not STOCK:
                scope.guard.note(op, args, result)
                return result
        return op.redispatch(keys.remove(ABOVE), *args, **kwargs)

    return kernel


def _register() -> list[torch.library.Library]:
    """These kernels do nothing in a thread that has not included their key."""
    rest, aten = (torch.library.Library(name, "IMPL") for name in ("_", "aten"))
    rest.fallback(torch.library.fallthrough_kernel, ABOVE_AUTOGRAD)
    # Such operators as that of an autograd.Function under torch.func have a dispatcher in Python.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(ABOVE)
    for operator in torch._ops._higher_order_ops.values():
        operator.fallthrough(ABOVE)
    for name, handler in LAYERS.items():
        for op in routes.functional_overloads(name):
            aten.impl(op, _layer(op, handler), ABOVE_AUTOGRAD, with_keyset=True)
    return [rest, aten]


_LIBRARIES = _register()
