"""Brings torch's arguments to our functions: promotion, Python's numbers and memory order."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import (
    ELEMENTWISE_TYPE_PROMOTION_KIND,
    compute_elementwise_output_logical_to_physical_perm,
    elementwise_dtypes,
)

from samebits.arrays.torch import keys_of, named_keys
from samebits.arrays.torch_modes import unwatched
from samebits.autodiff.function import Function
from samebits.torch.scope.tables import STOCK, Unsupported

FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
_share_memory = torch._C._is_alias_of  # type: ignore[attr-defined]
_CPU = torch.device("cpu")
_UNUSUAL = named_keys("Python", "Sparse", "SparseCsr", "NestedTensor", "MkldnnCPU", "Quantized")


def is_ordinary(x: Any) -> bool:
    """False for a tensor that is sparse, nested, quantized, meta, or run by its subclass."""
    return not isinstance(x, Tensor) or not (keys_of(x) & _UNUSUAL or x.is_meta)


def is_integral(dtype: torch.dtype) -> bool:
    """Whether a dtype is an integer or bool."""
    return not (dtype.is_floating_point or dtype.is_complex)


def holds_floats(x: Any) -> bool:
    """Whether an argument is a tensor of real, complex or quantized numbers."""
    return isinstance(x, Tensor) and (x.is_quantized or not is_integral(x.dtype))


def wide(dtype: torch.dtype) -> torch.dtype:
    """The compute dtype. Raises for one that our functions do not take."""
    if dtype not in FLOATS:
        raise Unsupported(f"on {dtype}")
    return dtype if dtype is torch.float64 else torch.float32


def axes_of(x: Tensor, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """The axes that a reduction names. None and an empty list name all."""
    given = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    axes = {axis_of(x, axis) for axis in given}
    if len(axes) < len(given):
        raise RuntimeError(f"A dim appears several times in {list(given)}.")
    return tuple(sorted(axes)) if x.ndim else ()


def axis_of(x: Tensor, dim: int) -> int:
    """An axis counted from the front. As in torch, a tensor without axes has the axis 0."""
    rank = max(1, x.ndim)
    if not -rank <= dim < rank:
        raise IndexError(f"Dimension out of range: expected {-rank} to {rank - 1}, but got {dim}.")
    return dim % rank


def per_axis(rank: int, *options: Sequence[int]) -> list[list[int]]:
    """Strides, paddings and the like, in which one number may stand for all axes."""
    return [[*option] * (rank // len(option)) for option in options]


def promoted(operands: Sequence[Any], *, to_float: bool = False) -> torch.dtype:
    """The dtype of an operation's result, by torch's rules."""
    dtype = getattr(operands[0], "dtype", None)
    if dtype in FLOATS and all(
        x.dtype is dtype if isinstance(x, Tensor) else type(x) is not complex for x in operands
    ):
        return dtype  # type: ignore[no-any-return]
    kinds = ELEMENTWISE_TYPE_PROMOTION_KIND
    kind = kinds.INT_TO_FLOAT if to_float else kinds.DEFAULT
    return elementwise_dtypes(*(x for x in operands if x is not None), type_promotion_kind=kind)[1]


@functools.lru_cache(maxsize=256)
def _number(text: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    with unwatched():
        number = torch.tensor(float.fromhex(text), dtype=dtype, device=device)
    vars(number)["is_constant"] = True
    return number


def is_constant(x: Tensor) -> bool:
    """Whether `operand` has made a tensor from a Python number. Nothing writes to such a one."""
    return "is_constant" in vars(x)


def operand(x: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """An argument of a function whose result has `dtype`.

    A number, or a tensor without axes, is rounded to the compute dtype, and never to a half.
    """
    if not isinstance(x, Tensor):
        return x if x is None else _number(float(x).hex(), wide(dtype), device)
    if x.ndim:
        return x if x.dtype in FLOATS else x.to(dtype)
    return x.to(device, dtype if x.dtype is dtype else wide(dtype))


@functools.lru_cache(maxsize=1024)
def _memory_order(layouts: tuple[tuple[Any, Any], ...]) -> list[int]:
    """The axes of a result from the outermost, for operands with these shapes and strides."""
    shape = torch.broadcast_shapes(*(own for own, _ in layouts))
    with unwatched():
        alike = [torch.empty_strided(*layout, device="meta").expand(shape) for layout in layouts]
        return compute_elementwise_output_logical_to_physical_perm(*alike)[0]


class Pointwise(NamedTuple):
    """An element-wise call that is yet to run, so that an in-place form can skip the temporary."""

    function: Function
    arrays: list[Any]
    options: dict[str, Any]
    dtype: torch.dtype

    def result(self) -> Any:
        """A new tensor, in the memory order that torch's would have."""
        function, arrays, options, dtype = self
        given = [x for x in arrays if x is not None]
        if all(map(Tensor.is_contiguous, given)):
            return function.along(None, arrays, options, dtype)
        order = _memory_order(tuple((x.shape, x.stride()) for x in given))
        if order == sorted(order):
            return function.along(None, arrays, options, dtype)
        whole = [
            x if x is None or not x.ndim else x[(None,) * (len(order) - x.ndim)] for x in arrays
        ]
        turned = [x if x is None or not x.ndim else x.permute(order) for x in whole]
        return function.along(None, turned, options, dtype).movedim(tuple(range(len(order))), order)

    def overwrites(self, target: Tensor) -> bool:
        """Compute in place if `target` is the first operand and that is safe, and return True."""
        first, *others = (x for x in self.arrays if x is not None)
        if first is not target or target.dtype is not self.dtype or not target.is_contiguous():
            return False
        if not target.ndim or any(
            (x.ndim and x.shape != target.shape) or _share_memory(x, target) for x in others
        ):
            return False
        self.function.overwrite(self.arrays, self.options)
        return True


def each(
    function: Function,
    *operands: Any,
    factors: Sequence[Any] = (),
    to_float: bool = False,
    **options: Any,
) -> Any:
    """A `Pointwise` in the dtype to which torch promotes `operands`, or STOCK for integers.

    `factors` are further arguments, such as `alpha`, that take no part in the promotion.
    """
    dtype = promoted(operands, to_float=to_float)
    if is_integral(dtype):
        return STOCK
    wide(dtype)
    device = device_of(operands)
    arrays = [operand(x, dtype, device) for x in (*operands, *factors)]
    return Pointwise(function, arrays, options, dtype)


def device_of(operands: Sequence[Any]) -> torch.device:
    """The device of an operation. A tensor without axes may be on the CPU beside any other."""
    return next((x.device for x in operands if isinstance(x, Tensor) and not x.is_cpu), _CPU)


def laid_out_like(x: Tensor, result: Tensor) -> Tensor:
    """A result that is channels-last if `x` is, as torch's would be."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim)
    if layout is None or x.is_contiguous() or not x.is_contiguous(memory_format=layout):
        return result
    return torch.movedim(torch.movedim(result, 1, -1).contiguous(), -1, 1)
