"""The fixed inputs of `samebits check`. Their digests are the record of what a release computes.

The digest of a case never changes, so add new cases and leave these as they are.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.resources
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import samebits as sb
from samebits.arrays import dtypes
from samebits.arrays.trees import Tree
from samebits.autodiff.function import Function
from samebits.cli import draws, model, scoped, training
from samebits.functions import pointwise

_SHAPE = (4, 45)
_LARGE = (32, 1000)
"""Enough for a GPU's vector loops, and to show a fused `exp`, which moves very few results."""
_ELEMENTARY = (
    *("reciprocal", "rsqrt", "exp2", "log2", "log10", "tan", "sqrt", "exp", "expm1", "log"),
    *("log1p", "sin", "cos", "erf", "asin", "acos", "atan", "sinh", "cosh", "erfc", "erfinv"),
    *("asinh", "acosh", "atanh", "lgamma", "digamma", "trigamma"),
)
"""A shipped digest depends on these and their order, so a new function needs a new case."""


class Case(NamedTuple):
    """A function, and its inputs in NumPy."""

    function: Callable[[dict[str, Tree], bool], dict[str, Tree]]
    """Takes the inputs and `compiled`. Its results join the inputs of the next round."""
    inputs: dict[str, Tree]
    rounds: int = 1
    needs_float64: bool = False
    is_long: bool = False
    """Whether XLA takes many seconds to compile its operations."""
    library: str | None = None
    """The only library that can run it, and then only with compiled kernels."""


def digests() -> dict[str, str]:
    """What each case must give."""
    text = importlib.resources.files(__package__).joinpath("digests.json").read_text("utf-8")
    return json.loads(text)  # type: ignore[no-any-return]


def _numbers(key: str, dtype: str, lowest: int = -12, top: int = 3, shape: Any = _SHAPE) -> Any:
    """Numbers below 2^top, some zero, hashed from `key` so that no library's version matters."""
    words = np.frombuffer(hashlib.shake_128(key.encode()).digest(4 * int(np.prod(shape))), "<i4")
    exponents = lowest + (words & 0xFF) % (top - lowest + 1)
    x = np.ldexp(np.where(words % 11 == 0, 0, words >> 8).astype(np.float64), exponents - 23)
    return x.astype(dtypes.compute_dtype(dtype)).astype(dtypes.NUMPY[dtype]).reshape(shape)


def _steps(
    make: Callable[..., sb.Optimizer], dtype: str, shape: Any = _SHAPE, **options: Any
) -> Case:
    def step(x: dict[str, Tree], compiled: bool) -> dict[str, Tree]:
        opt = make(compiled=compiled, **options)
        params, state = opt.step(x["params"], x["grads"], x["state"])
        return {"params": params, "state": state}

    params = {"w": _numbers("weights", dtype, shape=shape)}
    # Squares of these gradients underflow, and some are subnormal themselves.
    grads = {"w": _numbers("gradients", dtype, -30 if dtype == "float16" else -140, shape=shape)}
    inputs = {"params": params, "grads": grads, "state": make(**options).init(params)}
    return Case(step, inputs, rounds=4, needs_float64=dtype == "float64")


@sb.rule
def _operations(weight: Any, grad: Any, moments: Any, step: Any, lr: Any = 0.0) -> Any:
    values = {"exp": sb.ops.exp(weight), "log": sb.ops.log(abs(grad)), "cos": sb.ops.cos(weight)}
    return sb.ops.round_to(grad, "float16"), values


@sb.rule
def _exponential(weight: Any, grad: Any, moments: Any, step: Any, lr: Any = 0.0) -> Any:
    return grad, {"exp": sb.ops.exp(weight)}


