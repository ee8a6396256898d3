"""The one torch op of all functions, with its rules for autograd, forward mode and `vmap`."""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from samebits.arrays import torch_modes
from samebits.arrays.torch import TORCH
from samebits.autodiff.call import Call
from samebits.autodiff.parameters import Signature
from samebits.autodiff.trace import Trace
from samebits.graph.rows import Rows
from samebits.targets import dynamo, names


def run(call: Call, operands: Sequence[Any]) -> Sequence[Tensor]:
    """The call's results, with a place in autograd's graph if they need one."""
    (has_grad, has_tangents), is_watched = _derivatives(operands), torch_modes.is_watched()
    if not (has_grad or has_tangents or is_watched):
        return _directly(call, operands)
    tensors = (x for x in operands if isinstance(x, Tensor))
    if is_watched and any(map(_functorch.is_legacy_batchedtensor, tensors)):
        return _over_legacy_batch(call, operands)
    if has_grad and not torch._C._is_tracing():  # jit.trace wants one graph with or without.
        call = call.with_hints
    needs_rules = has_tangents or torch_modes.is_transformed()  # An op has only reverse mode.
    if is_watched and (torch_modes.is_functionalized() or not needs_rules):
        return _as_op(call, operands)
    rules = _Rules if is_watched else _PlainRules
    return rules.apply(call, *operands)  # type: ignore[no-any-return]


def _derivatives(operands: Sequence[Any]) -> tuple[bool, bool]:
    """Whether reverse mode and forward mode follow a call."""
    has_grad = torch.is_grad_enabled() and torch._C._any_requires_grad(*operands)
    found = has_grad, forward_ad._current_level >= 0
    return (False, False) if any(found) and torch_modes.is_below_autograd() else found


def is_direct(operands: Sequence[Any]) -> bool:
    """Whether nothing in torch needs to hear of a call."""
    return not (any(_derivatives(operands)) or torch_modes.is_watched())


def _directly(call: Call, operands: Sequence[Any]) -> Sequence[Tensor]:
    """Run with dispatch modes off: the scope's mode would see nothing but allocations."""
    with torch._C._DisableTorchDispatch():
        return call.run(operands)


def _over_batch(call: Call, operands: Sequence[Any], axes: Sequence[int | None]) -> list[Tensor]:
    def checked_run(call: Call, operands: Sequence[Any]) -> Sequence[Tensor]:
        return run(call, call.trace.function.checked(TORCH, call, operands))[: len(call.returned)]

    return call.over_batch(TORCH.xp, checked_run, operands, axes)


