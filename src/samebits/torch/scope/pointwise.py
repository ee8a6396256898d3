"""Operations on single elements, conversions, and the ranges that start from integers."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from samebits.autodiff.function import Function
from samebits.functions import activations
from samebits.functions import pointwise as f
from samebits.torch.scope.operands import device_of, each, is_integral, operand, promoted, wide
from samebits.torch.scope.tables import (
    COMPOSED,
    KERNELS,
    STOCK,
    Handler,
    Unsupported,
    composed,
    kernel,
)

for _name, _function in {**f.ELEMENTARY, "atan2": f.atan2, "hypot": f.hypot}.items():
    KERNELS[_name] = functools.partial(each, _function, to_float=True)
for _name, _function in {"lerp": f.lerp, "logaddexp": f.log_add_exp}.items():
    KERNELS[_name] = functools.partial(each, _function)
for _name in ("sigmoid", "tanh", "silu"):
    KERNELS[_name] = functools.partial(each, getattr(activations, _name), to_float=True)


def _rounds_once(a: Any, b: Any) -> bool:
    """Whether torch's kernel is one IEEE operation. With a half, it may round a scalar first."""
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype is b.dtype:
        return True
    return promoted((a, b)) not in (torch.bfloat16, torch.float16)


def _sum(function: Function, a: Any, b: Any, alpha: Any = 1) -> Any:
    if alpha != 1:
        return each(function, a, b, factors=[alpha])
    return STOCK if _rounds_once(a, b) else each(function, a, b)


KERNELS["add"], KERNELS["sub"] = (functools.partial(_sum, x) for x in (f.add, f.subtract))
KERNELS["rsub"] = lambda a, b, alpha=1: _sum(f.subtract, b, a, alpha)


