"""`samebits run`. It execs a Python that runs `startup/sitecustomize.py` first."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

SETTINGS = {"allow_interspersed_args": False}
"""Whatever follows the script is the script's."""


def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGS]...", help="As you would give it to python."),
    ],
    is_module: Annotated[bool, typer.Option("-m", help="SCRIPT is a module's name.")] = False,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Record the run, for samebits diff.")
    ] = None,
    stock: Annotated[
        bool, typer.Option("--stock", help="Leave torch's kernels as they are.")
    ] = False,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Let an operation through unchecked.")
    ] = None,
) -> None:
    """Run a PyTorch script, unedited, so that it gives the same bits on every machine.

    Its arguments, its output and its exit code are passed on. Its threads and the Python processes
    that it starts are covered too. With torchrun: torchrun OPTIONS -m samebits run SCRIPT.
    """
    if not importlib.util.find_spec("torch"):
        _stop('PyTorch is not installed. Install it with `pip install "samebits[torch]"`.')
    if not (is_module or os.path.exists(command[0])):
        _stop(f"There is no file {command[0]!r}. {_remedy(command[0])}")
    names = [name.strip() for given in allow or [] for name in given.split(",")]
    settings = os.path.realpath(sys.prefix), stock, names, record and str(record.absolute())
    folders = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    os.environ["SAMEBITS_RUN"] = json.dumps(settings)
    os.environ.pop("SAMEBITS_RECORDING", None)
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    flags = [flag for flag in flags if flag not in ("-E", "-I", "-S")]  # They skip sitecustomize.
    flags += ["-u"] * getattr(sys.stdout, "write_through", False)
    python = [sys.executable, *flags, "-m" if is_module else "--", *command]
    if os.name == "nt":  # There exec does not wait.
        raise typer.Exit(subprocess.call(python))
    os.execv(sys.executable, python)


def _remedy(name: str) -> str:
    if name == "torchrun":
        return "Write: torchrun OPTIONS -m samebits run SCRIPT."
    if name.startswith("python"):
        return f"Leave out {name!r}: samebits run stands in its place."
    return "For a module, put -m before its name."


def _stop(message: str) -> NoReturn:
    typer.echo(f"samebits run: {message}", err=True)
    raise typer.Exit(2)
