"""What may stand between a torch operation and memory: tracers, modes and transforms."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch._C import DispatchKey, DispatchKeySet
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


def within_op() -> contextlib.AbstractContextManager[None]:
    """The context for the body of an op. A watcher that is still there has chosen to run it."""
    return unwatched() if is_watched() else contextlib.nullcontext()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Within this context operations act on real memory, and no mode or subclass sees them."""
    with torch._C._ForceDispatchKeyGuard(_USUAL, _PYTHON), torch._C.DisableTorchFunction():
        yield
