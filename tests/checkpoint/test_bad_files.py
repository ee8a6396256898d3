"""A file that is damaged, foreign or made for another model gets an error that says so."""

import gzip
import json
import os
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import torch

import samebits as sb
from samebits.checkpoint.reader import reading

from support import BF16

HERE = Path(__file__).parent
GOOD = (HERE / "data" / "format1.safetensors").read_bytes()
START = 8 + int.from_bytes(GOOD[:8], "little")


def test_every_truncation_is_called_one(path):
    path.write_bytes(GOOD)
    for size in reversed(range(len(GOOD))):
        os.truncate(path, size)
        with pytest.raises(ValueError, match=f"run.safetensors is truncated: it has {size} bytes"):
            sb.load(path)


def test_a_file_that_shrinks_while_it_is_read(path):
    sb.save(path, np.ones(100_000))
    with reading(path) as file:
        os.truncate(path, 500_000)
        with pytest.raises(ValueError, match="is truncated: it has 500,000 bytes"):
            file.tensor("0")


def test_every_flipped_bit_is_found(path):
    with open(path, "wb", buffering=0) as file:
        for bit in range(8 * len(GOOD)):
            damaged = bytearray(GOOD)
            damaged[bit // 8] ^= 1 << bit % 8
            os.pwrite(file.fileno(), damaged, 0)
            cause = "does not match its checksum" if bit >= 8 * START else "run.safetensors"
            with pytest.raises(ValueError, match=cause):
                sb.load(path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("samebits.format", "2", "has format 2, but this samebits reads up to 1. Upgrade"),
        ("samebits.format", "1.0", "its format version is '1.0'"),
        ("samebits.format", None, "its metadata lacks samebits.format"),
        ("samebits.crc32", None, "its metadata lacks samebits.crc32"),
        ("samebits.crc32", "{}", "disagree on whether it holds 'größe'"),
        ("samebits.crc32", "[]", "does not hold checksums"),
        ("samebits.complex128", "[]", "'params.z' does not match its checksum"),
        ("samebits.complex128", '["params.w"]', "does not list pairs of float64"),
        ("samebits.complex128", "[[]]", "does not list pairs of float64"),
    ],
)
def test_other_metadata(key, value, message, forge):
    header = json.loads(GOOD[8:START])
    header["__metadata__"] = {k: x for k, x in (header["__metadata__"] | {key: value}).items() if x}
    with pytest.raises(ValueError, match=message):
        sb.load(forge(header, GOOD[START:]))


def test_a_newer_format_may_have_any_metadata(forge):
    with pytest.raises(ValueError, match="has format 12"):
        sb.load(forge({"__metadata__": {"samebits.format": "12"}}))


def entry(dtype="U8", shape=(4,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": entry(shape=[2], offsets=[0, 2])}, "but its tensors end at"),
        ({"a": entry(), "b": entry()}, "the data of 'b' start at byte"),
        ({"a": entry(shape=[2], offsets=[2, 4])}, "the data of 'a' start at byte"),
        ({"a": entry("F32")}, r"'a' is float32\[4\] but has 4 bytes"),
        ({"a": entry(shape=[2**40], offsets=[0, 2**40])}, "is truncated"),
        ({"a": entry(), "b": entry("F32", [0, 2**62], [4, 4])}, "which no array can be"),
        ({"a": entry(shape=[-2, -2])}, "the entry of 'a' is"),
        ({"a": entry(shape=[4.0])}, "the entry of 'a' is"),
        ({"a": entry(shape=[4, True])}, "the entry of 'a' is"),
        ({"a": entry(shape=[4] + [1] * 64)}, "the entry of 'a' is"),
        ({"\ud800": entry()}, "the entry of"),
        ({"a": entry("F128")}, "gives 'a' the unknown dtype 'F128'"),
        ({"a": entry("F4", [8])}, "holds 'a' as float4_e2m1fn, whose elements share bytes"),
        ({"a": entry(), "__metadata__": {"step": 1}}, "other things than strings"),
        ({"a": entry(), "__metadata__": []}, "is not a JSON object"),
        (b'{"__metadata__":null,"__metadata__":{}}', "names '__metadata__' twice"),
        (b'{"a":{"shape":[],"shape":[]}}', "names 'shape' twice"),
        (b'{"__metadata__":{},}', "is not valid JSON"),
        (b"{}{}", "is not valid JSON"),
        (b'{"a":{"note":"\xff"}}', "is not valid JSON"),
        (b'{"\xff":1}', "is not valid JSON"),
        pytest.param(b'{"a":' + b"[" * 100_000, "is not valid JSON", id="deep"),
    ],
)
def test_headers_that_lie(header, message, forge):
    with pytest.raises(ValueError, match=message):
        sb.load(forge(header, b"1234"))


