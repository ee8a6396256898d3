"""The loop over a step's micro-batches. In each round, every process runs one."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from samebits.arrays import arguments
from samebits.torch.batches import changes, parallel, seeds, sums
from samebits.torch.batches.gradients import Gradient, require_ready
from samebits.torch.batches.outsiders import Outsiders
from samebits.torch.batches.peers import Peers, quietly

_IN_A_LOOP: set[nn.Module] = set()


def micro_batches(model: nn.Module, count: int) -> Iterable[int]:
    """This process's share of `range(count)`. Run forward and backward once for each.

    When the loop has ended, each `.grad` is the mean of the micro-batches' gradients, added in
    float32 in their order, whichever process computed them. Until then it is None. A loop that is
    left early sets no gradient, and raises in the other processes.

    A micro-batch's random numbers depend on its index, and on the state that the first process's
    generator had before the loop. Afterwards all processes have one state.

    Args:
        model: A module that holds every model that the loop calls. Under DDP or FSDP2 its
            processes share the micro-batches, and otherwise this one gets all.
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
        raise TypeError(f"micro_batches takes an nn.Module first, got {type(model).__name__}.")
    count = arguments.integer("count", count, 1)
    if not any(x.requires_grad for x in model.parameters()):
        raise ValueError(
            "The model has no parameter that requires a gradient. Pass the one to train."
        )
    return _MicroBatches(model, count)


@dataclasses.dataclass(frozen=True)
class _MicroBatches:
    """An iterable that keeps no reference to its generator, so leaving a `for` ends the step."""

    model: nn.Module
    count: int

    def __iter__(self) -> Iterator[int]:
        return _Step(self.model, self.count).run()


class _Step:
    def __init__(self, model: nn.Module, count: int) -> None:
        self._model, self._count, self._device = model, count, parallel.device_of(model)
        self._peers = Peers(parallel.groups_of(model), self._device)
        self._refusal = ""

    def run(self) -> Iterator[int]:
        own_state, peers = torch.get_rng_state(), self._peers
        owners = {x for x in self._model.modules() if x._parameters}
        if owners & _IN_A_LOOP:  # The others may still be in that loop, so they are not told.
            raise ValueError(
                "An earlier loop over micro_batches is still open on this model. Run it to its "
                "end, or call close() on its iterator."
            )
        try:
            _IN_A_LOOP.update(owners)
            with contextlib.ExitStack() as stack:
                state = self._begin(own_state)
                self._take_over(stack)
                for start in range(0, self._count, peers.size):
                    if (index := start + peers.index) < self._count:
                        with quietly():
                            seeds.begin_micro_batch(state, index, self._device)
                        torch.clear_autocast_cache()  # A cached cast reorders autograd's sums.
                        yield index
                        self._end_micro_batch(index)
                    self._end_round()
                with peers.exchanging():
                    means = sums.take_means(self._sums, peers, self._count)
        except BaseException as error:
            torch.set_rng_state(own_state)
            peers.leave(str(error) or self._refusal)
            if isinstance(error, GeneratorExit):  # Nothing raised here would reach the caller.
                message = "A loop over micro_batches was left before its end, and set no gradient."
                logging.getLogger("samebits").warning(message)
            raise
        finally:
            _IN_A_LOOP.difference_update(owners)
        with quietly():
            seeds.end_step(state, self._count, self._device)
            self._snapshot.move_statistics(means)
        for weight, grad in self._old_grads.items():
            weight.grad = grad
        for gradient in self._gradients:
            if gradient.sum in means:
                gradient.set(means.pop(gradient.sum))

    def _begin(self, own_state: Tensor) -> Tensor:
        """Check the model, and return the state of the first process's generator."""
        model, peers = self._model, self._peers
        parallel.prepare(model)
        if parallel.sharded_modules(model) and self._count % peers.size:
            raise ValueError(
                f"Under FSDP2, {peers.size} processes cannot share {self._count} micro-batches, "
                "since each must run as many as the others. Use a number of processes that "
                "divides the count."
            )
        changes.require_initialised(model)
        self._weights = dict(model.named_parameters())
        trained = {name: x for name, x in self._weights.items() if x.requires_grad}
        for name, weight in trained.items():
            require_ready(name, weight)
        saved = [getattr(*x) for x in changes.saved_buffers(model).values()]
        layout = [(x.shape, x.dtype) for x in (*trained.values(), *saved)]
        peers.meet(
            f"begins {self._count} micro-batches, with {len(trained)} parameters to train, "
            f"{len(saved)} buffers (layout {zlib.crc32(str(layout).encode()):08x}) and "
            f"{sum(x.training for x in model.modules())} modules in training mode."
        )
        peers.flag_count = len(layout)
        with peers.exchanging():
            parallel.share_buffers(model, set(saved))
            return peers.first(own_state)

    def _take_over(self, stack: contextlib.ExitStack) -> None:
        model, wholes = self._model, parallel.gathered_weights(self._model)
        with quietly():
            self._snapshot = changes.Snapshot(model, wholes)
        self._gradients = [
            Gradient(name, x, wholes.get(x, x))
            for name, x in self._weights.items()
            if x.requires_grad
        ]
        self._sums = [*(x.sum for x in self._gradients), *self._snapshot.sums]
        self._old_grads = {x: x.grad for x in self._weights.values()}
        model.zero_grad()
        stack.callback(model.zero_grad)
        stack.callback(quietly()(self._snapshot.restore_buffers))
        stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self._outsiders = Outsiders(model, self._refuse)
        stack.enter_context(self._outsiders.watched())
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
        """Reduce the gradients that every process has by now, so that few are unsharded at once."""
        module = repr(name) if name else "the root module"
        lacking = self._peers.meet(
            f"gathers the weights of {module}.", [x.term is None for x in self._sums]
        )
        ready = [x for x, lacks in zip(self._gradients, lacking, strict=False) if not lacks]
        for gradient in ready:
            gradient.is_sent = True
        with self._peers.exchanging():
            sums.add_terms([x.sum for x in ready], self._peers)

    def _end_micro_batch(self, index: int) -> None:
        if self._refusal:  # The loop's body has caught this error, so raise it again.
            raise RuntimeError(self._refusal)
        for name, weight in self._weights.items():
            if weight.grad is not None:
                raise RuntimeError(
                    f"{name!r} got a gradient that micro_batches cannot add in order. Within the "
                    "loop do not set .grad or requires_grad, and under FSDP2 use a parameter "
                    "only within the forward pass of its module."
                )
        self._peers.require_together()
        if not any(x.is_sent or x.sum.term is not None for x in self._gradients):
            raise RuntimeError(
                f"Micro-batch {index} gave no gradient. Call backward() for each index before "
                "the next is taken, so do not make a list of them or read ahead. To leave a "
                "micro-batch out, multiply its loss by zero. If the loss is not finite, call "
                "backward() all the same and skip the step, as skip_nonfinite does."
            )
        parallel.reset(self._model)
        with quietly():
            self._snapshot.end_micro_batch()
            if index + self._peers.size >= self._count:
                self._snapshot.require_same_parameters()
                self._outsiders.require_unchanged()

    def _end_round(self) -> None:
        for gradient in self._gradients:
            gradient.is_sent = False
        given = self._peers.meet("ends a round.", [x.term is not None for x in self._sums])
        with self._peers.exchanging():
            sums.add_terms(
                [x for x, has in zip(self._sums, given, strict=True) if has], self._peers
            )
