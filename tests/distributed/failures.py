"""Loops that fail, mostly in one process only. Each returns what this process was told."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from samebits.torch import micro_batches
from samebits.torch.sharding import local_part, whole


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(4))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x, between=lambda i, x: x, skipped=None):
        for i, layer in enumerate(self.layers):
            x = x if i == skipped else between(i, layer(x))
        return x.sum()


def wrapped(wrapper):
    torch.manual_seed(0)
    if wrapper == "DDP":
        return DistributedDataParallel(Chain())
    model = Chain()
    for module in [*model.layers, model]:
        fully_shard(module, mesh=mesh())
    return model


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def loop(model, body=lambda model, x: model(x).backward(), count=6):
    """The last process runs `body` for its second micro-batch. If that returns True, it breaks."""
    for turn, _ in enumerate(micro_batches(model, count)):
        if not (is_last() and turn == 1):
            model(torch.randn(2, 5)).backward()
        elif body(model, torch.randn(2, 5)):
            break


def fail(*_):
    raise RuntimeError("Out of memory")


def in_backward(i, x):
    if i == 1:
        x.register_hook(fail)
    return x


def count_calls(model, x):
    getattr(model, "module", model).seen += 1
    model(x).backward()


def twice(model):
    for _ in micro_batches(model, 6):
        for _ in range(2):
            model(torch.ones(2, 5)).backward()


def with_a_penalty(model):
    for _ in micro_batches(model, 6):
        model(torch.ones(2, 5)).backward()
        model.layers[0].weight.sum().backward()


def with_an_old_gradient(model):
    weight = next(model.parameters())
    weight.grad = torch.ones_like(weight) if is_last() else None
    with contextlib.ExitStack() as stack:
        stack.callback(model.zero_grad)
        loop(model)


def with_other_parameters(model):
    with contextlib.ExitStack() as stack:
        stack.callback(next(model.parameters()).requires_grad_(is_last()).requires_grad_)
        loop(model)


def in_eval_mode(model):
    with contextlib.ExitStack() as stack:
        stack.callback(model.train(not is_last()).train)
        loop(model)


def with_a_write(model):
    weight = local_part(next(model.parameters())).data
    with contextlib.ExitStack() as stack:
        stack.callback(weight.copy_, weight.clone())
        loop(model, lambda model, x: model(x).backward() or weight.add_(1) is None)


def catching(model):
    for turn, _ in enumerate(micro_batches(model, 6)):
        with contextlib.suppress(RuntimeError):
            model(torch.ones(2, 5), skipped=1 if is_last() and turn == 0 else None).backward()


def kept_open(model):
    with contextlib.closing(iter(micro_batches(model, 6))) as first:
        next(first)
        loop(model)


def unwrapped(model):
    for _ in micro_batches(model.module, 6):
        model(torch.ones(2, 5)).backward()


def renormalising(_):
    model = fully_shard(nn.Embedding(4, 4, max_norm=0.5), mesh=mesh())
    for _ in micro_batches(model, 6):
        model(torch.arange(4)).sum().backward()


def with_a_teacher(model):
    teacher = wrapped("FSDP2")
    loop(model, lambda _, x: teacher(x))


def apart():
    model = Chain()
    fully_shard(model.layers[0], mesh=mesh())
    model.layers[1] = DistributedDataParallel(model.layers[1], process_group=alone())
    return model


def alone():
    return [dist.new_group([i]) for i in range(dist.get_world_size())][dist.get_rank()]


def ignoring():
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        model := Chain(), ["layers.2.bias"]
    )
    return DistributedDataParallel(model)


FAILURES = {
    "break": lambda model: loop(model, lambda model, x: model(x).backward() or True),
    "in forward": lambda model: loop(model, lambda model, x: model(x, fail)),
    "in backward": lambda model: loop(model, lambda model, x: model(x, in_backward).backward()),
    "buffer": lambda model: loop(model, count_calls),
    "counts": lambda model: loop(model, count=12 if is_last() else 6),
    "parameters": with_other_parameters,
    "eval": in_eval_mode,
    "weights": with_a_write,
    "no backward": lambda model: loop(model, lambda model, x: None),
    "caught": catching,
    "kept": kept_open,
    "teacher": with_a_teacher,
    "max_norm": renormalising,
    "static graph": lambda _: loop(DistributedDataParallel(Chain(), static_graph=True)),
    "unwrapped": unwrapped,
    "old gradient": with_an_old_gradient,
    "skip": lambda model: loop(model, lambda model, x: model(x, skipped=1).backward()),
    "uneven": lambda model: loop(model, count=5),
    "twice": twice,
    "penalty": with_a_penalty,
    "columns": lambda _: loop(
        fully_shard(nn.Linear(6, 6), mesh=mesh(), shard_placement_fn=lambda x: Shard(x.ndim - 1))
    ),
    "tensor parallel": lambda _: loop(
        parallelize_module(nn.Linear(5, 6), mesh(), ColwiseParallel())
    ),
    "two groups": lambda _: loop(apart()),
    "ignored": lambda _: loop(ignoring()),
}


def gradients(model):
    loop(model)
    return [whole(x.grad) for x in model.parameters()]


def play(scene, folder=None):
    """After the failure, the same model must take the step that it would have taken without."""
    wrapper, failure = scene.split(": ")
    expected, model, message = gradients(wrapped(wrapper)), wrapped(wrapper), ""
    state = torch.get_rng_state()
    try:
        FAILURES[failure](model)
    except (RuntimeError, ValueError) as error:
        message = str(error)
    assert all(x.grad is None for x in model.parameters())
    assert not any(model.buffers())
    torch.set_rng_state(state)
    assert all(map(torch.equal, gradients(model), expected))
    model.zero_grad()
    model(torch.full([2, 5], dist.get_rank() + 1.0)).backward()  # The wrapper works as before.
    found = whole(next(model.parameters()).grad)
    dist.broadcast(first := found.clone(), 0)
    assert torch.equal(found, first)
    return message
