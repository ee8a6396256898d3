"""What may stand between a torch operation and memory: tracers, modes and transforms."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet, _functorch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

ABOVE_AUTOGRAD = "TESTING_ONLY_GenericMode"
"""The one dispatch key above autograd and the transforms that torch itself leaves unused."""
ABOVE: Any = torch._C._parse_dispatch_key(ABOVE_AUTOGRAD)

_USUAL = DispatchKeySet(DispatchKey.BackendSelect) | DispatchKeySet(DispatchKey.ADInplaceOrView)
_PYTHON = DispatchKeySet(DispatchKey.Python)
_UNUSUAL = ~(_USUAL | DispatchKeySet(ABOVE)).raw_repr()
_OF_MODES = (_PYTHON | DispatchKeySet(DispatchKey.PythonTLSSnapshot)).raw_repr()
_FAKE = torch._C._TorchDispatchModeKey.FAKE
with torch._C._ForceDispatchKeyGuard(_USUAL, _PYTHON), torch._C._DisableAutocast():
    _SKIPPED = torch._C._dispatch_tls_local_exclude_set()  # Autocast is on unless it is excluded.

is_transformed = torch._C._are_functorch_transforms_active


class OwnMode(TorchDispatchMode):
    """A dispatch mode of samebits. Our functions bypass it, so `is_watched` ignores it."""

    def allows(self, op: Any) -> bool:
        """Whether the user lets an operation through unchecked."""
        raise NotImplementedError


class OwnFunctionMode(TorchFunctionMode):
    """A `TorchFunctionMode` of samebits, which `is_watched` ignores."""


def is_watched() -> bool:
    """Whether anything but torch's own kernels and our mode would see this thread's operations."""
    keys = torch._C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL
    if keys and not (keys == _OF_MODES and _is_ours_alone()):
        return True
    # A default device is a mode too, but every allocation here names its device.
    return torch._C._is_torch_function_mode_enabled() and any(
        type(mode) is not DeviceContext and not isinstance(mode, OwnFunctionMode)
        for mode in _get_current_function_mode_stack()
    )


def _is_ours_alone() -> bool:
    count = torch._C._len_torch_dispatch_stack()
    return count == 1 and isinstance(torch._C._get_dispatch_stack_at(0), OwnMode)


def has_subclass(types: Sequence[Any]) -> bool:
    """Whether any type overrides `__torch_dispatch__`. A mode must let that run first."""
    return any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types)


def is_faked() -> bool:
    """Whether fake tensor mode is on, as when a DTensor works out a result's shape."""
    return torch._C._get_dispatch_mode(_FAKE) is not None


def count_writes(op: Any, args: Sequence[Any]) -> None:
    """Bump the versions of what a `_foreach_` operation writes. Below a mode, torch does not."""
    if op._schema.is_mutable and op._opname.startswith("_foreach_"):
        torch.autograd.graph.increment_version(args[0])


def is_below_autograd() -> bool:
    """Whether the caller runs inside an operation's kernel, where autograd must record nothing."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.AutogradFunctionality)


def is_recorded() -> bool:
    """Whether operations go into a graph, in which a value that Python reads would be frozen."""
    if not (torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()) or not is_watched():
        return False
    modes = _get_current_dispatch_mode_stack()
    return torch._C._is_tracing() or any(mode.is_infra_mode() for mode in modes)


def is_functionalized() -> bool:
    """Whether `torch.func.functionalize` is the innermost transform."""
    top = _functorch.peek_interpreter_stack()
    return top is not None and top.key() == _functorch.TransformType.Functionalize


def untraced_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    """A shape as integers, where `torch.jit.trace` would give tensors."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        return tuple(tensor.shape)
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def unwatched() -> contextlib.AbstractContextManager[Any]:
    """Within this context operations act on real memory, and no mode or subclass sees them."""
    if torch._C._len_torch_dispatch_stack() or is_watched():
        guard = torch._C._ForceDispatchKeyGuard(_USUAL, _SKIPPED)
        return within(guard, torch._C.DisableTorchFunction())
    return torch._C.DisableTorchFunction()


def writing() -> contextlib.AbstractContextManager[Any]:
    """Within this context any tensor can be written, and no Python runs for it."""
    guard = torch._C._InferenceMode(True)  # Written in C, so no interruption can leave it on.
    if torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled():
        return within(guard, unwatched())  # The guard is on as soon as it is made.
    return guard


@contextlib.contextmanager
def within(outer: Any, inner: Any) -> Iterator[None]:
    """Two contexts as one."""
    with outer, inner:
        yield