def _over_legacy_batch(call: Call, operands: Sequence[Any]) -> list[Tensor]:
    """`jacobian(vectorize=True)` and `is_grads_batched` use an older `vmap`, which has no rules."""
    level = max(1, torch._C._vmapmode_increment_nesting() - 1)
    torch._C._vmapmode_decrement_nesting()
    axes = [
        0 if isinstance(x, Tensor) and _functorch.is_legacy_batchedtensor(x) else None
        for x in operands
    ]
    given = [
        x if axis is None else torch._remove_batch_dim(x, level, 1, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    if any(_functorch.is_legacy_batchedtensor(x) for x in given if isinstance(x, Tensor)):
        raise NotImplementedError("Batched gradients cannot nest. Use torch.func.jacrev or vmap.")
    return [torch._add_batch_dim(x, 0, level) for x in _over_batch(call, given, axes)]


class _Rules(torch.autograd.Function):
    @staticmethod
    def forward(call: Call, *operands: Any) -> tuple[Tensor, ...]:
        return tuple(
            _as_op(call, operands) if torch_modes.is_watched() else _directly(call, operands)
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        _save(ctx, inputs[0], inputs[1:], output, ctx.needs_input_grad[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, grads)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call = ctx.call
        moving = call.trace.moving(x is not None for x in tangents)
        pullback, known = call.pullback(moving), ctx.saved_tensors
        kept = [ctx.numbers.get(i, known[i]) for i in pullback.trace.saved]
        changes = run(pullback.transposed, [*(tangents[i] for i in moving), *kept])
        return *changes[: len(call.results)], *[None] * (len(call.returned) - len(call.results))

    @staticmethod
    def vmap(info: Any, axes: Any, call: Call, *operands: Any) -> Any:
        return tuple(_over_batch(call, operands, axes[1:])), 0


class _PlainRules(_Rules):
    """`_Rules` without `setup_context`, which only transforms need and which slows each call."""

    setup_context = staticmethod(torch.autograd.Function.setup_context)

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        output = _Rules.forward(*inputs)
        _Rules.setup_context(ctx, inputs, output)
        return output


def _save(
    ctx: Any, call: Call, operands: Sequence[Any], results: Sequence[Tensor], needs: Sequence[bool]
) -> None:
    """Save what the derivatives will need. Numbers go on `ctx`, unseen by saved-tensor hooks."""
    ctx.call, ctx.wanted = call, call.trace.moving(needs)
    numbers = {i: operands[i] for i, shape in enumerate(call.operands) if shape is None}
    ctx.numbers = {i: x.clone() if isinstance(x, Tensor) else x for i, x in numbers.items()}
    known = [None if i in numbers else x for i, x in enumerate([*operands, *results])]
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*results[len(call.results) :])
    if ctx.wanted:
        ctx.save_for_backward(*[known[i] for i in call.pullback(ctx.wanted).trace.saved])
    if forward_ad._current_level >= 0:
        ctx.save_for_forward(*known)


def _gradients(ctx: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    call, found = ctx.call, {}
    grads = grads[: len(call.results)]
    if ctx.wanted and any(grad is not None for grad in grads):
        pullback = call.pullback(ctx.wanted)
        saved = zip(pullback.trace.saved, ctx.saved_tensors, strict=True)
        kept = [ctx.numbers.get(i, x) for i, x in saved]
        found = dict(zip(ctx.wanted, pullback.pull_back(run, grads, kept), strict=True))
    return list(map(found.get, range(len(call.operands))))


def _as_op(call: Call, operands: Sequence[Any]) -> list[Tensor]:
    """Run the call as the custom op. A derivative also passes its shapes, as `lengths`."""
    trace, rank = call.trace, len(call.rows.shape)
    trace.require_sound()
    for port, x in zip(trace.operands, operands, strict=True):
        if isinstance(x, Tensor) and not TORCH.is_traced(x):
            TORCH.require(x, port.name)
    shapes = [call.rows.shape, *call.results] if trace.steps else []
    axes = tuple(axis - rank for axis in call.rows.axes)
    graph = trace.function.name, trace.fingerprint, tuple(trace.signature), trace.steps
    key = repr((graph, axes, tuple(map(len, shapes)), call.compiled, call.hinted))
    tensors = [x if isinstance(x, Tensor) else dynamo.as_tensor(x) for x in operands]
    return _op(key, tensors, [length for shape in shapes for length in shape])  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1024)
def _parse(key: str) -> tuple[Trace, Any]:
    (name, fingerprint, signature, steps), *rest = ast.literal_eval(key)
    trace = names.named(name).trace(Signature(*signature)).following(*steps)
    if trace.fingerprint != fingerprint:
        raise RuntimeError(f"This graph holds another formula of {name}. Trace the graph again.")
    return trace, rest


def name_in(key: str) -> str:
    """The function that an op's key stands for, with a prime for each derivative."""
    trace, _ = _parse(key)
    return trace.function.title + "'" * len(trace.steps)  # type: ignore[no-any-return]


def _call_of(key: str, operands: Sequence[Tensor], lengths: Sequence[int]) -> Call:
    trace, (axes, ranks, compiled, hinted) = _parse(key)
    pairs = zip(trace.operands, operands, strict=True)
    given = tuple(None if port.is_number and not x.ndim else TORCH.shape(x) for port, x in pairs)
    if not ranks:
        return dataclasses.replace(Call.of(trace, axes, given, compiled), hinted=hinted)
    supply = iter(lengths)
    shape, *results = (tuple(itertools.islice(supply, rank)) for rank in ranks)
    rows = Rows(shape, tuple(axis + len(shape) for axis in axes))
    return Call(trace, rows, given, tuple(results), compiled, hinted)


@torch.library.custom_op("samebits::function", mutates_args=(), tags=dynamo.READS_THE_HOST)
def _op(key: str, operands: list[Tensor], lengths: list[int]) -> list[Tensor]:
    if forward_ad._current_level >= 0 and forward_ad._is_fwd_grad_enabled():
        raise NotImplementedError(
            "A graph that was traced without forward mode would drop the tangents of samebits' "
            "functions. Call the original function, or trace the whole derivative."
        )
    call = _call_of(key, operands, lengths)
    with torch_modes.unwatched(), torch.no_grad():
        results = call.run(call.trace.function.checked(TORCH, call, operands))
    return [x.contiguous() for x in results]


@_op.register_fake
def _(key: str, operands: list[Tensor], lengths: list[int]) -> list[Tensor]:
    dynamo.refuse_meta(operands)
    returned = _call_of(key, operands, lengths).returned
    return [operands[0].new_empty(shape, dtype=TORCH.dtype(port.dtype)) for port, shape in returned]


@_op.register_vmap
def _(info: Any, axes: Any, key: str, operands: list[Tensor], lengths: list[int]) -> Any:
    ones = [
        x if axis is None else x.new_empty(x.shape[:axis] + x.shape[axis + 1 :])
        for x, axis in zip(operands, axes[1], strict=True)
    ]
    results = _call_of(key, ones, lengths).over_batch(TORCH.xp, _as_op, operands, axes[1])
    return results, [0] * len(results)


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _save(ctx, _call_of(*inputs), inputs[1], output, [x.requires_grad for x in inputs[1]])
    ctx.lengths = None if inputs[2] else []


_op.register_autograd(
    lambda ctx, grads: (None, _gradients(ctx, grads), ctx.lengths), setup_context=_set_up
)