def _rows(name: str, dtype: str, axis: int = -1, shape: Any = _SHAPE, **options: Any) -> Case:
    def both_ways(x: dict[str, Tree], compiled: bool) -> dict[str, Tree]:
        given = {"axis": axis, "compiled": compiled, **options}
        y = getattr(sb, name)(x["x"], mask=x["mask"], **given)
        backward = getattr(sb, f"{name}_backward")
        if name == "logsumexp":
            return {"y": y, "dx": backward(x["x"], y, mask=x["mask"], **given)}
        return {"y": y, "dx": backward(y, x["grad"], **given)}

    inputs = {
        "x": _numbers("logits", dtype, -2, 6, shape),
        "grad": _numbers("gradients", dtype, shape=shape),
        "mask": _numbers("mask", "float32", shape=shape) != 0,
    }
    return Case(both_ways, inputs, needs_float64=dtype == "float64")


def _loss(x: dict[str, Tree], compiled: bool) -> dict[str, Tree]:
    options: dict[str, Any] = {"label_smoothing": 0.1, "z_loss": 1e-4, "compiled": compiled}
    loss, grad = sb.cross_entropy_and_grad(x["logits"], x["labels"], **options)
    return {"loss": loss, "grad": grad}


def _rates(x: dict[str, Tree], compiled: bool) -> dict[str, Tree]:
    parts = [
        sb.schedules.cosine(1e-3, 1000, 0.0, warmup_steps=100),
        sb.schedules.exponential(1e-3, 1000, 1e-6, decay_steps=100, smooth=True),
        sb.schedules.wsd(1e-3, 1000, 1e-5, decay_phase_ratio=0.5),
        sb.schedules.linear(1e-3, 1000, 1e-5),
        sb.schedules.constant(1e-4),
    ]
    schedule = sb.schedules.join(parts, [1000, 2000, 3000, 4000])
    return {"rates": schedule(x["steps"], compiled=compiled)}


def _plateau(x: dict[str, Tree], compiled: bool) -> dict[str, Tree]:
    plateau = sb.plateau(0.3, 1, accumulation_size=2, compiled=compiled)
    return {"state": plateau.update(x["state"], x["value"])}


def _casts(x: dict[str, Tree], compiled: bool) -> dict[str, Tree]:
    return {half: sb.Policy.parse(half).cast_to_compute(x["x"]) for half in dtypes.HALVES}


class Inputs(NamedTuple):
    """What a built-in function takes."""

    arrays: int
    flags: list[dict[str, bool]]
    """Its defaults, then each of its flags changed."""


def formulas() -> dict[str, Inputs]:
    """The built-in functions that need no more than floats. Each gets a case automatically."""
    found = {"sum": Inputs(1, [{}]), "mean": Inputs(1, [{}])}
    for name in sb.__all__:
        if isinstance(function := getattr(sb, name), Function):
            changed = [
                {k: not x} for k, x in function.parameters.options.items() if isinstance(x, bool)
            ]
            found[name] = Inputs(len(function.parameters.arrays), [{}, *changed])
    return found


def _formula(name: str, formula: Inputs) -> Case:
    def both_ways(x: dict[str, Tree], compiled: bool) -> dict[str, Tree]:
        results = {}
        for flags in formula.flags:
            y, pullback = sb.vjp(getattr(sb, name), *x["arrays"], compiled=compiled, **flags)
            results[" ".join(["y", *flags])] = y, *pullback(x["grad"] if y.ndim == 2 else y)
        return results

    weights = [
        _numbers(f"array {i}", "bfloat16", shape=_SHAPE[1:]) for i in range(1, formula.arrays)
    ]
    arrays = [_numbers("inputs", "float32", -6, 5), *weights]
    return Case(both_ways, {"arrays": arrays, "grad": _numbers("gradients", "float32")})


@sb.function
def _more_operations(x: Any, angle: Any) -> Any:
    return sb.ops.erf(x), sb.ops.expm1(x), sb.ops.log1p(abs(x)), sb.ops.sin(angle), sb.ops.max(x)


