"""`samebits diff`."""

from __future__ import annotations

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from samebits.checkpoint import folders, records
from samebits.checkpoint.comparison import Difference, compare


def diff(
    a: Annotated[
        Path,
        typer.Argument(
            metavar="A", help="A safetensors file, a model's folder or index, or a record."
        ),
    ],
    b: Annotated[Path, typer.Argument(metavar="B", help="What to compare A with.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    across_dtypes: Annotated[
        bool,
        typer.Option(
            "--across-dtypes",
            help="Compare tensors of two dtypes too. Floats are rounded to the coarser one.",
        ),
    ] = False,
) -> None:
    """Compare two checkpoints tensor by tensor, or two records operation by operation.

    All NaNs count as one. Exits with 0 if they are the same, 1 if they differ, and 2 if one cannot
    be read.
    """
    try:
        if not any(
            x.is_file() and records.is_record(x) and not folders.is_index(x) for x in (a, b)
        ):
            summary, lines = _of_tensors(a, b, across_dtypes)
        elif across_dtypes:
            raise ValueError("A record holds hashes, and no values. Leave out --across-dtypes.")
        else:
            summary, lines = _of_records(a, b)
    except (OSError, ValueError) as error:
        typer.echo(f"samebits diff: {error}", err=True)
        raise typer.Exit(2) from None
    typer.echo(json.dumps(summary) if as_json else "\n".join(lines))
    raise typer.Exit(0 if summary["same"] else 1)


def _of_tensors(a: Path, b: Path, across_dtypes: bool) -> tuple[dict[str, Any], list[str]]:
    found, total = compare(a, b, across_dtypes)
    lines = [f"{_plain(difference.name)}: {_sentence(difference)}" for difference in found]
    count = f"Different: {len(found):,} of" if found else "The same:"
    summary = {"same": not found, "tensors": total, "differences": list(map(_record, found))}
    return summary, [*lines, f"{count} {_many(total, 'tensor')}"]


_PARTINGS = {
    "results": "has the same inputs in both runs, and different results",
    "inputs": "is the first with different inputs. No recorded operation made the difference, so "
    "look at the seed, the data, and numbers from Python or NumPy",
    "operation": "is not the same operation in both runs, so they cannot be followed further",
    "end": "is in only one record. The other run ended or was killed before it",
}


_KERNELS = {
    (True, True): "Both used torch's own kernel, outside the scope or by allow.",
    (True, False): "A used torch's own kernel, and B did not.",
    (False, True): "B used torch's own kernel, and A did not.",
    (False, False): "Both ran under samebits. With one version of torch, that is a fault "
    "to report.",
}


def _of_records(a: Path, b: Path) -> tuple[dict[str, Any], list[str]]:
    found, total, backward = records.compare(a, b)
    lines, partings = [], []
    for kind, number, x, y in found:
        lines.append(f"Operation {number + 1:,} {_PARTINGS[kind]}:")
        for side, operation in [("", x)] if kind == "results" else [("A: ", x), ("B: ", y)]:
            lines += _described(side, operation, kind == "inputs") if operation else []
        if kind == "results" and x and y:
            lines.append(_KERNELS[x.stock, y.stock])
        sides = {k: own and dataclasses.asdict(own) for k, own in (("a", x), ("b", y))}
        partings.append({"kind": kind, "operation": number + 1, **sides})
    counts = f"{_many(total, 'operation')}, {backward:,} of them in backward passes"
    last = "Different" if found else f"The same: {counts}"
    return {"same": not found, "operations": total, "differences": partings}, [*lines, last]


def _described(side: str, operation: records.Operation, with_hashes: bool) -> list[str]:
    def listed(tensors: list[records.Tensor]) -> str:
        texts = [f"{x.dtype}{x.shape}" + f" {x.hash}" * with_hashes for x in tensors[:8]]
        return ", ".join([*texts, "..."] if tensors[8:] else texts)

    facts = {
        "step": f"{operation.step}{', backward' if operation.backward else ''}",
        "module": operation.module,
        "line": operation.line,
        "inputs": listed(operation.inputs),
        "options": operation.options != "[]" and operation.options,
        "results": listed(operation.results),
    }
    lines = [f"    {key:8}{_plain(str(text))}" for key, text in facts.items() if text]
    return [f"  {side}{_plain(str(operation.name))}", *lines]


def _kind(d: Difference) -> str:
    if d.a is None or d.b is None:
        return "only_in_a" if d.b is None else "only_in_b"
    return "shape" if d.a.shape != d.b.shape else "values" if d.dtype else "dtype"


def _record(d: Difference) -> dict[str, Any]:
    record: dict[str, Any] = {"name": d.name, "kind": _kind(d), "a": d.a and d.a._asdict()}
    record |= {"b": d.b and d.b._asdict()}
    if d.a and d.dtype:
        counts = {key: getattr(d, key) for key in ("differing", "nan_mismatches", "max_ulps")}
        record |= {"elements": d.a.size} | counts
    return record | {"compared_as": d.dtype} if d.dtype and d.a != d.b else record


def _sentence(d: Difference) -> str:
    if d.a is None or d.b is None:
        return f"only in {'A' if d.b is None else 'B'}, as {d.a or d.b}"
    parts = [] if d.a == d.b else [f"{d.a} in A, {d.b} in B"]
    if d.dtype:
        parts.append(f"differs in {d.differing:,} of {_many(d.a.size, f'{d.dtype} element')}")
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
    """A name that is safe to print: control characters, and what stdout cannot encode, escaped."""
    encoding = sys.stdout.encoding or "ascii"
    shown = name if name and name.isprintable() else repr(name)
    return shown.encode(encoding, "backslashreplace").decode(encoding)
