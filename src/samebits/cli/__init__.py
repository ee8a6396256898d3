"""The `samebits` command."""

import contextlib
import sys
import traceback
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import samebits
from samebits.cli.check import check
from samebits.cli.diff import diff
from samebits.cli.run import SETTINGS, run
from samebits.cli.train import train


class _Commands(TyperGroup):
    """Keeps exit code 1 for "the bits differ". Any trouble exits with 2."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().main(*args, **kwargs)
        except SystemExit as stop:
            # typer and rich exit with 1 of their own accord, as when a pipe is closed.
            if stop.code in (0, 2) or isinstance(stop.__context__, typer.Exit):
                raise
            _report(stop.__context__ or stop)
        except Exception as error:
            _report(error)
        sys.exit(2)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0].endswith(".py"):  # For train.py, typer would suggest the command `train`.
            ctx.fail(f"To run a script, write: samebits run {args[0]}")
        return super().resolve_command(ctx, args)


def _report(error: BaseException) -> None:
    with contextlib.suppress(OSError, MemoryError):
        if isinstance(error, MemoryError):
            typer.echo("samebits: Out of memory. Free some, or raise the limit.", err=True)
        elif not isinstance(error, OSError):
            traceback.print_exception(error)
        elif not isinstance(error, BrokenPipeError):  # The reader has all that it wants.
            typer.echo(f"samebits: {error}", err=True)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Unless it is closed, Python tries again at its end and exits with 120.
            with contextlib.suppress(OSError):
                stream.close()


app = typer.Typer(
    cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.command(context_settings=SETTINGS)(run)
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
