"""What may stand between a torch operation and memory: tracers, modes and transforms."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet, _functorch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_USUAL = DispatchKeySet(DispatchKey.BackendSelect) | DispatchKeySet(DispatchKey.ADInplaceOrView)
_PYTHON = DispatchKeySet(DispatchKey.Python)
_UNUSUAL = ~_USUAL.raw_repr()

is_transformed = torch._C._are_functorch_transforms_active


def is_watched() -> bool:
    """Whether anything but torch's own kernels would see an operation of this thread."""
    if torch._C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL:
        return True
    # A default device is a mode too, but we name the device of all that we make.
    return torch._C._is_torch_function_mode_enabled() and any(
        type(mode) is not DeviceContext for mode in _get_current_function_mode_stack()
    )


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
    if is_watched():
        return _without_functions(torch._C._ForceDispatchKeyGuard(_USUAL, _PYTHON))
    return torch._C.DisableTorchFunction()


def writing() -> contextlib.AbstractContextManager[Any]:
    """Within this context any tensor can be written, and no Python runs for it."""
    guard = torch._C._InferenceMode(True)  # Written in C, so no interruption can leave it on.
    return _without_functions(guard) if torch._C._is_torch_function_mode_enabled() else guard


@contextlib.contextmanager
def _without_functions(guard: Any) -> Iterator[None]:
    with guard, torch._C.DisableTorchFunction():
        yield
