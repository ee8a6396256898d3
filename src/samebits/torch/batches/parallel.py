"""What the loop must know of DDP and FSDP2."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from samebits.arrays.modules import imported
from samebits.torch import sharding


def _replicated(model: nn.Module) -> list[DistributedDataParallel]:
    return [x for x in model.modules() if isinstance(x, DistributedDataParallel)]


def _is_sharded(module: nn.Module) -> bool:
    fsdp = imported("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def is_wrapper(module: nn.Module) -> bool:
    """Whether a module is DDP's or FSDP2's, so that its forward pass may communicate."""
    return isinstance(module, DistributedDataParallel) or _is_sharded(module)


def sharded_modules(model: nn.Module) -> dict[str, Any]:
    """The modules to which `fully_shard` has been applied, by name."""
    return {name: x for name, x in model.named_modules() if _is_sharded(x)}


def _units(model: nn.Module) -> dict[Any, str]:
    """The sets of parameters that FSDP2 gathers at once, each with its module's name."""
    modules = sharded_modules(model).items()
    return {unit: name for name, x in modules for unit in x._get_fsdp_state()._fsdp_param_groups}


def groups_of(model: nn.Module) -> Sequence[Any]:
    """The process groups over which a model is spread, one for each axis of its mesh."""
    grids = [[x.process_group] for x in _replicated(model)]
    grids += [unit.mesh_info.mesh.get_all_groups() for unit in _units(model)]
    if len({str(list(map(dist.get_process_group_ranks, grid))) for grid in grids}) > 1:
        raise ValueError(
            "The model's parts are spread over different groups of processes. Give DDP and "
            "fully_shard the same ones everywhere."
        )
    return grids[0] if grids else []


def device_of(model: nn.Module) -> torch.device:
    """The device on which a model computes, even if FSDP2 offloads its shards to the CPU."""
    return next(x.device for x in (*_units(model), *model.parameters()))


def prepare(model: nn.Module) -> None:
    """Reshard FSDP2's modules. Raise ValueError for a setup that is not plain data parallelism."""
    for module in sharded_modules(model).values():
        module.reshard()  # A forward pass alone leaves the root gathered.
    if any(ddp.static_graph for ddp in _replicated(model)):
        raise ValueError(
            "With static_graph=True, DDP would count backward passes that it does not reduce. "
            "Leave the option out: micro_batches has no need of it."
        )
    shards = {x.sharded_param: x for unit in _units(model) for x in unit.fsdp_params}
    ignored = {
        x
        for ddp in _replicated(model)
        for name, x in ddp.module.named_parameters(remove_duplicate=False)
        if name in ddp.parameters_to_ignore
    }
    for name, module in model.named_modules():
        if isinstance(module, nn.SyncBatchNorm) and (
            module.training or module.running_mean is None
        ):
            raise ValueError(
                f"{name!r} is a SyncBatchNorm, which mixes the micro-batches that run at once. "
                "Use BatchNorm, which sees only one micro-batch."
            )
    for name, weight in model.named_parameters():
        sharding.refuse_flattened(weight, name)
        if sharding.is_distributed(weight) and (weight not in shards or shards[weight].is_dtensor):
            raise ValueError(
                f"{name!r} is a DTensor that fully_shard has not made from a plain tensor. "
                "micro_batches serves only DDP and FSDP2, and needs the whole model."
            )
        if weight.requires_grad and weight in ignored:
            raise ValueError(f"DDP ignores {name!r}, so it may differ by process. Let DDP sync it.")


def share_buffers(model: nn.Module, saved: Container[Tensor]) -> None:
    """Broadcast the `saved` buffers, as DDP would before a forward pass.

    Other buffers are caches, whose shapes may differ by process.
    """
    for ddp in _replicated(model):
        ddp._assign_modules_buffers()
        if ddp.forward_sync_buffers and (own := [x for x in ddp.modules_buffers if x in saved]):
            ddp._default_broadcast_coalesced(own)


def reset(model: nn.Module) -> None:
    """Leave FSDP2 with nothing gathered or on its way, whatever the micro-batch did last."""
    for module in sharded_modules(model).values():
        if module._get_fsdp_state()._is_root:
            module.reset_iter_state()


def gathered_weights(model: nn.Module) -> dict[Tensor, Tensor]:
    """For each of FSDP2's shards, the whole parameter to which autograd gives the gradient.

    FSDP2 makes it when it first gathers, and from then on only frees and refills its memory.
    """
    for module in sharded_modules(model).values():
        if not all(hasattr(x, "_unsharded_param") for x in _own_parameters(module)):
            module.unshard()
            module.reshard()
    return {x.sharded_param: x.unsharded_param for unit in _units(model) for x in unit.fsdp_params}


def _own_parameters(module: Any) -> list[Any]:
    return [x for unit in module._get_fsdp_state()._fsdp_param_groups for x in unit.fsdp_params]


@dataclasses.dataclass
class _AllGather:
    """Wraps FSDP2's all-gather, to call `before` first, on the compute stream."""

    own: Any
    before: Callable[[], None]
    stream: Callable[[], contextlib.AbstractContextManager[Any]]

    def allocate(self, *args: Any, **kwargs: Any) -> Any:
        return self.own.allocate(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.stream():
            self.before()
        return self.own(*args, **kwargs)


@contextlib.contextmanager
def taken_over(model: nn.Module, before_gathering: Callable[[str], None]) -> Iterator[None]:
    """Within this context DDP sends nothing, and FSDP2 only weights, after `before_gathering`.

    FSDP2 finds no gradients to reduce, since the loop takes them first.
    """
    with contextlib.ExitStack() as stack:
        for ddp in _replicated(model):
            stack.enter_context(ddp.no_sync())
            stack.enter_context(mock.patch.object(ddp, "require_forward_param_sync", False))
            ddp.reducer._reset_state()  # An earlier pass may have left it a collective to do.
        for unit, name in _units(model).items():
            device = torch.get_device_module(unit.device)
            stream = functools.partial(device.stream, device.current_stream())
            announce = functools.partial(before_gathering, name)
            changed: Any = {
                "_all_gather_comm": _AllGather(unit._all_gather_comm, announce, stream),
                "reduce_scatter_unused_params": False,
            }
            stack.enter_context(mock.patch.multiple(unit, **changed))
        stack.callback(reset, model)
        yield
