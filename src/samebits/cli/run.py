"""`samebits run`."""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import multiprocessing
import os
import pkgutil
import runpy
import sys
import threading
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Annotated, Any, NoReturn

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

    Its arguments, its output and its exit code are passed on.
    """
    if not importlib.util.find_spec("torch"):
        _stop('PyTorch is not installed. Install it with `pip install "samebits[torch]"`.')
    if not (is_module or os.path.exists(command[0])):
        _stop(f"There is no file {command[0]!r}. For a module, put -m before its name.")
    if record and record.exists() and not is_module and record.samefile(command[0]):
        _stop("--record would overwrite the script. Give it a file of its own.")
    try:
        if not stock:
            _cover_process(allow or [])
        if record:
            from samebits.torch import record as recording

            _hold(recording(_of_this_rank(record)))
    except (OSError, ValueError) as error:
        _stop(str(error))
    raise typer.Exit(_run_as_main(command, is_module))


def _stop(message: str) -> NoReturn:
    typer.echo(f"samebits run: {message}", err=True)
    raise typer.Exit(2)


def _hold(context: contextlib.AbstractContextManager[Any]) -> None:
    """Enter a context until the process ends, after the script's own exit handlers."""
    context.__enter__()
    atexit.register(context.__exit__, None, None, None)


def _cover_process(allow: list[str]) -> None:
    """Open the scope here, in every later thread, and in what `multiprocessing` spawns."""
    from samebits.torch import reproducible

    _hold(scope := reproducible(allow))
    start = threading.Thread.start

    def start_in_scope(thread: Any) -> None:
        thread.run = scope(thread.run)
        start(thread)

    threading.Thread.start = start_in_scope  # type: ignore[method-assign, assignment]
    multiprocessing.current_process()._config["samebits"] = _Inherited(allow)  # type: ignore[attr-defined]


class _Inherited:
    """A spawned process unpickles its parent's configuration, and so this."""

    def __init__(self, allow: list[str]) -> None:
        self._allow = allow

    def __reduce__(self) -> Any:
        return _inherit, (self._allow,)


def _inherit(allow: list[str]) -> _Inherited:
    _cover_process(allow)
    return _Inherited(allow)


def _of_this_rank(path: Path) -> Path:
    if os.environ.get("WORLD_SIZE", "1") == "1" or "RANK" not in os.environ:
        return path
    return path.with_stem(f"{path.stem}.{os.environ['RANK']}")


def _run_as_main(command: list[str], is_module: bool) -> int:
    """The exit code, after saying on the error stream what Python would."""
    sys.argv, path = list(command), os.path.abspath(command[0])
    # Unlike that of runpy's public functions, this module stays for exit handlers and threads.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    is_archive = not is_module and pkgutil.get_importer(path) is not None  # Or a folder.
    if is_archive:
        sys.path.insert(0, path)
    elif not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(path))
    try:
        if is_module or is_archive:
            runpy._run_module_as_main(command[0], is_module)  # type: ignore[attr-defined]
        else:
            main.__file__, main.__loader__ = path, SourceFileLoader("__main__", path)
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0