def ours(key, text):
    metadata = {"samebits.format": "1", "samebits.crc32": "{}", "samebits.complex128": "[]"}
    return json.dumps({"__metadata__": metadata | {f"samebits.{key}": text}})


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (lambda lists, _: " " * 64 + lists, "is not a JSON object"),
        (lambda _, objects: objects, "the entry of '0' is"),
        (lambda lists, _: f'{{"a":{lists}}}', "more than 65,536 parts"),
        (lambda lists, _: f'{{"\N{GRINNING FACE}":{{"shape":{lists}}}}}', "more than 65,536 parts"),
        (lambda lists, _: f'{{"__metadata__":{lists}}}', "more than 65,536 parts"),
        (lambda _, objects: f'{{"__metadata__":{objects}}}', "other things than strings"),
        (lambda lists, _: ours("crc32", f'{{"a":{lists}}}'), "more than 65,536 parts"),
        (lambda _, objects: ours("crc32", objects), "does not hold checksums"),
        (lambda _, objects: ours("crc32", objects.replace("{}", '"00000000"')), "disagree"),
        (lambda lists, _: ours("complex128", lists), "does not list pairs"),
    ],
)
def test_junk_is_refused_before_it_is_built(header, message, junk, forge):
    path = forge(header(*junk).encode())
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            sb.load(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * path.stat().st_size


@pytest.fixture(scope="module")
def junk():
    """A list of empty lists and an object of empty objects, of about 2 MB each."""
    objects = ",".join(f'"{i}":{{}}' for i in range(200_000))
    return "[" + "[]," * 700_000 + "[]]", "{" + objects + "}"


def test_strings_and_spaces_may_have_any_length(forge):
    long = '\N{GRINNING FACE},"[\\' * 70_000
    fields = {"note": long, "more": [{"é": None}] * 1000} | entry()
    header = {long: fields, "__metadata__": {long: long}}
    for escaped in False, True:
        text = json.dumps(header, ensure_ascii=escaped).replace("[4]", f"[4{' ' * 200_000}]")
        assert sb.load(forge(text.encode(), b"1234"))[long].tobytes() == b"1234"


def test_headers_that_other_writers_may_make(forge):
    header = {"b": entry(offsets=[1, 5]) | {"note": 1}, "a": entry("BOOL", [], [0, 1])}
    header |= {"__metadata__": None, "": entry("F32", [0], [1, 1])}
    text = b"\n" + json.dumps(header, indent=1).encode()
    loaded = sb.load(forge(text, bytes([1, 2, 3, 4, 5])))
    assert [(k, x.tolist()) for k, x in loaded.items()] == [
        ("", []),
        ("a", True),
        ("b", [2, 3, 4, 5]),
    ]


@pytest.mark.parametrize("length", [0x280, 0x17B, 0x13C, 0x88B1F])
def test_a_length_that_looks_like_another_format(length, forge):
    assert sb.load(forge(b"{}".ljust(length))) == {}


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: torch.save({}, file), "a zip archive, as torch.save"),
        (lambda file: np.save(file, np.ones(3)), "an array of numpy.save"),
        (lambda file: pickle.dump({"weights": 1}, file), "a pickle"),
        (lambda file: file.write(gzip.compress(GOOD)), "compressed with gzip"),
        (lambda file: file.write(b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda file: file.write(b'{"weight_map": {}}'), "JSON, such as the index"),
        (lambda file: file.write(b"<!DOCTYPE html>"), "a failed download"),
        (lambda file: file.write(bytes(4096)), r"it begins with b'\\x00"),
    ],
)
def test_other_formats_are_named(write, message, path):
    with open(path, "wb") as file:
        write(file)
    with pytest.raises(ValueError, match=f"is not a safetensors file.*{message}"):
        sb.load(path)


