"""Trains the small model under a recipe."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

import samebits as sb
from samebits.arrays import trees
from samebits.cli import model
from samebits.cli.model import Params, Tensor
from samebits.cli.text import Text
from samebits.optim.settings import Options

BATCH = 128
REPLAYED_STEPS = 20
POINTS = 20
"""How often in a run the held-out loss is measured."""

RECIPES: dict[str, tuple[str, Options]] = {
    "float32": ("float32", {}),
    "master": ("bfloat16", {"weights": "master"}),
    "kahan": ("bfloat16", {"weights": "kahan", "moments": "bfloat16"}),
    "stochastic": ("bfloat16", {"weights": "stochastic", "moments": "bfloat16"}),
    "master24": ("bfloat16", {"weights": "master24", "moments": "int8"}),
    "float16": ("float16", {"weights": "master", "loss_scale": sb.LossScale()}),
    "nearest": ("bfloat16", {"weights": "nearest"}),
}
"""The dtype of the weights and the optimizer's options. "nearest" is plain bfloat16 training."""


@dataclasses.dataclass
class Outcome:
    """What a run leaves behind."""

    curve: dict[int, float]
    """The held-out loss after some of the steps."""
    bytes_each: float
    """Bytes of weights, gradients and state for each parameter."""
    first_params: Params
    first_grads: list[Params]

    @property
    def loss(self) -> float:
        """The held-out loss at the end."""
        return self.curve[max(self.curve)]


def optimizer(recipe: str, steps: int, seed: int, *, compiled: bool = True) -> sb.Optimizer:
    """The optimizer of a recipe, for a run of so many steps."""
    options: Options = {"seed": seed, "compiled": compiled, **RECIPES[recipe][1]}
    options["overrides"] = {"*.bias": {"weight_decay": 0.0}}
    schedule = sb.schedules.cosine(6e-4, steps, 6e-5, warmup_ratio=0.02)
    return sb.adamw(schedule, **options)


def run(text: Text, recipe: str, steps: int, seed: int, advance: Callable[[], object]) -> Outcome:
    """Train on the first nine tenths of `text`, and measure the loss on the rest."""
    seen = text.size * 9 // 10
    last = text.size - seen - model.CONTEXT - 1
    held_out = text.windows(seen + np.unique(np.linspace(0, last, 8192).astype(int)))
    rng = np.random.default_rng(seed)
    first_params = model.initial_params(rng, RECIPES[recipe][0])
    params = {name: x.copy() for name, x in first_params.items()}
    opt = optimizer(recipe, steps, seed)
    state = opt.init(params)

    curve, first_grads = {}, []
    for step in range(1, steps + 1):
        starts: Tensor = rng.integers(seen - model.CONTEXT, size=BATCH)
        _, grads = model.loss_and_grads(params, *text.windows(starts), float(state.loss_scale))
        params, state = opt.step(params, grads, state, donate=True)
        if step <= REPLAYED_STEPS:
            first_grads.append(grads)
        if step % max(1, steps // POINTS) == 0 or step == steps:
            curve[step] = model.loss_and_grads(params, *held_out)[0]
        advance()

    size = sum(x.nbytes for x in trees.flatten((params, grads, state))[0])
    return Outcome(curve, size / sum(x.size for x in params.values()), first_params, first_grads)
