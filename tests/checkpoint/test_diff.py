"""`samebits diff`, as a user runs it."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from typer.testing import CliRunner

import samebits as sb
from samebits.arrays import dtypes
from samebits.checkpoint import comparison, elements
from samebits.cli import app

from support import BF16


def diff(*arguments, **runner):
    return CliRunner(**runner).invoke(app, ["diff", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def pair(tmp_path):
    def write(a, b):
        sb.save(tmp_path / "a", a)
        sb.save(tmp_path / "b", b)
        return tmp_path / "a", tmp_path / "b"

    return write


def counts(paths):
    """Of each differing tensor: the elements, those that are NaN on one side, and the ulps."""
    found = json.loads(diff(*paths, "--json").stdout)["differences"]
    return {d["name"]: (d["differing"], d["nan_mismatches"], d["max_ulps"]) for d in found}


def test_our_file_equals_a_plain_one_with_its_tensors(tmp_path):
    tree = {"w": np.array([1, np.nan], np.float32), "empty": np.ones((0, 3)), "step": np.array(2)}
    sb.save(tmp_path / "a", tree)
    safetensors.numpy.save_file(tree | {"w": np.float32([1, -np.nan])}, tmp_path / "b")
    result = diff(tmp_path / "a", tmp_path / "b")
    assert (result.exit_code, result.output) == (0, "The same: 3 tensors\n")
    result = diff("--json", tmp_path / "a", tmp_path / "b")
    assert result.exit_code == 0
    assert json.loads(result.output) == {"same": True, "tensors": 3, "differences": []}


def test_every_kind_of_difference(pair):
    x = np.array([1, 2, 0], BF16)
    paths = pair(
        {"same": x, "old": x, "shape": x, "dtype": x, "values": x, "zero": x, "nan": x},
        {"same": x, "new": 1, "shape": x[None], "dtype": x.view(np.int16)}
        | {"values": np.array([1 + 3 / 128, 2 - 1 / 128, 0], BF16)}
        | {"zero": np.array([1, 2, -0.0], BF16), "nan": np.array([np.nan, 2, 0], BF16)},
    )
    result = diff(*paths)
    assert result.exit_code == 1
    assert result.stdout.splitlines() == [
        "dtype: bfloat16[3] in A, int16[3] in B",
        "nan: differs in 1 of 3 bfloat16 elements, with 1 NaN on one side only",
        "new: only in B, as int64[]",
        "old: only in A, as bfloat16[3]",
        "shape: bfloat16[3] in A, bfloat16[1, 3] in B",
        "values: differs in 2 of 3 bfloat16 elements, by up to 3 ulps",
        "zero: differs in 1 of 3 bfloat16 elements, by the sign of zero",
        "Different: 7 of 8 tensors",
    ]
    result = diff(*paths, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["same"], report["tensors"]) == (1, False, 8)
    kinds = ["dtype", "values", "only_in_b", "only_in_a", "shape", "values", "values"]
    assert [d["kind"] for d in report["differences"]] == kinds
    form = {"dtype": "bfloat16", "shape": [3]}
    assert report["differences"][3] == {"name": "old", "kind": "only_in_a", "a": form, "b": None}
    assert report["differences"][5] == {
        "name": "values",
        "kind": "values",
        "a": form,
        "b": form,
        "elements": 3,
        "differing": 2,
        "nan_mismatches": 0,
        "max_ulps": 3,
    }


@pytest.mark.parametrize("dtype", [*dtypes.HALVES, *elements.EIGHT_BITS, *elements.PACKED])
def test_ulps_are_places_in_the_sorted_list_of_all_values(dtype, rng, forge):
    width, kind = elements.width(dtype), dtypes.NUMPY[dtype]
    with np.errstate(all="ignore"):
        values = np.arange(2**width).astype(f"u{kind.itemsize}").view(kind).astype(np.float64)
    nan = np.isnan(values)
    place = np.searchsorted(np.unique(values[~nan]), values)
    codes = rng.integers(2**width, size=(2, 300, 4))
    corners = [0, 1, 2 ** (width - 1) - 1, 2 ** (width - 1), 2**width - 1]
    codes[:, :100] = rng.choice(corners, (2, 100, 4))

    size, code = width // 2, elements.CODES[dtype]
    header = {
        str(i): {"dtype": code, "shape": [4], "data_offsets": [i * size, (i + 1) * size]}
        for i in range(300)
    }
    words = [
        [sum(int(c) << width * i for i, c in enumerate(row)) for row in side] for side in codes
    ]
    data = [b"".join(word.to_bytes(size, "little") for word in side) for side in words]
    expected = {}
    for i, (a, b) in enumerate(zip(*codes, strict=True)):
        if differing := ((a != b) & ~(nan[a] & nan[b])).sum():
            ulps = np.abs(place[a] - place[b])[~nan[a] & ~nan[b]].max(initial=0)
            expected[str(i)] = differing, (nan[a] != nan[b]).sum(), ulps
    assert counts([forge(header, data[0], "a"), forge(header, data[1], "b")]) == expected


def test_the_ends_of_the_wide_types(pair):
    tiny, top = np.float32(1e-45), np.finfo(np.float32).max
    cases = {
        "across zero": (-tiny, tiny, (1, 0, 2)),
        "overflow": (top, np.float32(np.inf), (1, 0, 1)),
        "infinities": (-np.inf, np.inf, (1, 0, 2 * 0x7FF << 52)),
        "int64": (-(2**63), 2**63 - 1, (1, 0, 2**64 - 1)),
        "uint64": (np.uint64(0), np.uint64(2**64 - 1), (1, 0, 2**64 - 1)),
        "int8": (np.int8(-1), np.int8(2), (1, 0, 3)),
        "bool": (True, False, (1, 0, 1)),
        "complex128": (1 + 1j, complex(1 + 2**-52, 1 + 2**-50), (1, 0, 4)),
        "complex64": (np.complex64([1j, 2]), np.complex64([1j, np.nan * 1j]), (1, 1, 0)),
    }
    a, b, expected = ({name: case[i] for name, case in cases.items()} for i in range(3))
    assert counts(pair(a, b)) == counts(pair(b, a)) == expected


def test_float4_as_torch_writes_it(tmp_path):
    for name, data in ("a", [0x21, 0x43]), ("b", [0x21, 0x64]):
        packed = torch.tensor(data, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
        safetensors.torch.save_file({"x": packed}, tmp_path / name)
    assert counts([tmp_path / "a", tmp_path / "b"]) == {"x": (2, 0, 2)}


def test_counts_add_up_over_pieces(pair):
    a = np.ones(comparison.PIECE + 1, np.float32)
    b = a.copy()
    b[[0, a.size // 4 - 1, a.size // 4, -1]] = 1 + 2**-23, np.nan, 1 + 5 * 2**-23, 1 - 2**-24
    assert counts(pair(a, b)) == {"0": (4, 1, 5)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=str)
def test_an_export_equals_its_source_across_dtypes(dtype, rng, pair):
    wide = torch.tensor(rng.normal(size=comparison.PIECE // 2 + 1)).float()
    narrow = wide.to(dtype)
    paths = pair({"w": wide, "none": wide[:0]}, {"w": narrow, "none": narrow[:0]})
    assert (diff(*paths).exit_code, diff(*paths, "--across-dtypes").exit_code) == (1, 0)
    narrow.view(torch.uint8)[-dtype.itemsize] ^= 2
    for sides in (wide, narrow), (narrow, wide):
        assert counts([*pair(*sides), "--across-dtypes"]) == {"0": (1, 0, 2)}


def test_which_dtypes_are_compared(pair):
    ties = np.array([1 + 2**-8, 1 + 2**-8 + 2**-40, -1 - 3 * 2**-8 + 2**-40, 1e300, np.nan, 1e-300])
    cases = {
        "rounded once": (ties, np.array([1, 1 + 2**-7, -1 - 2**-7, np.inf, np.nan, 0], BF16)),
        "complex": (0.1j, np.complex64(0.1j)),
        "bytes": (np.uint8(255), np.int8(-1)),
        "count": (2**32 + 3, np.int32(3)),
        "halves": (np.float16([1 + 2**-10, 1]), np.array([1, 1 + 2**-7], BF16)),
        "kinds": (1, 1.0),
        "signs": (np.uint64(1), 1),
    }
    paths = pair(*({name: case[i] for name, case in cases.items()} for i in range(2)))
    assert diff(*paths, "--across-dtypes").stdout.splitlines() == [
        "bytes: uint8[] in A, int8[] in B, differs in 1 of 1 int16 element, by up to 256 ulps",
        "count: int64[] in A, int32[] in B, differs in 1 of 1 int64 element, by up to "
        "4,294,967,296 ulps",
        "halves: float16[2] in A, bfloat16[2] in B, differs in 1 of 2 bfloat16 elements, by up to "
        "1 ulp",
        "kinds: int64[] in A, float64[] in B",
        "signs: uint64[] in A, int64[] in B",
        "Different: 5 of 7 tensors",
    ]
    found = json.loads(diff(*paths, "--across-dtypes", "--json").stdout)["differences"]
    kinds = [(d["kind"], d.get("compared_as")) for d in found[2:4]]
    assert kinds == [("values", "bfloat16"), ("dtype", None)]


def test_names_are_plain_text(pair):
    names = ["", "\x1b[2Jx", "[bold]w[/]", "a\nThe same", "größe", "x" * 300, "\u202eabc"]
    paths = pair(dict.fromkeys(names, 1), {})
    shown = [
        "''",
        r"'\x1b[2Jx'",
        "[bold]w[/]",
        r"'a\nThe same'",
        "größe",
        "x" * 300,
        r"'\u202eabc'",
    ]
    assert diff(*paths).stdout.splitlines()[:-1] == [f"{x}: only in A, as int64[]" for x in shown]
    assert [d["name"] for d in json.loads(diff(*paths, "--json").stdout)["differences"]] == names
    assert diff(*pair({"重": 1}, {}), charset="latin-1").stdout.startswith(r"\u91cd: only in A")


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_trouble_exits_with_2(flags, pair, tmp_path):
    a, b = pair(np.ones(4), np.ones(4))
    (tmp_path / "short").write_bytes(b.read_bytes()[:-1])
    b.write_bytes(b.read_bytes()[:-1] + b"\0")
    for other, message in [
        (b, "b is corrupted: '0' does not match its checksum"),
        (tmp_path / "short", "short is truncated"),
        (tmp_path / "missing", "No such file"),
        (tmp_path, "is a folder"),
    ]:
        result = diff(a, other, *flags)
        assert (result.exit_code, result.stdout, message in result.stderr) == (2, "", True)
    assert diff(a).exit_code == 2


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "Out of memory"),
        (KeyError("a fault"), "KeyError: 'a fault'"),
        (EOFError(), "EOFError"),
        (SystemExit(1), "SystemExit"),
    ],
)
def test_no_failure_passes_for_a_difference(error, message, pair, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(comparison, "reading", fail)
    result = diff(*pair(1, 1))
    assert (result.exit_code, message in result.stderr) == (2, True)


@pytest.mark.parametrize("sink", ["typer's pipe", "rich's pipe", "/dev/full"])
def test_output_that_cannot_be_written(sink, pair):
    if sink.endswith("pipe"):
        reader, writer = os.pipe()
        os.close(reader)
    elif os.path.exists(sink):
        writer = os.open(sink, os.O_WRONLY)
    else:
        pytest.skip(f"This system has no {sink}.")
    arguments = ["--help"] if sink == "rich's pipe" else pair(1, 1)
    command = [sys.executable, "-m", "samebits", "diff", *arguments]
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    with open(writer, "wb") as output:
        result = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, env=buffered)
    message = b"samebits: [Errno 28] No space left on device\n" if sink == "/dev/full" else b""
    assert (result.returncode, result.stderr) == (2, message)


CAPPED = """
import sys
sys.path.append(sys.argv.pop(1))
from fuzz import cap_memory
from samebits.cli import app
cap_memory()
app()
"""


@pytest.mark.parametrize("size", [1 << 28, pytest.param(5 << 30, marks=pytest.mark.full)])
def test_files_larger_than_memory(size, forge):
    header = {"w": {"dtype": "BF16", "shape": [size // 2], "data_offsets": [0, size]}}
    paths = [forge(header, name=name) for name in "ab"]
    for path, last in zip(paths, [b"\1\0", b"\4\0"], strict=True):
        with open(path, "r+b") as file:
            file.seek(size - 2, os.SEEK_END)  # A hole, which takes no room on the disk.
            file.write(last)
    command = [sys.executable, "-c", CAPPED, os.path.dirname(__file__), "diff", *paths]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (1, "")
    assert f"1 of {size // 2:,} bfloat16 elements, by up to 3 ulps" in result.stdout