def _parts(x: Any, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    return torch.view_as_real(torch.as_tensor(x, dtype=dtype, device=device)).unbind(-1)


@kernel("mul")
def _multiply(a: Any, b: Any) -> Any:
    if (dtype := promoted((a, b))).is_complex:
        device = device_of((a, b))
        return torch.complex(
            *f.complex_product(*_parts(a, dtype, device), *_parts(b, dtype, device))
        )
    return STOCK if _rounds_once(a, b) else each(f.multiply, a, b)


@kernel("div")
def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return KERNELS["floor_divide"](a, b)
    dtype = promoted((a, b))
    if rounding_mode is not None:
        is_inexact = rounding_mode == "trunc" and not is_integral(dtype)
        return each(f.divide, a, b).result().trunc() if is_inexact else STOCK
    if dtype.is_complex and not torch.as_tensor(b).is_complex():
        return torch.complex(*(each(f.divide, part, b).result() for part in (a.real, a.imag)))
    # A GPU multiplies by the reciprocal of a divisor that is a number or lies on the CPU.
    is_plain = isinstance(b, Tensor) and b.ndim and not dtype.is_complex
    return STOCK if is_plain and _rounds_once(a, b) else each(f.divide, a, b, to_float=True)


def _narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """From float64, by way of the compute dtype."""
    return x.to(wide(dtype)).to(dtype)


def _with_rest(function: Handler, a: Any, b: Any) -> Any:
    """`function(a, b, fmod(a, b))`, computed in float64, in which `fmod` is exact."""
    if is_integral(dtype := promoted((a, b))):
        return STOCK
    x, y = (operand(z, dtype, device_of((a, b))).double() for z in (a, b))
    rest, step = x, 2.0**700
    # Torch's vector kernel fails where the quotient overflows, so divide by multiples first.
    for divisor in (y * step * step, y * step, y) if dtype is torch.float64 else [y]:
        rest = torch.fmod(rest, divisor)
    return _narrowed(function(x, y, rest), dtype)


KERNELS["fmod"] = functools.partial(_with_rest, lambda x, y, rest: rest)
KERNELS["remainder"] = functools.partial(_with_rest, f.remainder)
KERNELS["floor_divide"] = functools.partial(_with_rest, lambda *xs: f.floor_quotient(*xs).round())


@kernel("pow")
def _power(base: Any, exponent: Any) -> Any:
    if not isinstance(exponent, Tensor) and exponent in f.SMALL_POWERS:
        if is_integral(dtype := promoted((base, exponent))):
            return STOCK
        return each(f.small_power, base.to(dtype), exponent=float(exponent))
    return each(f.power, base, exponent)


@kernel("addcmul")
def _add_product(x: Tensor, a: Tensor, b: Tensor, *, value: Any = 1) -> Any:
    return each(f.add_product, x, a, b, factors=[value])


@kernel("addcdiv")
def _add_quotient(x: Tensor, a: Tensor, b: Tensor, *, value: Any = 1) -> Any:
    return each(f.add_quotient, x, a, b, factors=[value])


@kernel("clamp")
def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Any:
    """Torch's kernels choose between 0 and -0 by an element's position."""
    return STOCK if low is None and high is None else each(f.clamp, x, low, high)


KERNELS["maximum"] = KERNELS["clamp_min"] = _clamp
KERNELS["minimum"] = KERNELS["clamp_max"] = lambda x, high: _clamp(x, None, high)
KERNELS["relu"] = lambda x: _clamp(x, 0)


@kernel("hardtanh")
def _hardtanh(x: Tensor, low: Any = -1, high: Any = 1) -> Any:
    return STOCK if is_integral(x.dtype) else _clamp(x, low, high)


@composed("hardshrink_backward softshrink_backward")
def _shrink_backward(grad: Tensor, x: Tensor, limit: Any) -> Any:
    """In torch's kernels, the gradient at a NaN depends on the element's position."""
    return torch.where(x.abs() <= limit, 0, grad)


@kernel("neg")
def _negate(x: Tensor) -> Any:
    """In torch's complex kernel, the sign of a zero depends on the element's position."""
    return torch.complex(-x.real, -x.imag) if x.is_complex() else STOCK


def _signed(x: Any) -> Any:
    """A NaN's sign depends on the machine, so it counts as positive."""
    return x.masked_fill(x.isnan(), 1) if isinstance(x, Tensor) else 1 if math.isnan(x) else x


KERNELS["signbit"] = lambda x: _signed(x).signbit()
KERNELS["copysign"] = lambda x, sign: x.copysign(_signed(sign))


@composed("ldexp")
def _ldexp(x: Tensor, exponent: Tensor) -> Any:
    dtype = promoted((x, exponent), to_float=True)
    whole = exponent.double().clamp(-2200, 2200)
    third = (whole.detach() / 3).trunc()  # The power itself may overflow.
    y = x.double() * third.exp2() * third.exp2() * (whole - 2 * third).exp2()
    return _narrowed(y, dtype)


COMPOSED["fmax"] = lambda a, b: torch.where((a >= b) | b.isnan(), a, b)
COMPOSED["fmin"] = lambda a, b: torch.where((a <= b) | b.isnan(), a, b)


@kernel("gelu")
def _gelu(x: Tensor, *, approximate: str = "none") -> Any:
    if approximate not in ("none", "tanh"):
        return STOCK
    return each(activations.gelu, x, approximate=approximate == "tanh")


@kernel("gelu_backward")
def _gelu_backward(grad: Tensor, x: Tensor, *, approximate: str = "none") -> Any:
    return activations.gelu.gradients(grad, [x], [0], approximate=approximate == "tanh")[0]


@kernel("silu_backward")
def _silu_backward(grad: Tensor, x: Tensor) -> Any:
    return activations.silu.gradients(grad, [x], [0])[0]


def _in_the_widest(function: Function, x: Tensor) -> Any:
    """Compute in float64, for a function that loses digits near its zeros."""
    return _narrowed(function(x.double()), promoted([x], to_float=True))


for _name in ("lgamma", "digamma"):
    KERNELS[_name] = functools.partial(_in_the_widest, f.GAMMAS[_name])


@kernel("polygamma")
def _polygamma(order: int, x: Tensor) -> Any:
    if order > 1:
        raise Unsupported("of an order above 1")
    return STOCK if order < 0 else _in_the_widest(f.GAMMAS["trigamma" if order else "digamma"], x)


KERNELS["polygamma_"] = lambda x, order: x.copy_(_polygamma(order, x)) if order >= 0 else STOCK


@kernel("abs")
def _abs(x: Tensor) -> Any:
    return f.hypot(x.real, x.imag) if x.is_complex() else STOCK


@kernel("angle")
def _angle(x: Tensor) -> Any:
    return f.atan2(x.imag, x.real) if x.is_complex() else STOCK


@composed("sgn")
def _sgn(x: Tensor) -> Any:
    return x * torch.where(x == 0, 0, x.abs().reciprocal()) if x.is_complex() else STOCK


@kernel("polar")
def _polar(radius: Tensor, angle: Tensor) -> Any:
    return torch.complex(*f.polar(radius, angle))


@composed("round")
def _round(x: Tensor, *, decimals: int = 0) -> Any:
    if not decimals or is_integral(x.dtype):
        return STOCK
    y, unit = x.to(wide(x.dtype)), float(10 ** abs(decimals))
    return ((y * unit).round() / unit if decimals > 0 else (y / unit).round() * unit).to(x.dtype)


def _convertible(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """`x`, or a stand-in for it, that torch converts to `dtype` alike on every machine."""
    if dtype is None or dtype is x.dtype or not x.dtype.is_floating_point:
        return x
    if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
        return x.float() if x.dtype is torch.float64 and 1 < dtype.itemsize < 4 else x
    if dtype is torch.uint64:
        raise Unsupported("from floats to torch.uint64")
    # C++ leaves it open what becomes of a float that the integer cannot hold.
    whole, x = torch.int32 if dtype is torch.int32 else torch.int64, x.to(wide(x.dtype))
    limits = torch.iinfo(whole)
    inside = torch.where(x.abs() < -float(limits.min), x, 0).to(whole)
    inside.masked_fill_(x >= -float(limits.min), limits.max)
    return inside.masked_fill_(x <= float(limits.min), limits.min)


@kernel("_to_copy")
def _to(x: Tensor, *, dtype: torch.dtype | None = None, **rest: Any) -> Any:
    safe = _convertible(x, dtype)
    return STOCK if safe is x else torch.ops.aten._to_copy(safe, dtype=dtype, **rest)


@kernel("copy_")
def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Any:
    safe = _convertible(source, target.dtype) if isinstance(source, Tensor) else source
    return STOCK if safe is source else target.copy_(safe, non_blocking)


COMPOSED["copy"] = lambda x, source, non_blocking=False: x.clone().copy_(source)


@kernel("arange")
def _arange(*bounds: Any, dtype: torch.dtype | None = None, **where: Any) -> Any:
    are_integers = not any(isinstance(x, float) for x in bounds)
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if is_integral(dtype) if dtype else are_integers:
        return STOCK
    if not step or not 0 <= (end - start) / step < math.inf:
        raise RuntimeError(f"arange cannot go from {start} to {end} in steps of {step}.")
    places = torch.arange(math.ceil((end - start) / step), dtype=torch.int64, **where).double()
    dtype = dtype or torch.get_default_dtype()
    return _convertible(places * step + start, dtype).to(dtype)


@composed("_amp_foreach_non_finite_check_and_unscale_")
def _unscale(grads: list[Tensor], found: Tensor, inverse: Tensor) -> None:
    for grad in grads:
        found.masked_fill_(~grad.isfinite().all(), 1)
        grad.mul_(inverse.reshape(()))
