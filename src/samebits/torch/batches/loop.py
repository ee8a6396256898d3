"""The loop over a step's micro-batches. In each round, every process runs one."""

from __future__ import annotations

import contextlib
import logging
import zlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from samebits.arrays import arguments
from samebits.arrays.torch_modes import unwatched
from samebits.torch.batches import parallel, seeds, sums
from samebits.torch.batches.buffers import buffers_of
from samebits.torch.batches.gradients import Gradient, require_ready
from samebits.torch.batches.peers import Peers


def micro_batches(model: nn.Module, count: int) -> Iterator[int]:
    """This process's share of `range(count)`. Run forward and backward once for each.

    When the loop has ended, each `.grad` is the mean of the micro-batches' gradients, added in
    float32 in their order, whichever process computed them. Until then it is None. A loop that is
    left early sets no gradient, and raises in the other processes.

    A micro-batch's random numbers depend on its index, and on the state that the first process's
    generator had before the loop. Afterwards all processes have one state.

    Args:
        model: A module that has all the parameters. Under DDP or FSDP2 its processes share the
            micro-batches, and otherwise this one gets all.
        count: The micro-batches of a step, over all processes. Under FSDP2, a multiple of their
            number.

    Example:
        >>> import torch, samebits.torch
        >>> model, data = torch.nn.Linear(1, 1), torch.tensor([[1.0], [2.0], [6.0]])
        >>> for i in samebits.torch.micro_batches(model, 3):
        ...     model(data[i]).backward()
        >>> model.weight.grad
        tensor([[3.]])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"micro_batches takes an nn.Module first, not a {type(model).__name__}.")
    count = arguments.integer("count", count, 1)
    if not any(x.requires_grad for x in model.parameters()):
        raise ValueError(
            "The model has no parameter that requires a gradient. Pass the one to train."
        )
    return _Step(model, count).run()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Sums and quotients are exact in stock torch, and a record has no use for them."""
    with torch.no_grad(), unwatched(), torch._C._DisableAutocast():
        yield


class _Step:
    def __init__(self, model: nn.Module, count: int) -> None:
        self._model, self._count, self._device = model, count, parallel.device_of(model)
        self._peers = Peers(parallel.groups_of(model), self._device)
        self._refusal = ""

    def run(self) -> Iterator[int]:
        own_state, peers = torch.get_rng_state(), self._peers
        try:
            with contextlib.ExitStack() as stack:
                self._open(stack)
                with _quietly():
                    state = peers.first(own_state)
                for start in range(0, self._count, peers.size):
                    if (index := start + peers.index) < self._count:
                        with _quietly():
                            seeds.begin_micro_batch(state, index, self._device)
                        yield index
                    self._end_round()
                with _quietly():
                    means = sums.take_means(self._sums, peers, self._count)
        except BaseException as error:
            torch.set_rng_state(own_state)
            peers.leave(str(error) or self._refusal)
            if isinstance(error, GeneratorExit):  # Nothing raised here would reach the caller.
                message = "A loop over micro_batches was left before its end, and set no gradient."
                logging.getLogger("samebits").warning(message)
            raise
        with _quietly():
            seeds.end_step(state, self._count, self._device)
            for buffer in self._buffers:
                if buffer.change in means:
                    buffer.move(means.pop(buffer.change))
        for gradient in self._gradients:
            if gradient.sum in means:
                gradient.set(means.pop(gradient.sum))

    def _open(self, stack: contextlib.ExitStack) -> None:
        model, peers = self._model, self._peers
        parallel.prepare(model)
        if parallel.sharded_modules(model) and self._count % peers.size:
            raise ValueError(
                f"Under FSDP2, {peers.size} processes cannot share {self._count} micro-batches, "
                "since each must run as many as the others. Use a number of processes that "
                "divides the count."
            )
        self._weights = dict(model.named_parameters())
        trained = {name: x for name, x in self._weights.items() if x.requires_grad}
        for name, weight in trained.items():
            require_ready(name, weight)
        with _quietly():
            self._buffers = buffers_of(model)
        changes = [x.change for x in self._buffers if x.change]
        layout = zlib.crc32(str([(x.shape, x.dtype) for x in trained.values()]).encode())
        peers.meet(
            f"begins {self._count} micro-batches, with {len(trained)} parameters to train "
            f"(layout {layout:08x}) and {len(changes)} running statistics."
        )
        peers.flag_count = len(trained) + len(changes)
        wholes = parallel.gathered_weights(model)
        self._gradients = [Gradient(name, x, wholes.get(x, x)) for name, x in trained.items()]
        self._sums = [*(x.sum for x in self._gradients), *changes]
        stack.callback(self._restore, [x.grad for x in self._weights.values()])
        model.zero_grad()
        stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
        stack.enter_context(parallel.taken_over(model, self._before_gathering))
        for gradient in self._gradients:
            stack.enter_context(gradient.taken(self._refuse))

    def _refuse(self, message: str) -> NoReturn:
        self._refusal = message
        raise RuntimeError(message)

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        own = {x.weight for x in self._gradients}
        if any(x in own for group in optimizer.param_groups for x in group["params"]):
            self._refuse(
                "The loop over micro_batches has not ended, so there are no gradients to step "
                "on. Call optimizer.step() after it."
            )

    def _before_gathering(self, name: str) -> None:
        """Send the gradients that all processes have, so that few are ever whole at once."""
        module = repr(name) if name else "the root module"
        lacking = self._peers.meet(
            f"gathers the weights of {module}.", [x.term is None for x in self._sums]
        )
        ready = [x for x, lacks in zip(self._gradients, lacking, strict=False) if not lacks]
        for gradient in ready:
            gradient.is_sent = True
        with _quietly():
            sums.add_terms([x.sum for x in ready], self._peers)

    def _end_round(self) -> None:
        if self._refusal:  # The loop's body has caught it.
            raise RuntimeError(self._refusal)
        for name, weight in self._weights.items():
            if weight.grad is not None:
                raise RuntimeError(
                    f"{name!r} got a gradient that micro_batches cannot add in order. Within the "
                    "loop do not set .grad or requires_grad, and under FSDP2 use a parameter "
                    "only within the forward pass of its module."
                )
        for gradient in self._gradients:
            gradient.require_unchanged()
            gradient.is_sent = False
        with _quietly():
            for buffer in self._buffers:
                buffer.note()
            given = self._peers.meet("ends a round.", [x.term is not None for x in self._sums])
            sums.add_terms(
                [x for x, has in zip(self._sums, given, strict=True) if has], self._peers
            )

    def _restore(self, grads: list[Any]) -> None:
        for weight, grad in zip(self._weights.values(), grads, strict=True):
            weight.grad = grad
        with _quietly():
            for buffer in self._buffers:
                buffer.restore()
