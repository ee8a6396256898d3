"""`samebits train`."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import platform
import statistics
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from samebits.cli import backends, replay, sampling, training
from samebits.cli.text import Text, opening
from samebits.cli.training import RECIPES, Outcome, Run


def train(
    text_file: Annotated[
        Path | None,
        typer.Argument(
            exists=True,
            dir_okay=False,
            help="Any file, read as bytes. By default, the documentation that ships with Python.",
        ),
    ] = None,
    recipe: Annotated[str, typer.Option(help=f"One of {', '.join(RECIPES)}.")] = "master",
    steps: Annotated[int, typer.Option(min=1, max=2**31 - 1, help="Steps in a run.")] = 1000,
    seeds: Annotated[int, typer.Option(min=1, help="Average over this many runs.")] = 1,
    compare: Annotated[bool, typer.Option("--compare", help="Train every recipe.")] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Draw the loss curves.")
    ] = None,
) -> None:
    """Train a small transformer, then show that every installed library gives the same bits.

    Exits with 1 if the digests differ.
    """
    if recipe not in RECIPES:
        raise typer.BadParameter(f"choose from {', '.join(RECIPES)}.", param_hint="--recipe")
    if plot is not None:
        _check_plot(plot)
    console, first = Console(highlight=False, markup=False, emoji=False), Run(recipe, steps, 0)

    with contextlib.ExitStack() as stack:
        try:
            text = stack.enter_context(opening(text_file))
        except ValueError as error:
            raise typer.BadParameter(str(error), param_hint="TEXT_FILE") from None
        outcomes = _train(text, list(RECIPES) if compare else [recipe], steps, seeds)
        title = f"{steps:,} steps of AdamW on {text.size:,} bytes of text"
        console.print(_results(outcomes, title))
        if plot is not None:
            _draw(outcomes, plot)
        outcome = outcomes[recipe][0]
        sample = sampling.printable(sampling.sample(outcome.params, text), console.encoding)
        console.print(f"Sample: {sample}\n")
        console.print(f"Digest of the run ({recipe}, seed 0):\n{outcome.digests[steps]}")
        if text_file is None:
            console.print(
                f"The text is the documentation of Python {platform.python_version()}. Another "
                "version has another text, and so another digest."
            )
        if not _replay(console, first, text, outcome):
            raise typer.Exit(1)


def _progress() -> Progress:
    return Progress(console=Console(stderr=True), transient=True)


def _train(text: Text, recipes: list[str], steps: int, seeds: int) -> dict[str, list[Outcome]]:
    outcomes = {}
    with _progress() as progress:
        bar = progress.add_task("", total=len(recipes) * seeds * steps)
        for name in recipes:
            progress.update(bar, description=f"Training ({name})")
            outcomes[name] = [
                training.train(Run(name, steps, seed), text, lambda: progress.advance(bar))
                for seed in range(seeds)
            ]
    return outcomes


def _results(outcomes: dict[str, list[Outcome]], title: str) -> Table:
    losses = {name: statistics.mean(run.loss for run in runs) for name, runs in outcomes.items()}
    figures = ["Bytes a parameter", "Held-out loss"] + ["Against float32"] * (len(losses) > 1)
    columns = [Column(header, justify="right") for header in figures]
    table = Table("Recipe", "Weights", *columns, title=title, box=box.SIMPLE)
    for name, runs in outcomes.items():
        cells = [f"{runs[0].bytes_each:.2f}", f"{losses[name]:.4f}"]
        if len(losses) > 1:
            cells.append(f"{losses[name] / losses['float32'] - 1:+.2%}")
        table.add_row(name, RECIPES[name][0], *cells)
    return table


def _replay(console: Console, run: Run, text: Text, outcome: Outcome) -> bool:
    """Repeat the run's first steps everywhere and print the digests. Returns whether all match."""
    steps, expected = min(outcome.digests.items())
    title = f"Forward, backward and update again, up to step {steps}"
    table, same = Table("Library", "Mode", "Threads", "Digest", title=title, box=box.SIMPLE), True
    with _progress() as progress:
        found = list(backends.installed(accelerators=False))
        replays = list(replay.replays(found))
        bar = progress.add_task("", total=len(replays) * steps)
        for way in replays:
            progress.update(bar, description="Replaying on {}, {}".format(*way.cells))
            digest = way.digest(run, text, steps, lambda: progress.advance(bar))
            table.add_row(*way.cells, digest[:20], style=None if digest == expected else "red")
            same &= digest == expected
    console.print()
    console.print(table)
    for library in (backend.library for backend in found if backend.device != "cpu"):
        console.print(f"{library} cannot start, and was left out. `samebits check` tells why.")
    if same:
        console.print("The same bits everywhere.", style="green")
    else:
        console.print(f"The digests differ. The run had {expected[:20]}.", style="red")
    return same


def _check_plot(path: Path) -> None:
    """Fail now rather than after the training."""
    if importlib.util.find_spec("matplotlib") is None:
        problem = "it needs matplotlib. Install samebits with its `plot` extra."
        raise typer.BadParameter(problem, param_hint="--plot")
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise typer.BadParameter("end the name in .png, .svg or .pdf.", param_hint="--plot")
    if not path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {path.parent}.", param_hint="--plot")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise typer.BadParameter(f"{path} cannot be written.", param_hint="--plot")


def _draw(outcomes: dict[str, list[Outcome]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Step", ylabel="Held-out loss (nats a byte)")
    for name, runs in outcomes.items():
        steps = list(runs[0].curve)
        losses = [statistics.mean(run.curve[step] for run in runs) for step in steps]
        style = {"color": "black", "linestyle": ":", "zorder": 3} if name == "float32" else {}
        axes.plot(steps, losses, label=f"{name} ({runs[0].bytes_each:.0f} bytes)", **style)  # type: ignore[arg-type]
    axes.legend()
    figure.savefig(path)
