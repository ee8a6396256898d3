"""Trains the transformer under a recipe."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import samebits as sb
from samebits.arrays import trees
from samebits.arrays.library import Array
from samebits.arrays.trees import Tree
from samebits.cli import draws, model
from samebits.cli.gradients import gradients
from samebits.cli.model import Params
from samebits.cli.text import Text
from samebits.optim.settings import Options

SIZES = model.Sizes(width=64, hidden=256, context=64, vocabulary=256)
BATCH = 4
"""Windows of text in a step. An eager step takes seconds, in proportion to this."""
HELD_OUT = 128
"""The most windows on which the loss is measured."""
REPLAYED_STEPS = 2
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


class Run(NamedTuple):
    """All that the bits of a run depend on, beside its text."""

    recipe: str
    steps: int
    seed: int

    def start(self, sizes: model.Sizes) -> dict[str, Tree]:
        """The first weights and the optimizer's state, in NumPy."""
        params = model.initial_params(sizes, RECIPES[self.recipe][0], self.seed)
        return {"params": params, "state": self._optimizer(compiled=True).init(params)}

    def batch(self, text: Text, step: int) -> tuple[Array, Array]:
        """The tokens and labels of a step, from the first nine tenths of `text`."""
        places = _seen(text) - SIZES.context
        starts = draws.integers(f"step {step}, seed {self.seed}", BATCH, places)
        return text.windows(starts, SIZES.context)

    def stepper(self, compiled: bool) -> Callable[[dict[str, Tree]], dict[str, Tree]]:
        """Forward, backward and update: maps "params", "state", "batch" to new params and state."""
        opt = self._optimizer(compiled)

        def step(x: dict[str, Tree]) -> dict[str, Tree]:
            tokens, labels = x["batch"]
            loss = functools.partial(model.loss, tokens=tokens, labels=labels, compiled=compiled)
            grads = gradients(loss, x["params"], x["state"].loss_scale)
            params, state = opt.step(x["params"], grads, x["state"])
            return {"params": params, "state": state}

        return step

    def _optimizer(self, compiled: bool) -> sb.Optimizer:
        options: Options = {"seed": self.seed, "compiled": compiled, **RECIPES[self.recipe][1]}
        return sb.adamw(
            sb.schedules.cosine(1.5e-3, self.steps, 1.5e-4, warmup_ratio=0.02), **options
        )


@dataclasses.dataclass
class Outcome:
    """What a run leaves behind."""

    curve: dict[int, float]
    """The held-out loss after some of the steps."""
    bytes_each: float
    """Bytes of weights, gradients and state for each parameter."""
    params: Params
    digests: dict[int, str]
    """Of the weights and the optimizer's state, after the replayed steps and after the last."""

    @property
    def loss(self) -> float:
        """The held-out loss at the end."""
        return self.curve[max(self.curve)]


def train(run: Run, text: Text, advance: Callable[[], object]) -> Outcome:
    """Train with NumPy, and measure the loss on the last tenth of `text`."""
    now, take_step, held_out = run.start(SIZES), run.stepper(compiled=True), _held_out(text)
    curve, digests = {}, {}
    for step in range(1, run.steps + 1):
        now = take_step(now | {"batch": run.batch(text, step)})
        if step in (REPLAYED_STEPS, run.steps):
            digests[step] = sb.digest(now)
        if step % max(1, run.steps // POINTS) == 0 or step == run.steps:
            curve[step] = float(model.loss(now["params"], *held_out))
        advance()
    params = grads = now["params"]
    size = sum(x.nbytes for x in trees.flatten((params, grads, now["state"]))[0])
    return Outcome(curve, size / sum(x.size for x in params.values()), params, digests)


def _seen(text: Text) -> int:
    return text.size * 9 // 10


def _held_out(text: Text) -> tuple[Array, Array]:
    """Windows that are spread over the last tenth. Labels that lie before it are ignored."""
    length, last = SIZES.context, text.size - SIZES.context - 1
    stride = max(length, (text.size - _seen(text)) // HELD_OUT)
    starts = np.arange(last, _seen(text) - length - 1, -stride)[:HELD_OUT]
    tokens, labels = text.windows(starts, length)
    labels[starts[:, None] + np.arange(1, length + 1) < _seen(text)] = -100
    return tokens, labels
