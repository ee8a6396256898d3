"""`samebits check`."""

from __future__ import annotations

import concurrent.futures
import contextlib
import importlib.metadata
import json
import os
import platform
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer
from rich import box
from rich.console import Console
from rich.table import Table

import samebits as sb
from samebits.arrays import trees
from samebits.arrays.finding import library_of
from samebits.checkpoint.hashing import canonical_bits
from samebits.cli import backends, cases
from samebits.cli.backends import Backend
from samebits.cli.cases import Case


class Result(NamedTuple):
    """What a case gave on a backend."""

    digest: str | None
    arrays: Mapping[str, np.ndarray[Any, Any]]
    error: str | None = None


def check(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    full: Annotated[
        bool, typer.Option("--full", help="Also run what takes XLA minutes to compile for a CPU.")
    ] = False,
    cpu: Annotated[bool, typer.Option("--cpu", help="Leave out every GPU.")] = False,
) -> None:
    """Run fixed inputs on every library, device and target, and compare with the shipped digests.

    Exits with 1 if any bit differs, and otherwise with 2 if a case cannot run.
    """
    with Console(stderr=True).status("Checking"):
        results = _run_all(list(backends.installed(accelerators=not cpu)), full)
    report, expected = _report(results), cases.digests()
    if as_json:
        typer.echo(json.dumps(report, indent=2))
    else:
        _print(report)
    differs = any(
        result.digest not in (None, expected.get(name))
        for row in results.values()
        for name, result in row.items()
    )
    raise typer.Exit(0 if report["same"] else 1 if differs else 2)


def run(case: Case, backend: Backend) -> Result:
    """Run a case on a backend, and return the results of its last round."""
    context = backend.with_float64 if case.needs_float64 else contextlib.nullcontext
    assert context is not None
    try:
        with context():
            function = backend.transform(lambda x: case.function(x, backend.compiled))
            inputs = backend.put(case.inputs)
            for _ in range(case.rounds):
                inputs |= (results := function(inputs))
            named = trees.by_name(results)
            arrays = {name: library_of(x, name).to_numpy(x) for name, x in named.items()}
    except Exception as error:  # It is reported, and the other cases still run.
        return Result(None, {}, f"{type(error).__name__}: {error}")
    return Result(sb.digest(arrays), arrays)


def _applies(case: Case, backend: Backend, full: bool) -> bool:
    """Whether to run a case. On JAX's CPU a long one runs only on llvm, unless `full` is set."""
    if case.needs_float64 and backend.with_float64 is None:
        return False
    if case.library and (case.library != backend.library or not backend.compiled):
        return False
    is_spared = (backend.library, backend.device) == ("JAX", "cpu") and backend.target != "llvm"
    return full or not (case.is_long and is_spared)


def _run_all(found: list[Backend], full: bool) -> dict[Backend, dict[str, Result]]:
    """Most of the time goes into compilers, which can work side by side."""
    with concurrent.futures.ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        futures: dict[Backend, dict[str, concurrent.futures.Future[Result]]] = {
            b: {} for b in found
        }
        for name, case in cases.cases().items():
            for backend in found:
                if _applies(case, backend, full):
                    futures[backend][name] = pool.submit(run, case, backend)
        try:
            return {b: {name: x.result() for name, x in row.items()} for b, row in futures.items()}
        finally:
            pool.shutdown(cancel_futures=True)


def _report(results: Mapping[Backend, Mapping[str, Result]]) -> dict[str, Any]:
    expected = cases.digests()
    right = {
        name: result
        for row in results.values()
        for name, result in row.items()
        if result.digest == expected.get(name, "")
    }
    rows = [
        {
            key: getattr(backend, key)
            for key in ("library", "version", "device", "hardware", "target")
        }
        | {
            "cases": len(row),
            "mismatches": [
                {"case": name, **_difference(result, right.get(name))}
                for name, result in row.items()
                if result.digest != expected.get(name, "")
            ],
        }
        for backend, row in results.items()
    ]
    versions = {"samebits": sb.__version__, "Python": platform.python_version()}
    for package in ("llvmlite", "ml_dtypes", "triton"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "same": not any(row["mismatches"] for row in rows),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
        "backends": rows,
    }


def _difference(result: Result, right: Result | None) -> dict[str, Any]:
    """Where a result first differs from one that has the shipped digest."""
    if result.error or right is None:
        return {
            "cause": result.error
            or f"no backend has the shipped digest; this one has {result.digest}"
        }
    for name, wanted in right.arrays.items():
        found = result.arrays.get(name)
        if found is None or (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            return {"cause": f"{name} is not {wanted.dtype}{list(wanted.shape)}", "array": name}
        for i in np.flatnonzero(canonical_bits(found) != canonical_bits(wanted))[:1]:
            index = list(map(int, np.unravel_index(i, wanted.shape)))
            cause = f"{name}{index} is {found.flat[i].item()!r}, not {wanted.flat[i].item()!r}"
            return {"cause": cause, "array": name, "index": index}
    return {"cause": "it has arrays that it should not have"}


def _print(report: Mapping[str, Any]) -> None:
    console = Console(highlight=False, markup=False)
    console.print(", ".join([*map(" ".join, report["versions"].items()), report["system"]]))
    table = Table("Library", "Device", "Target", "Same bits", box=box.SIMPLE)
    for row in report["backends"]:
        table.add_row(
            f"{row['library']} {row['version']}",
            f"{row['device']} ({row['hardware']})",
            row["target"],
            f"{row['cases'] - len(row['mismatches'])} of {row['cases']}",
            style="red" if row["mismatches"] else None,
        )
    console.print(table)
    for row in report["backends"]:
        for first in row["mismatches"][:1]:
            place = f"{row['library']} {row['device']} {row['target']}"
            console.print(f"{place}: {first['case']}: {first['cause']}", soft_wrap=True)
    if report["same"]:
        console.print("The same bits everywhere.", style="green")
    else:
        console.print("Some cases differ or cannot run. --json lists every case.", style="red")
