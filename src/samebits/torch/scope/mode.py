"""The two places where the scope meets torch's dispatcher.

A dispatch mode, below autograd, sees every operation. It lies beneath all other modes, so those
see what they would see without it. Layers are caught earlier, by a key above autograd, before torch
has chosen their operations by device and layout. Unlike a function mode, that key also sees the
calls that torch itself makes, and is in force when a checkpoint is recomputed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from samebits.arrays.torch_modes import ABOVE, ABOVE_AUTOGRAD, OwnMode, has_subclass
from samebits.torch.scope import refusals, routes
from samebits.torch.scope.operands import is_ordinary
from samebits.torch.scope.tables import LAYERS, STOCK, Handler, name_of


class Scope(OwnMode):
    """Sends each operation along its route."""

    def __init__(self, allow: frozenset[str], outer: Scope | None) -> None:
        super().__init__()
        self.allow, self.outer = allow, outer
        self._routes: dict[OpOverload, routes.Route | None] = {}
        self._latest: Tensor | None = None
        """A result whose place in autograd's graph is not known yet."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled within the scope.

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if types and has_subclass(types):
            return NotImplemented
        try:
            route = self._routes[op]
        except KeyError:
            route = self._routes[op] = None if self.allows(op) else routes.route_of(op)
        if route is None:
            return op._op(*args, **kwargs)
        result = route(self, args, kwargs)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            self.guard_latest()
            self._latest = _first(result)
        return result

    def allows(self, op: OpOverload) -> bool:
        """Whether the user lets an operation through unchecked."""
        return bool(self.allow) and refusals.stem(name_of(op)) in self.allow

    def guard_latest(self) -> None:
        """Autograd has given it its node by the time of the next operation."""
        latest, self._latest = self._latest, None
        _guard(latest)


def _first(result: Any) -> Tensor | None:
    first = result[0] if isinstance(result, tuple | list) and result else result
    return first if isinstance(first, Tensor) else None


def _guard(result: Tensor | None) -> None:
    """See to it that no gradient flows through a result outside the scope."""
    if result is not None and (node := (result if result._base is None else result._base).grad_fn):
        node.register_prehook(_require_scope)


def _require_scope(grads: object) -> None:
    if current() is None:
        raise RuntimeError(
            "This graph was built under samebits.torch.reproducible(), but its backward pass runs "
            "outside, where torch's own kernels would compute the gradients. Call backward() or "
            "autograd.grad() within the scope too."
        )


def current() -> Scope | None:
    """The innermost scope of this thread."""
    return next((x for x in _get_current_dispatch_mode_stack() if isinstance(x, Scope)), None)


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
            old.guard_latest()
        if new:
            torch._C._push_on_torch_dispatch_stack(new)
    torch._C._dispatch_tls_set_dispatch_key_included(ABOVE, new is not None)


def push(allow: frozenset[str]) -> None:
    """Open a scope."""
    outer = current()
    _replace(outer, Scope(allow | outer.allow if outer else allow, outer))


def pop() -> None:
    """Close the innermost scope."""
    if (scope := current()) is None:
        raise RuntimeError("reproducible() must be closed by the thread that opened it.")
    _replace(scope, scope.outer)


def _layer(op: OpOverload, handler: Handler) -> Callable[..., Any]:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    casts = [x for x in ("cpu", "cuda") if has_kernel(op.name(), f"Autocast{x.upper()}")]

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        scope = current()
        # Autocast's kernel converts the arguments, and calls the operation again without autocast.
        is_cast = any(torch.is_autocast_enabled(x) and args[0].device.type == x for x in casts)
        if scope and not (is_cast or scope.allows(op)) and all(map(is_ordinary, args)):
            result = refusals.explained(op, handler, args, kwargs)
            if result is not STOCK:
                _guard(_first(result))
                return result
        return op.redispatch(keys.remove(ABOVE), *args, **kwargs)

    return kernel


def _register() -> list[torch.library.Library]:
    """These kernels do nothing in a thread that has not included their key."""
    rest, aten = (torch.library.Library(name, "IMPL") for name in ("_", "aten"))
    rest.fallback(torch.library.fallthrough_kernel, ABOVE_AUTOGRAD)
    for name, handler in LAYERS.items():
        for op in routes.functional_overloads(name):
            aten.impl(op, _layer(op, handler), ABOVE_AUTOGRAD, with_keyset=True)
    return [rest, aten]


_LIBRARIES = _register()
