"""Random numbers. Each call takes one key from the CPU's generator, whatever its device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.arrays import dtypes
from samebits.arrays.torch import TORCH
from samebits.arrays.torch_modes import is_transformed, unwatched
from samebits.autodiff.function import Function
from samebits.functions import draws
from samebits.torch.scope.guard import note_draw
from samebits.torch.scope.operands import FLOATS, Pointwise, operand, wide
from samebits.torch.scope.preconditions import require
from samebits.torch.scope.tables import KERNELS, STOCK, Unsupported, composed, kernel, layer


def _on_the_cpu(generator: torch.Generator | None) -> torch.Generator | None:
    if generator is not None and generator.device.type != "cpu":
        raise Unsupported(f"with a generator on {generator.device} (pass one on the CPU)")
    return generator


def _counters(shape: Sequence[int], device: torch.device, generator: Any = None) -> list[Tensor]:
    with unwatched():
        key = torch.empty(2, dtype=torch.int32, device="cpu")
        key.random_(-(2**31), 2**31, generator=_on_the_cpu(generator))
        note_draw(tuple(key.tolist()))
        return draws.counters(TORCH.xp, tuple(shape), key.to(device))


def _drawn(
    function: Function, like: Tensor, given: Sequence[Any], generator: Any, **flags: Any
) -> Any:
    dtype = like.dtype if like.dtype in FLOATS else torch.float32
    arrays = [operand(x, wide(dtype), like.device) for x in given]
    arrays += _counters(like.shape, like.device, generator)
    return function.along(None, arrays, flags, dtype)


def _register(
    name: str, function: Function, defaults: Sequence[float], holds: Callable[..., Any], what: str
) -> None:
    def fill(x: Tensor, *given: Any, generator: Any = None) -> Any:
        given = (*given, *defaults[len(given) :])
        require(holds(*given), what)
        if name not in ("bernoulli_", "geometric_"):
            wide(x.dtype)
        flags = {"of": dtypes.name_of(x.dtype)} if name == "uniform_" else {}
        y = _drawn(function, x, given, generator, **flags)
        return x.copy_(y.ceil() if name == "geometric_" else y)

    KERNELS[name] = fill


_register("uniform_", draws.uniform, (0, 1), lambda a, b: 0 <= b - a < math.inf, "from <= to")
_register("normal_", draws.normal, (0, 1), lambda _, std: std >= 0, "std >= 0")
_register("log_normal_", draws.log_normal, (1, 2), lambda _, std: std > 0, "std > 0")
_register("cauchy_", draws.cauchy, (0, 1), lambda _, sigma: sigma > 0, "sigma > 0")
_register("exponential_", draws.exponential, (1,), lambda rate: rate > 0, "lambd > 0")
_register("geometric_", draws.waiting_time, (), lambda p: 0 < p < 1, "0 < p < 1")
_register("bernoulli_", draws.bernoulli, (0.5,), lambda p: (p >= 0) & (p <= 1), "0 <= p <= 1")


@kernel("normal")
def _normal(
    mean: Any, std: Any = 1, size: Any = None, *, generator: Any = None, **where: Any
) -> Any:
    if size is None:
        tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
        like = tensors[0].new_empty(torch.broadcast_shapes(*(x.shape for x in tensors)))
    else:
        like = torch.empty(size, **where)
    return like if like.is_meta else KERNELS["normal_"](like, mean, std, generator=generator)


@kernel("random_")
def _integers(x: Tensor, *bounds: Any, generator: Any = None) -> Any:
    """The integers of the CPU's generator are the same on every machine."""
    if x.is_cpu:
        return STOCK
    return x.copy_(
        torch.empty_like(x, device="cpu").random_(*bounds, generator=_on_the_cpu(generator))
    )


@kernel("randperm")
def _permutation(
    n: int, *, generator: Any = None, dtype: Any = torch.int64, device: Any = None, **_: Any
) -> Any:
    return torch.randperm(n, generator=_on_the_cpu(generator), dtype=dtype, device="cpu").to(device)


@layer("dropout")
def _dropout(x: Tensor, chance: float, training: bool) -> Any:
    if not (training and 0 < chance < 1 and x.dtype in FLOATS and x.numel()) or is_transformed():
        return STOCK
    arrays = [x, *_counters(x.shape, x.device)]
    return Pointwise(draws.dropout, arrays, {"kept": 1 - chance}, x.dtype).result()


@composed("native_dropout")
def _dropout_and_mask(x: Tensor, chance: float, training: bool | None) -> Any:
    kept = 1 if training is False else 1 - chance
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(kept)
    return x * (mask * x.new_ones((), dtype=wide(x.dtype)) / (kept or 1)).to(x.dtype), mask


@composed("rrelu_with_noise")
def _random_relu(
    x: Tensor,
    slopes: Tensor,
    low: float = 1 / 8,
    high: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Any:
    if not training:
        return torch.ops.aten.leaky_relu(x, (low + high) / 2)
    return x * slopes.uniform_(low, high, generator=generator).masked_fill_(x > 0, 1)


@composed("multinomial")
def _multinomial(
    weights: Tensor, count: int, replaces: bool = False, *, generator: Any = None
) -> Any:
    x = weights.to(wide(weights.dtype))
    require(x.ndim in (1, 2) and count > 0 and x.shape[-1], "1-D or 2-D input, and num_samples > 0")
    require(replaces or count <= x.shape[-1], "no more samples than categories")
    require((x >= 0) & (x < math.inf), "probabilities without inf, nan or an element < 0")
    require(x.amax(-1) > 0, "a sum of probabilities above 0")
    x = x / x.amax(-1, keepdim=True)
    if count == 1 or not replaces:  # A race, in which each category's time is exponential.
        return (x / torch.empty_like(x).exponential_(generator=generator)).topk(count).indices
    edges = (x.double() * 2.0 ** (52 - x.shape[-1].bit_length())).long().cumsum(-1)
    shares = x.new_empty(*x.shape[:-1], count, dtype=torch.float64).uniform_(generator=generator)
    return torch.searchsorted(edges, (shares * edges[..., -1:]).long(), right=True)


@kernel("_standard_gamma")
def _gamma(shape: Tensor, generator: Any = None) -> Any:
    trial = functools.partial(_drawn, draws.gamma, shape, [shape], generator)
    x = trial()
    while (x < 0).any():
        x = torch.where(x < 0, trial(), x)
    return torch.where(x == 0, torch.finfo(x.dtype).tiny, x)


@composed("_sample_dirichlet")
def _dirichlet(shape: Tensor, generator: Any = None) -> Any:
    x, limits = torch._standard_gamma(shape.double(), generator), torch.finfo(shape.dtype)
    return (x / x.sum(-1, keepdim=True)).to(shape.dtype).clamp(limits.tiny, 1 - limits.eps / 2)
