"""Our functions under torch's autograd, `torch.func` and `torch.compile`."""

from __future__ import annotations

import ast
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from samebits.arrays import arguments, dtypes, torch_modes
from samebits.arrays.library import Library
from samebits.arrays.torch import TORCH
from samebits.autodiff.function import CONSTANT_NUMBERS, Function, make
from samebits.targets.dynamo import READS_THE_HOST, refuse_meta
from samebits.targets.eager import Smooth
from samebits.targets.program import Spec

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def run(
    library: Library, task: Function, arrays: list[Tensor], numbers: list[Any]
) -> Sequence[Tensor]:
    """The task's results, with a place in autograd's graph if they need one."""
    if numbers and torch.is_grad_enabled():
        _require_constant(numbers)
    if forward_ad._current_level >= 0 and not torch_modes.is_transformed():
        _require_no_tangent([*arrays, *numbers])
    if torch_modes.is_watched():
        # No other transform can differentiate an op.
        if torch_modes.is_functionalized() or not torch_modes.is_transformed():
            return _as_op(task, arrays, numbers)
    elif not torch.is_grad_enabled() or not any(map(_REQUIRES_GRAD, arrays)):
        return task.run(*task.admitted(library, arrays, numbers))
    return _Function.apply(task, numbers, *arrays)  # type: ignore[no-any-return]


def _require_no_tangent(values: list[Any]) -> None:
    if any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in values):
        raise NotImplementedError(
            "samebits has no forward-mode derivatives in torch. Use reverse mode, such as "
            "torch.func.vjp or jacrev."
        )