def _more(x: dict[str, Tree], compiled: bool) -> dict[str, Tree]:
    return {"results": _more_operations(x["x"], x["angles"], compiled=compiled)}


def _product(function: Callable[..., Any], *arrays: Any, **options: Any) -> Case:
    def both_ways(x: dict[str, Tree], compiled: bool) -> dict[str, Tree]:
        y, pullback = sb.vjp(function, *x["arrays"], compiled=compiled, **options)
        return {"y": y, "grads": [grad for grad in pullback(x["grad"]) if grad is not None]}

    y = function(*arrays, compiled=False, **options)
    inputs = {"arrays": list(arrays), "grad": _numbers("gradients", y.dtype.name, shape=y.shape)}
    return Case(both_ways, inputs, needs_float64=y.dtype == np.float64)


def _products() -> dict[str, Case]:
    def arrays(dtype: str, *shapes: Any, lowest: int = -3, top: int = 1) -> list[Any]:
        return [_numbers(f"array {i}", dtype, lowest, top, x) for i, x in enumerate(shapes)]

    # Most products of these are subnormal, and their sums lie on both sides of the least normal.
    a, b = arrays("float32", (4, 45), (45, 19), lowest=-66, top=-62)
    # And here a factor is subnormal itself.
    a[0], b[:, 0] = (
        _numbers("row", "float32", 0, 3, 45),
        _numbers("column", "float32", -130, -127, 45),
    )
    thirds = [x / 3 for x in arrays("float64", (5, 5), (5, 5))]  # They have all 53 digits.
    indices = np.array([2, 0, 2, 2, 3, 0], np.int32)
    short = {
        "matmul, subnormal terms": _product(sb.matmul, a, b),
        "embedding": _product(sb.embedding, *arrays("bfloat16", _SHAPE), indices),
    }
    long = {
        "matmul, float64": _product(sb.matmul, *thirds),
        "linear": _product(sb.linear, *arrays("float16", (4, 45), (19, 45), (19,), lowest=-20)),
        "conv": _product(
            sb.conv, *arrays("bfloat16", (2, 4, 5, 5), (4, 2, 3, 3)), padding=1, groups=2
        ),
        "attention": _product(
            sb.attention, *arrays("float32", (2, 4, 4), (1, 4, 4), (1, 4, 4)), causal=True
        ),
        "linear_cross_entropy": _product(
            sb.linear_cross_entropy, *arrays("bfloat16", (4, 8), (45, 8)), indices[:4] * 22
        ),
    }
    return short | {name: case._replace(is_long=True) for name, case in long.items()}


def _whole_rules() -> dict[str, Case]:
    found = {
        "muon, stochastic": _steps(sb.muon, "bfloat16", (45, 4), lr=0.02, weights="stochastic"),
        "adafactor": _steps(sb.adafactor, "bfloat16", weight_decay=0.1),
        "lamb": _steps(sb.lamb, "float32", weight_decay=0.1),
    }
    return {name: case._replace(is_long=True) for name, case in found.items()}


def _average() -> Case:
    def update(x: dict[str, Tree], compiled: bool) -> dict[str, Tree]:
        ema = sb.ema(0.9, weights="master24", compiled=compiled)
        return {"state": ema.update(x["state"], x["params"], x["optimizer"])}

    master = _numbers("masters", "float32")
    params = master.astype(dtypes.NUMPY["bfloat16"])
    state = sb.ema(weights="master24").init(_numbers("weights", "bfloat16"))
    inputs = {"state": state, "params": params, "optimizer": sb.sgd().init(params, master=master)}
    return Case(update, inputs, rounds=4)


def _transformer() -> Case:
    """The model and the step of `samebits train`, through each library's own autodiff."""
    run, sizes = training.Run("master", steps=3, seed=0), model.Sizes(8, 8, 8, 8)
    rows = draws.integers("text", 2 * 9, sizes.vocabulary).astype(np.int32).reshape(2, 9)
    inputs = run.start(sizes) | {"batch": (rows[:, :-1], rows[:, 1:])}
    return Case(lambda x, compiled: run.stepper(compiled)(x), inputs, run.steps, is_long=True)