def test_bad_paths(path):
    with pytest.raises(FileNotFoundError):
        sb.load(path)
    with pytest.raises(ValueError, match="is a folder"):
        sb.load(path.parent)
    os.mkfifo(path)
    with pytest.raises(ValueError, match="is a pipe or a device"):
        sb.load(path)


def run(dtype=BF16, shape=(2, 3), names="ab", **storage):
    params = {name: np.ones(shape, dtype) for name in names}
    return {"params": params, "state": sb.adamw(**storage).init(params)}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"names": "abc"}, "the file lacks 'params.c', 'state.counts.c'"),
        ({"names": "a"}, "`like` lacks 'params.b', .* and 1 more"),
        ({"shape": (3, 2)}, r"'params.a' as bfloat16\[2, 3\] instead of bfloat16\[3, 2\]"),
        ({"dtype": np.float16}, r"'params.a' as bfloat16\[2, 3\] instead of float16\[2, 3\]"),
        ({"weights": "stochastic"}, "`like` lacks 'state.buffers.remainder.a'"),
    ],
)
def test_a_state_that_does_not_fit(other, message, path):
    sb.save(path, run())
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")  # The misfit shows before any data are read.
    like = run(**other)
    with pytest.raises(ValueError, match=f"does not fit `like`: .*{message}"):
        sb.load(path, like=like)
    assert sb.digest(like) == sb.digest(run(**other))


def test_a_part_is_loaded_only_if_the_rest_is_named(path):
    sb.save(path, run() | {"epoch": 3})
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")  # A part of the state, which is not read.
    like = {"params": {name: np.zeros((2, 3), BF16) for name in "ab"}}
    with pytest.raises(ValueError, match=r"`like` lacks 'epoch'\. .*name the rest in `ignore`"):
        sb.load(path, like, ignore="state.*")
    for ignore in ["state.*", "epoch"], "*":
        assert sb.digest(sb.load(path, like, ignore=ignore)) == sb.digest(
            {"params": run()["params"]}
        )
    assert list(sb.load(path, ignore="state.*")) == ["epoch", "params.a", "params.b"]
    with pytest.raises(ValueError, match="the file lacks 'other'"):
        sb.load(path, like | {"other": 0}, ignore="*")
    with pytest.raises(ValueError, match=r"matches no tensor.*Did you mean 'state\.\*'"):
        sb.load(path, like, ignore="state")
    with pytest.raises(TypeError, match="ignore must be a pattern"):
        sb.load(path, like, ignore=True)


def test_like_is_not_written_to(path):
    sb.save(path, [np.ones(3, np.float32)] * 2)
    like = [np.zeros(3, np.float32), torch.zeros(3)]
    assert [x.sum() for x in sb.load(path, like=like)] == [3, 3]
    assert [x.sum() for x in like] == [0, 0]


def test_jax_may_not_narrow_64_bits(path):
    sb.save(path, np.ones(2))
    with jax.enable_x64(True):
        like = jnp.ones(2)
    with pytest.raises(ValueError, match="JAX has no float64 while x64 is off"):
        sb.load(path, like=like)


@pytest.mark.parametrize("count", [3000, pytest.param(200_000, marks=pytest.mark.full)])
def test_fuzzing_under_a_memory_cap(count, tmp_path):
    ours, plain = tmp_path / "ours", tmp_path / "plain"
    ours.write_bytes(GOOD)
    safetensors.numpy.save_file({"a": np.ones((2, 3)), "b": np.arange(4, dtype="i2")}, plain)
    command = [sys.executable, "-W", "error", HERE / "fuzz.py", str(count), ours, plain]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout)
    assert outcomes["refused"] > count / 2
    assert outcomes["read"] > count / 100
