"""`samebits train`."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import statistics
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

import samebits as sb
from samebits.cli import backends, training
from samebits.cli.text import opening
from samebits.cli.training import RECIPES, Outcome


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
    steps: Annotated[int, typer.Option(min=1, max=2**31 - 1, help="Steps in a run.")] = 4000,
    seeds: Annotated[int, typer.Option(min=1, help="Average over this many runs.")] = 1,
    compare: Annotated[bool, typer.Option("--compare", help="Train every recipe.")] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Draw the loss curves.")
    ] = None,
) -> None:
    """Train a small language model, then show that every installed library gives the same bits.

    Exits with 1 if the digests differ.
    """
    if recipe not in RECIPES:
        raise typer.BadParameter(f"choose from {', '.join(RECIPES)}.", param_hint="--recipe")
    if plot is not None:
        _check_plot(plot)
    console = Console(highlight=False)

    outcomes: dict[str, list[Outcome]] = {name: [] for name in (RECIPES if compare else [recipe])}
    with contextlib.ExitStack() as stack:
        try:
            text = stack.enter_context(opening(text_file))
        except ValueError as error:
            raise typer.BadParameter(str(error), param_hint="TEXT_FILE") from None
        progress = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
        bar = progress.add_task("", total=len(outcomes) * seeds * steps)
        for name, runs in outcomes.items():
            progress.update(bar, description=f"Training ({name})")
            for seed in range(seeds):
                runs.append(training.run(text, name, steps, seed, lambda: progress.advance(bar)))
    console.print(_results(outcomes, f"{steps:,} steps of AdamW on {text.size:,} bytes of text"))
    if plot is not None:
        _draw(outcomes, plot)
    if not _replay(console, recipe, steps, outcomes[recipe][0]):
        raise typer.Exit(1)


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


def _replay(console: Console, recipe: str, steps: int, outcome: Outcome) -> bool:
    """Print the digests of the run's first steps, taken again everywhere. Are they all equal?"""
    title = f"Digests after replaying the first {len(outcome.first_grads)} gradients"
    table, rows = (
        Table("Library", "Eager", "Compiled", title=title, box=box.SIMPLE),
        dict[str, list[str]](),
    )
    for backend in backends.installed(accelerators=False):
        if backend.device == "cpu" and backend.target != "xla":
            opt = training.optimizer(recipe, steps, seed=0, compiled=backend.compiled)
            params = backend.put(outcome.first_params)
            state = opt.init(params)
            for grads in outcome.first_grads:
                params, state = opt.step(params, backend.put(grads), state)
            rows.setdefault(f"{backend.library} {backend.version}", []).append(
                sb.digest((params, state))
            )
    for library, row in rows.items():
        table.add_row(library, *(digest[:20] for digest in row))
    console.print(table)
    same = len(set().union(*rows.values())) == 1
    console.print("[green]The same bits everywhere." if same else "[red]The digests differ.")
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