@sb.function
def _elementary(x: Any) -> Any:
    """The functions of one number that only `reproducible` uses, and two functions of two."""
    values = [(pointwise.ELEMENTARY | pointwise.GAMMAS)[name](x) for name in _ELEMENTARY]
    return *values, pointwise.atan2(x, 1 - x), pointwise.power(abs(x), x)


def _under_reproducible() -> dict[str, Case]:
    def elementary(x: dict[str, Tree], compiled: bool) -> dict[str, Tree]:
        return {"results": _elementary(x["x"], compiled=compiled)}

    images = _numbers("images", "float32", -2, 1, (2, 3, 4, 18))
    labels = np.array([0, 31, 7], np.int32)
    return {
        "elementary": Case(elementary, {"x": _numbers("inputs", "float32", -4, 2)}, is_long=True),
        "plain torch": Case(
            scoped.torch_run, {"images": images, "labels": labels}, library="torch"
        ),
        "plain JAX": Case(scoped.jax_run, {"images": images}, is_long=True, library="JAX"),
    }


@functools.cache
def cases() -> dict[str, Case]:
    """Every case by its name."""
    scaled = {"loss_scale": sb.LossScale(4.0, 1), "max_grad_norm": 0.1, "accumulate": 2}
    labels = np.array([0, 1099, -100, 512], np.int32)
    logits = _numbers("logits", "bfloat16", -2, 5, shape=(4, 1100))
    edges = _numbers("casts", "float32", -40, 17)
    edges[0, :4] = np.inf, np.nan, 1e-39, -0.0
    return {
        "adamw": _steps(sb.adamw, "bfloat16", amsgrad=True),
        "adamw, 7 bytes": _steps(sb.adamw, "bfloat16", weights="master24", moments="int8"),
        "adam, float64": _steps(sb.adam, "float64", weight_decay=0.1),
        "sgd, scaled and clipped": _steps(sb.sgd, "float16", lr=0.1, momentum=0.9, **scaled),
        "rmsprop, stochastic": _steps(
            sb.rmsprop, "bfloat16", weights="stochastic", moments="bfloat16"
        ),
        "adagrad, kahan": _steps(sb.adagrad, "bfloat16", lr_decay=0.1, weights="kahan"),
        "lion, master24": _steps(sb.lion, "float16", weight_decay=0.1, weights="master24"),
        "ops": _steps(_operations, "float32"),
        "softmax": _rows("softmax", "bfloat16"),
        "log_softmax": _rows("log_softmax", "float32", temperature=0.7),
        "softmin": _rows("softmin", "float16", axis=0),
        "logsumexp": _rows("logsumexp", "float64"),
        "cross_entropy": Case(_loss, {"logits": logits, "labels": labels}),
        "schedules": Case(_rates, {"steps": np.arange(180, dtype=np.int32).reshape(_SHAPE) * 23}),
        "plateau": Case(
            _plateau, {"state": sb.plateau().init(), "value": np.array(0.7, np.float32)}, 6
        ),
        "casts": Case(_casts, {"x": edges}),
        "lion, nearest": _steps(sb.lion, "bfloat16", lr=0.01, weights="nearest"),
        "exp, large": _steps(_exponential, "float32", _LARGE),
        "softmax, large": _rows("softmax", "float32", shape=_LARGE),
        "more ops": Case(
            _more,
            {"x": _numbers("inputs", "float32"), "angles": _numbers("angles", "float32", 0, 99)},
        ),
        **{name: _formula(name, formula) for name, formula in formulas().items()},
        **_products(),
        "transformer": _transformer(),
        **_whole_rules(),
        "ema": _average(),
        **_under_reproducible(),
    }
