"""Gives an existing `nn.Module` a precision policy."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from samebits.arrays import arguments, dtypes
from samebits.precision import scope, torch_operands, torch_recomputing
from samebits.precision.casts import cast
from samebits.precision.policy import Policy, run_layer

M = TypeVar("M", bound=nn.Module)

_FUSED = nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder
"""Under any function mode these would give up their fused kernels, and so change their bits."""


def apply_policy(
    module: M,
    policy: Policy | str,
    overrides: Mapping[Any, Policy | str] | None = None,
    *,
    defer_casts: bool = False,
) -> M:
    """Make a module and each of its submodules a layer of a policy, in place. Returns the module.

    Parameters are stored in the `param` dtype, and read like a `Variable` during a forward pass.
    Every submodule casts its floating inputs to its `compute` dtype. The module itself, and each
    submodule that an override names, casts its outputs as `Policy.wrap` does.

    A product whose factors differ in dtype, as when one has met a float32 buffer, is computed in
    `compute`. `torch.utils.checkpoint` recomputes under the policy, whatever it is given.

    Parameters stay the same objects, so ties and `state_dict` keys survive. Buffers are neither
    converted nor cast, since a write to a cast would be lost. Batch and instance norms keep
    parameters and statistics in float32 (float64 if they compute in it), as torch's kernels want.

    Args:
        module: Not yet compiled, scripted or sharded.
        policy: A policy, or a name that `Policy.parse` reads.
        overrides: Other policies for submodules and all that is in them. A key is a pattern for
            names, a type or a tuple of types, as in `{nn.LayerNorm: "float32"}`. A later key wins.
        defer_casts: If True, a module leaves its inputs as they are when it contains a submodule
            with another `compute` dtype. Otherwise the outer module rounds them first.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"apply_policy takes an nn.Module, got a {type(module).__name__}.")
    defer_casts = arguments.flag("defer_casts", defer_casts)
    chosen = {key: _as_policy(value) for key, value in (overrides or {}).items()}
    names = [name for name, _ in module.named_modules(remove_duplicate=False)]
    for key in chosen:
        if isinstance(key, str) and not any(fnmatch.fnmatchcase(name, key) for name in names):
            hint = arguments.suggestion(key, names[1:21])
            raise ValueError(f"overrides[{key!r}] matches no submodule. {hint}")

    layers: dict[nn.Module, tuple[Policy, str]] = {}
    stored: dict[torch.Tensor, tuple[str, str]] = {}
    for name, layer, own in _layers("", module, _as_policy(policy), chosen, True):
        _require_plain(name, layer)
        if layers.setdefault(layer, (own, name))[0] != own:
            raise ValueError(
                f"{layers[layer][1]!r} and {name!r} are one module. Give them one policy."
            )
        for label, tensor, dtype in _storage(name, layer, own):
            if stored.setdefault(tensor, (dtype, label))[0] != dtype:
                raise ValueError(f"{stored[tensor][1]!r} and {label!r} are tied. Store them alike.")

    for tensor, (dtype, _) in stored.items():
        _convert(tensor, dtype)
    for layer, (own, _) in layers.items():
        layer.__dict__["_samebits_policy"] = own
        layer.__dict__["_samebits_defers"] = defer_casts and any(
            layers[inner][0].compute != own.compute for inner in layer.modules()
        )
        if not isinstance(layer, _Layer):
            layer.__class__ = _layer_class(type(layer))
    return module


def _as_policy(policy: Policy | str) -> Policy:
    return policy if isinstance(policy, Policy) else Policy.parse(policy)


def _matches(key: Any, name: str, module: nn.Module) -> bool:
    if isinstance(key, str):
        return fnmatch.fnmatchcase(name, key)
    if not all(isinstance(kind, type) for kind in (key if isinstance(key, tuple) else [key])):
        raise TypeError(f"overrides has the key {key!r}. Use a submodule's name or type.")
    return isinstance(module, key)


def _layers(
    name: str, module: nn.Module, policy: Policy, overrides: Mapping[Any, Policy], is_top: bool
) -> Iterator[tuple[str, nn.Module, Policy]]:
    """Each module with its policy. An inherited one has `output="bool"`, so it casts no result."""
    for key, override in overrides.items():
        if _matches(key, name, module):
            policy, is_top = override, True
    yield name, module, policy if is_top else dataclasses.replace(policy, output="bool")
    for key, child in module._modules.items():
        if child is not None:
            yield from _layers(f"{name}.{key}".lstrip("."), child, policy, overrides, False)


def _require_plain(name: str, module: nn.Module) -> None:
    label = repr(name) if name else "The module"
    if isinstance(module, torch.jit.ScriptModule) or "forward" in module.__dict__:
        raise TypeError(f"{label} is already compiled or wrapped. Apply the policy before that.")
    if any(nn.parameter.is_lazy(p) for p in module.parameters(recurse=False)):
        raise TypeError(f"{label} is lazy. Run it once before applying the policy.")


def _storage(
    name: str, module: nn.Module, policy: Policy
) -> Iterator[tuple[str, torch.Tensor, str]]:
    """The floating tensors that a module's policy stores, with their names and dtypes."""
    tensors: dict[str, torch.Tensor] = dict(module.named_parameters(name, recurse=False))
    dtype = policy.param
    if isinstance(module, _NormBase):
        tensors |= dict(module.named_buffers(name, recurse=False))
        dtype = dtypes.compute_dtype(policy.compute)
    if policy.param in dtypes.FLOATS:
        yield from ((label, x, dtype) for label, x in tensors.items() if x.is_floating_point())


def _convert(tensor: torch.Tensor, dtype: str) -> None:
    if dtypes.name_of(tensor.dtype) != dtype:
        grad, tensor.grad = tensor.grad, None
        data = tensor.detach()
        tensor.data = data.to(getattr(torch, dtype)) if data.is_meta else cast(data, dtype)
        tensor.grad = None if grad is None else cast(grad, dtype)


class _Layer:
    """A mixin, before a module's own class, that reads parameters in the dtype of the scope."""

    _original: type[nn.Module]

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)  # type: ignore[misc]
        is_cast = isinstance(value, torch.Tensor) and not isinstance(self, _NormBase)
        if is_cast and name in self._parameters:
            return torch_operands.unmatched(cast, value, scope.current())
        return value

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_layer, (self._original,), self.__getstate__()


def _new_layer(original: type[nn.Module]) -> Any:
    return object.__new__(_layer_class(original))


def _layer_class(original: type[nn.Module]) -> Any:
    """The class with `_Layer` before it. Python's weak list of subclasses serves as the cache."""
    torch_recomputing.install()
    for known in original.__subclasses__():
        if known.__bases__ == (_Layer, original):
            return known

    @functools.wraps(original.forward)  # Trainers read its signature.
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A slice of a Sequential is a new instance of this class, with no policy of its own.
        policy = self.__dict__.get("_samebits_policy")
        if policy is None:
            return original.forward(self, *args, **kwargs)
        compute = policy.compute if policy.compute in dtypes.FLOATS else None
        if isinstance(self, _FUSED) and not self.training:
            compute = None
        function = functools.partial(torch_operands.matched, compute, original.forward, self)
        defers = self.__dict__.get("_samebits_defers", False)  # An older pickle lacks it.
        return torch_operands.unmatched(
            run_layer, policy, function, args, kwargs, cast_inputs=not defers
        )

    members = {"forward": forward, "_original": original, "__module__": original.__module__}
    return type(original.__name__, (_Layer, original), members)