def _require_constant(numbers: list[Any]) -> None:
    for number in numbers:
        if type(number) is not float and isinstance(number, Tensor) and number.requires_grad:
            raise TypeError(f"{CONSTANT_NUMBERS} Or detach it.")


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(task: Function, numbers: list[Any], *arrays: Tensor) -> tuple[Tensor, ...]:
        if torch_modes.is_watched():
            return tuple(_as_op(task, list(arrays), numbers))
        return tuple(task.run(*task.admitted(TORCH, list(arrays), numbers)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        task, numbers, *arrays = inputs
        _keep(ctx, task, arrays, numbers, output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _gradients(ctx, grads, lambda t, x: run(TORCH, t, x, ctx.numbers))
        return None, None, *gradients

    @staticmethod
    def vmap(info: Any, axes: Any, task: Function, numbers: list[Any], *arrays: Tensor) -> Any:
        def item(values: Sequence[Any], axes: Sequence[int | None], i: int) -> list[Any]:
            return [x if a is None else x.select(a, i) for x, a in zip(values, axes, strict=True)]

        each = [
            run(TORCH, task, item(arrays, axes[2:], i), item(numbers, axes[1], i))
            for i in range(info.batch_size)
        ]
        results = tuple(map(torch.stack, zip(*each, strict=True)))
        return results, (0,) * len(results)


def _keep(
    ctx: Any, task: Function, arrays: list[Tensor], numbers: list[Any], results: Sequence[Tensor]
) -> None:
    """Note what the backward pass will run and need. Hooks on saved tensors see no number."""
    ctx.task, ctx.gradient_task = task, None
    ctx.numbers = [x.clone() if isinstance(x, Tensor) else x for x in numbers]
    if task.has_backward:
        ctx.mark_non_differentiable(*results[1:])
        ctx.gradient_task, arrays = task.backward(arrays, results)
    ctx.save_for_backward(*arrays)


def _gradients(
    ctx: Any, grads: Sequence[Tensor], call: Callable[[Function, list[Tensor]], Sequence[Tensor]]
) -> list[Tensor | None]:
    """The gradient of each array: from a kernel of ours, or else by following the formula."""
    saved, numbers = ctx.saved_tensors, ctx.numbers
    gradients: list[Tensor | None] = [None] * len(ctx.task.slots)
    if ctx.gradient_task:
        gradients[0] = call(ctx.gradient_task, [grads[0], *saved])[0]
        return gradients
    task, saved = ctx.task.without_hints(saved)
    arrays, numbers = task.checked(TORCH, list(saved), list(numbers))
    floats = [i for i, x in enumerate(arrays) if x.is_floating_point()]
    program, smooth = task.build(_specs(arrays)), Smooth(TORCH, arrays[0].device)

    def formula(*inputs: Tensor) -> list[Tensor]:
        operands = list((dict(enumerate(arrays)) | dict(zip(floats, inputs, strict=True))).values())
        return smooth.run(
            program, operands, {k: smooth.number(numbers[k[0]], k[1]) for k in program.numbers}
        )

    pull_back = torch.func.vjp(formula, *(arrays[i] for i in floats))[1]
    for i, gradient in zip(floats, pull_back(list(grads)), strict=True):
        gradients[i] = gradient
    return gradients


def _specs(arrays: Sequence[Tensor]) -> list[Spec]:
    return [Spec(dtypes.name_of(x.dtype), tuple(x.shape)) for x in arrays]


def trace(plain: tuple[Any, ...], arrays: list[Any], numbers: list[Any]) -> list[Tensor]:
    """The call as Dynamo sees it: one op, which Inductor cannot rewrite."""
    if torch.is_grad_enabled():
        _require_constant(numbers)
    fields = tuple(operator.index(x) if type(x) is int else x for x in plain)  # Not symbolic.
    return _call_op(fields, [torch.as_tensor(x, device=arrays[0].device) for x in arrays], numbers)


def _as_op(task: Function, arrays: list[Tensor], numbers: list[Any]) -> list[Tensor]:
    """The call as a tracer or a mode sees it."""
    given = [x if isinstance(x, Tensor) else arguments.scalar("An option", x) for x in numbers]
    for label, x in itertools.zip_longest(task.slots, [*arrays, *given], fillvalue="An option"):
        if isinstance(x, Tensor) and not TORCH.is_traced(x):
            TORCH.require(x, label)
    return _call_op(task.plain(), arrays, given)


def _call_op(plain: tuple[Any, ...], arrays: list[Tensor], numbers: list[Any]) -> list[Tensor]:
    one = torch.ones((), dtype=torch.float64, device="cpu") if numbers else 1.0
    scalars = [x if isinstance(x, Tensor) else one * x for x in numbers]
    return _op(_text(plain), arrays, scalars)  # type: ignore[no-any-return]


@torch.compiler.assume_constant_result
def _text(plain: tuple[Any, ...]) -> str:
    return repr(tuple(x.item() if isinstance(x, np.generic) else x for x in plain))


def _parse(text: str) -> Function:
    return make(*ast.literal_eval(text))


@torch.library.custom_op("samebits::function", mutates_args=(), tags=READS_THE_HOST)
def _op(task: str, arrays: list[Tensor], numbers: list[Tensor]) -> list[Tensor]:
    function = _parse(task)
    with torch_modes.unwatched():
        results = function.run(*function.admitted(TORCH, arrays, list(numbers)))
    return [x.contiguous() for x in results]


@_op.register_fake
def _(task: str, arrays: list[Tensor], numbers: list[Tensor]) -> list[Tensor]:
    refuse_meta([*arrays, *numbers])
    specs = _parse(task).results(_specs(arrays))
    return [arrays[0].new_empty(spec.shape, dtype=TORCH.dtype(spec.dtype)) for spec in specs]


def _setup_op(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    task, arrays, numbers = inputs
    _keep(ctx, _parse(task), arrays, numbers, output)


def _op_backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    numbers = ctx.numbers
    gradients = _gradients(ctx, grads, lambda t, x: _op(_text(t.plain()), x, numbers))
    return None, gradients, [None] * len(numbers)


_op.register_autograd(_op_backward, setup_context=_setup_op)
