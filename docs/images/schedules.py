"""Draws schedules.svg."""

import pathlib

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from samebits import schedules

common = {"start_lr": 1e-3, "num_steps": 1000, "stop_lr": 5e-5, "warmup_steps": 100}
restarts = [schedules.cosine(lr, 500, 5e-5, warmup_steps=50) for lr in (1e-3, 5e-4)]
curves = {
    "cosine": schedules.cosine(**common),
    "linear": schedules.linear(**common),
    "exponential": schedules.exponential(**common, decay_steps=100),
    "exponential, smooth": schedules.exponential(**common, decay_steps=100, smooth=True),
    "wsd": schedules.wsd(**common, decay_phase_ratio=0.3),
    "join of two cosines": schedules.join(restarts, [500]),
}
figure, steps = Figure(figsize=(8, 3.8), layout="constrained"), np.arange(1150)
panels = figure.subplots(2, 3, sharex=True, sharey=True)
for axes, (name, schedule) in zip(panels.flat, curves.items(), strict=True):
    axes.plot(steps, schedule(steps))
    axes.set_title(name, fontsize=10)
figure.supxlabel("Step", fontsize=10)
figure.supylabel("Learning rate", fontsize=10)
with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
    figure.savefig(pathlib.Path(__file__).with_suffix(".svg"), metadata={"Date": None})
