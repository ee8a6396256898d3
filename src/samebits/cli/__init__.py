"""The `samebits` command."""

from typing import Annotated

import typer

import samebits
from samebits.cli.check import check
from samebits.cli.diff import diff
from samebits.cli.train import train

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(train)
app.command()(check)
app.command()(diff)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"samebits {samebits.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Mixed-precision training that gives the same bits on NumPy, PyTorch and JAX."""
