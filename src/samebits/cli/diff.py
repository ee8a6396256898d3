"""`samebits diff`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from samebits.checkpoint.comparison import Difference, compare


def diff(
    a: Annotated[Path, typer.Argument(metavar="A", help="A safetensors file, ours or anyone's.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="Another.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Compare two safetensors files, tensor by tensor and bit by bit. All NaNs count as one.

    Exits with 0 if they hold the same tensors, 1 if they differ, and 2 if one cannot be read.
    """
    try:
        differences, total = compare(a, b)
    except (OSError, ValueError) as error:
        typer.echo(f"samebits diff: {error}", err=True)
        raise typer.Exit(2) from None
    if as_json:
        records = list(map(_record, differences))
        typer.echo(json.dumps({"same": not records, "tensors": total, "differences": records}))
    else:
        for difference in differences:
            typer.echo(f"{_plain(difference.name)}: {_sentence(difference)}")
        count = f"{len(differences):,} of " if differences else ""
        typer.echo(f"{'Different' if differences else 'The same'}: {count}{_many(total, 'tensor')}")
    raise typer.Exit(1 if differences else 0)


def _kind(d: Difference) -> str:
    if d.a is None or d.b is None:
        return "only_in_a" if d.b is None else "only_in_b"
    return "shape" if d.a.shape != d.b.shape else "dtype" if d.a.dtype != d.b.dtype else "values"


def _record(d: Difference) -> dict[str, Any]:
    record = {"name": d.name, "kind": _kind(d), "a": d.a and d.a._asdict()}
    record |= {"b": d.b and d.b._asdict()}
    if d.a and d.a == d.b:
        counts = {key: getattr(d, key) for key in ("differing", "nan_mismatches", "max_ulps")}
        return record | {"elements": d.a.size} | counts
    return record


def _sentence(d: Difference) -> str:
    if d.a is None or d.b is None:
        return f"only in {'A' if d.b is None else 'B'}, as {d.a or d.b}"
    if d.a != d.b:
        return f"{d.a} in A, {d.b} in B"
    parts = [f"differs in {d.differing:,} of {_many(d.a.size, f'{d.a.dtype} element')}"]
    if d.max_ulps:
        parts.append(f"by up to {_many(d.max_ulps, 'ulp')}")
    elif d.differing > d.nan_mismatches:
        parts.append("by the sign of zero")
    if d.nan_mismatches:
        parts.append(f"with {_many(d.nan_mismatches, 'NaN')} on one side only")
    return ", ".join(parts)


def _many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _plain(name: str) -> str:
    """A name that cannot steer the terminal or pass for several lines, and that it can show."""
    encoding = sys.stdout.encoding or "ascii"
    shown = name if name and name.isprintable() else repr(name)
    return shown.encode(encoding, "backslashreplace").decode(encoding)
